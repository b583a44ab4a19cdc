// The exact variant, for reproducible float sums of narrow rows. Each term is added as an integer,
// with one atomic, to the bin that its exponent names. Integer sums lose nothing and commute, so
// the result is the true sum, rounded, in whatever order the atomics land.
#pragma once

#include "common/ordered_key.h"
#include "fill/kernels.h"
#include "primitives/cuda/atomic_reduce.cuh"
#include "segment/cuda/normalise.cuh"

namespace baracuda::gpu {

// A softmax first finds each segment's maximum, as an ordered key.
template <class T>
struct MaximumCells {
  using Cell = uint32_t;
  static constexpr bool kAppliesIdRule = false;

  KeyOrder<Cell> order{DType::kFloat32, false};

  __device__ Cell lift(T value, int64_t) const {
    return order.encode(bit_cast<Cell>(static_cast<float>(value)));
  }
  __device__ float value(Cell cell) const { return bit_cast<float>(order.decode(cell)); }
  __device__ static Cell combine(Cell a, Cell b) { return max(a, b); }
  __device__ static void update(Cell* cell, Cell value) { atomicMax(cell, value); }
  __device__ static void update_table(Cell* cell, Cell value) {
    if (value > __ldcg(cell)) atomicMax(cell, value);
  }
};

struct BinTable {
  using Cell = unsigned long long;
  // The last plane counts +inf in its low half and -inf in its high half. NaN counts as both.
  static constexpr Cell kPositive = 1, kNegative = Cell{1} << 32;

  BinTable(const RowProblem& p, const ExactBuffers& buffers)
      : bins(buffers.bins),
        bin_width(bins.width),
        cells(buffers.cells),
        maxima(buffers.maxima),
        used_planes(buffers.used_planes),
        plane(p.segments * buffers.pitch),
        row_stride(p.along_last_dim ? 1 : buffers.pitch),
        column_stride(p.along_last_dim ? p.segments : 1) {}

  __device__ uint32_t place_of(uint32_t id, uint32_t column) const {
    return id * row_stride + column * column_stride;
  }

  // Gives a term's bin, and sets `amount` to what it adds there.
  __device__ uint32_t split(float term, Cell& amount) const {
    constexpr int kFractionBits = Bins::kFloatBits - 1;
    const uint32_t bits = bit_cast<uint32_t>(fabsf(term)), field = bits >> kFractionBits,
                   exponent = max(field, 1u);
    if (field > Bins::kMaxExponent) {
      amount = (term < 0 ? 0 : kPositive) + (term > 0 ? 0 : kNegative);
      return bins.count;
    }
    const uint32_t mantissa =
        (bits - ((exponent - 1) << kFractionBits)) >> (Bins::kFloatBits - bins.mantissa_bits);
    const uint32_t above_first = max(static_cast<int>(exponent) - bins.first_exponent, 0),
                   bin = bin_width.divide(above_first);
    amount = Cell{mantissa} << (above_first - bin * bins.width);
    if (term < 0) amount = -amount;
    return bin;
  }

  // Carries upwards first, to digits of either sign that are under half a unit of the next. They
  // then cannot cancel, so a double adds them up with an error far below a float's.
  __device__ double sum_at(uint32_t place) const {
    const uint32_t used = *used_planes;
    const auto cell = [&](int bin) { return used >> bin & 1 ? cells[bin * plane + place] : 0; };
    if (const Cell infinities = cell(bins.count)) {
      return infinities < kNegative ? INFINITY : infinities % kNegative ? NAN : -INFINITY;
    }
    double sum = 0;
    int64_t carry = 0;
    for (int bin = __ffs(used | 1u << bins.count) - 1; carry || (bin < bins.count && used >> bin);
         ++bin) {
      const int64_t total = carry + static_cast<int64_t>(bin < bins.count ? cell(bin) : 0);
      carry = (total >> bins.width) + (total >> (bins.width - 1) & 1);
      const auto digit = static_cast<int64_t>(total - (static_cast<Cell>(carry) << bins.width));
      if (digit)
        sum += ldexp(static_cast<double>(digit),
                     bins.first_exponent + bin * bins.width - Bins::kBias - bins.mantissa_bits + 1);
    }
    return sum;
  }

  __device__ static Cell combine(Cell a, Cell b) { return a + b; }

  Bins bins;
  Divisor bin_width;
  Cell* cells;
  uint32_t *maxima, *used_planes;
  uint32_t plane, row_stride, column_stride;
};

// A block's hot cells, first come first served. Shared memory adds 32 bits at a time.
struct BinCache {
  static constexpr int kSlots = SegmentTuning::kCachedBins;

  __device__ void clear() {
    for (int i = threadIdx.x; i < kSlots; i += kBlockThreads)
      owners[i] = kNoId, low[i] = high[i] = 0;
  }
  // False if another cell has the slot.
  __device__ bool add(uint32_t cell, BinTable::Cell amount) {
    const uint32_t slot = slot_of(cell, kSlots), owner = atomicCAS(owners + slot, kNoId, cell);
    if (owner != kNoId && owner != cell) return false;
    const auto part = static_cast<uint32_t>(amount);
    const bool carries = atomicAdd(low + slot, part) + part < part;
    atomicAdd(high + slot, static_cast<uint32_t>(amount >> 32) + carries);
    return true;
  }
  __device__ void write_out(BinTable::Cell* cells) const {
    for (int i = threadIdx.x; i < kSlots; i += kBlockThreads) {
      if (owners[i] != kNoId) atomicAdd(cells + owners[i], BinTable::Cell{high[i]} << 32 | low[i]);
    }
  }

  uint32_t owners[kSlots], low[kSlots], high[kSlots];
};

// A block takes `chunk` elements in the order of memory, and a thread one at a time. Where they
// meet in a cell, a warp merges them and the block caches the cell, as in the atomic variant.
template <class T, bool kExponentials>
__global__ __launch_bounds__(kBlockThreads) void add_to_bins(RowProblem p,
                                                             const __grid_constant__ Matrix source,
                                                             IdWindow window,
                                                             const __grid_constant__ BinTable table,
                                                             MaximumCells<T> maxima,
                                                             Divisor fastest, uint32_t chunk) {
  await_earlier_kernels();
  constexpr int kBatch = SegmentTuning::kExactBatch;
  __shared__ BinCache cache;
  const uint32_t begin = blockIdx.x * chunk, end = min(int64_t{begin} + chunk, p.rows * p.columns);
  uint32_t used = 0;
  bool caches = false, strays = false;
  for (uint32_t base = begin; base < end; base += kBatch * kBlockThreads) {
    uint32_t rows[kBatch], columns[kBatch];
    T values[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const uint32_t i = min(base + k * kBlockThreads + threadIdx.x, end - 1),
                     major = fastest.divide(i), minor = i - major * fastest.value;
      rows[k] = p.rows_adjacent ? minor : major;
      columns[k] = p.rows_adjacent ? major : minor;
      values[k] = load_once(source.column<const T>(columns[k]) + rows[k] * source.row_stride);
    }
    int64_t ids[kBatch];
    with_type(window.ids, [&](const auto* typed) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) ids[k] = load_once(typed + rows[k]);
    });
    uint32_t cells[kBatch];
    BinTable::Cell amounts[kBatch][1] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      cells[k] = kNoId;
      const int64_t id = window.place_of(ids[k], strays);
      if (!in_range(id, p.segments) || base + k * kBlockThreads + threadIdx.x >= end) continue;
      const uint32_t place = table.place_of(id, columns[k]);
      float term = static_cast<float>(values[k]);
      if constexpr (kExponentials) {
        // Equal infinities have no difference.
        const float maximum = maxima.value(table.maxima[place]);
        term = term == maximum ? 1 : exponential<float>(term - maximum);
      }
      if (term == 0) continue;
      const uint32_t bin = table.split(term, amounts[k][0]);
      cells[k] = bin * table.plane + place;
      used |= 1u << bin;
    }
    if (base == begin && ids_repeat(cells[0], cache.owners, BinCache::kSlots)) {
      caches = true;
      cache.clear();
      __syncthreads();
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const bool leads =
          !caches || merge_peers<BinTable>(__match_any_sync(kWholeWarp, cells[k]), amounts[k]);
      if (leads && cells[k] != kNoId && !(caches && cache.add(cells[k], amounts[k][0])))
        atomicAdd(table.cells + cells[k], amounts[k][0]);
    }
  }
  for (int d = 16; d > 0; d /= 2) used |= __shfl_xor_sync(kWholeWarp, used, d);
  if (threadIdx.x % 32 == 0 && used & ~__ldcg(table.used_planes)) atomicOr(table.used_planes, used);
  window.ids.check(strays);
  if (!caches) return;
  __syncthreads();
  cache.write_out(table.cells);
}

// A thread turns one cell of every plane into one output element.
template <class T, class Reducer>
__global__ void finish_bins(RowProblem p, const __grid_constant__ BinTable table,
                            MaximumCells<T> maxima,
                            const __grid_constant__ Writer<T, Reducer> writer,
                            const int32_t* counts) {
  await_earlier_kernels();
  const ElementPlace place(p, p.segments, p.along_last_dim);
  if (!place.present) return;
  const uint32_t cell = table.place_of(place.row, place.column);
  const double sum = table.sum_at(cell);
  typename Reducer::State state;
  if constexpr (Reducer::kNormalises) {
    state = {maxima.value(table.maxima[cell]), static_cast<float>(sum)};
  } else {
    if (sum == 0 && writer.adds()) return;
    state = writer.reducer.alpha * sum;
  }
  const int64_t at =
      writer.table.column_offsets(place.column) + place.row * writer.table.row_stride;
  const int64_t rows = writer.ending == Ending::kAverage ? max(counts[place.row], 1) : 1;
  writer.template with_write<Lanes<1>>(
      [&](const auto& write) { write(at, [&](int) { return state; }, rows); });
}

template <class T, class Reducer>
void reduce_exactly(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args,
                    void* scratch) {
  using Tuning = SegmentTuning;
  Workspace workspace(scratch);
  const ExactBuffers buffers(workspace, p);
  if (p.ending == Ending::kAverage)
    count_rows(stream, args.ids, args.grouping, p.rows, p.segments, {buffers.counts, false});
  const int64_t elements = p.rows * p.columns;
  const int64_t chunk = round_up(
      ceil_div(elements, Tuning::kExactBlocksPerMultiprocessor * stream.target.multiprocessors),
      RowTuning::kMinAtomicRowsPerThread * kBlockThreads);
  const MaximumCells<T> maxima;
  for (int64_t first = 0; first < p.segments; first += buffers.window) {
    ReduceProblem part = p;
    part.segments = std::min(buffers.window, p.segments - first);
    const IdWindow window{args.ids, p.segments, first};
    const BinTable table(part, buffers);
    clear(stream, table.used_planes,
          reinterpret_cast<char*>(table.cells + int64_t{table.plane} * table.bins.planes()) -
              reinterpret_cast<char*>(table.used_planes));
    if constexpr (Reducer::kNormalises) {
      Matrix keys{table.maxima, DType::kInt32, table.row_stride, {}};
      keys.column_offsets.append(p.columns, table.column_stride);
      launch_accumulate<T>(stream, part, args.source, window, keys, false, maxima);
    }
    launch(stream, add_to_bins<T, Reducer::kNormalises>, ceil_div(elements, chunk), kBlockThreads,
           0, part, args.source, window, table, maxima,
           Divisor(p.rows_adjacent ? p.rows : p.columns), chunk);
    Writer<T, Reducer> writer(p, to_scales(p, args, buffers.scales));
    writer.skip_segments(first);
    launch_threads(stream, finish_bins<T, Reducer>, part.segments * p.columns, part, table, maxima,
                   writer, buffers.counts + first);
  }
  normalise_rows<T, Reducer>(stream, p, args, buffers.scales);
}

}  // namespace baracuda::gpu
