// Counts the rows of each segment, for the mean's backward.
#include "common/vector.cuh"
#include "fill/kernels.h"
#include "grouping/cuda/plan.h"
#include "primitives/cuda/atomic_reduce.cuh"

namespace baracuda::gpu {
namespace {

// Neighbouring lanes find a segment's start and its end.
__global__ void count_grouped(Indices sorted_ids, int64_t rows, int64_t segments,
                              MutableIndices counts) {
  await_earlier_kernels();
  const int64_t segment = global_thread() / 2;
  const int64_t start = first_place(sorted_ids, 0, rows, segment + threadIdx.x % 2);
  const int64_t end = __shfl_down_sync(kWholeWarp, start, 1);
  if (threadIdx.x % 2 == 0 && segment < segments) counts.set(segment, end - start);
}

// For more segments than the other kernels have ids for.
__global__ void count_sparse(Indices ids, int64_t rows, int64_t segments,
                             unsigned long long* counts) {
  await_earlier_kernels();
  const int64_t row = global_thread();
  if (row < rows && in_range(ids[row], segments)) atomicAdd(counts + ids[row], 1ull);
}

// A block's counters for `size` segments, packed into words. What a narrow counter cannot hold is
// spilled to the table. Hot segments spill first, and so win the slots that collect spills.
struct Histogram {
  static constexpr uint32_t kSlots = HistogramShape::kSpillSlots;

  uint32_t *owners, *spills, *words, *table;
  uint32_t size;
  int log_bits;

  __device__ uint32_t full() const { return ~0u >> (32 - (1 << log_bits)); }
  __device__ uint32_t* word_of(uint32_t id) const { return words + (id >> (5 - log_bits)); }
  __device__ uint32_t shift_of(uint32_t id) const { return (id << log_bits) % 32; }
  __device__ uint32_t count_in(uint32_t word, uint32_t id) const {
    return word >> shift_of(id) & full();
  }

  __device__ void spill(uint32_t id, uint32_t count) const {
    if (id >= size) return;
    const uint32_t slot = slot_of(id, kSlots), owner = atomicCAS(owners + slot, 0, id + 1);
    atomicAdd(owner == 0 || owner == id + 1 ? spills + slot : table + id, count);
  }

  // Adds one for each id under `size`. Every lane of the warp must call this.
  template <int kBatch>
  __device__ __forceinline__ void add(uint32_t (&ids)[kBatch]) const {
    if (log_bits ==
        HistogramShape::kLogWidest) {  // nothing wraps, and the hardware adds repeated ids at once
#pragma unroll
      for (const uint32_t id : ids) {
        if (id < size) atomicAdd(words + id, 1u);
      }
      return;
    }
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t neighbour = __shfl_up_sync(kWholeWarp, ids[0], 1);
    if (__any_sync(kWholeWarp, lane > 0 && ids[0] == neighbour && ids[0] < size)) {
      // A run of one id would take turns at its counter, and then overflow it.
#pragma unroll
      for (uint32_t& id : ids) {
        const uint32_t starts =
            __ballot_sync(kWholeWarp, __shfl_up_sync(kWholeWarp, id, 1) != id) >> lane |
            (lane == 0);
        const uint32_t length = starts > 1 ? __ffs(starts >> 1) : 32 - lane;
        if (starts % 2 && length > 1) spill(id, length);
        if (starts % 2 == 0 || length > 1) id = size;
      }
    }
    uint32_t old[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (ids[k] < size) old[k] = atomicAdd(word_of(ids[k]), 1u << shift_of(ids[k]));
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (count_in(old[k], ids[k]) == full()) mend(ids[k], old[k]);
    }
  }

  // Puts right a counter that wrapped round in `old`, and each one that its carry reached.
  __device__ void mend(uint32_t id, uint32_t old) const {
    spill(id, full() + 1);
    while (shift_of(++id) != 0) {
      const bool wrapped = count_in(old, id) == full();
      spill(id, wrapped ? full() : ~0u);
      if (!wrapped) break;
    }
  }
};

// Atomics are several times quicker in shared memory than in L2.
__global__ __launch_bounds__(HistogramShape::kThreads) void count_in_windows(
    Indices ids, int64_t rows, int64_t segments, HistogramShape shape, uint32_t* counts) {
  await_earlier_kernels();
  constexpr int kThreads = HistogramShape::kThreads, kBatch = 8;
  constexpr uint32_t kSlots = Histogram::kSlots;
  extern __shared__ uint4 shared[];
  uint32_t* const memory = reinterpret_cast<uint32_t*>(shared);
  const uint32_t part = blockIdx.x / static_cast<uint32_t>(shape.windows);
  const int64_t low = (blockIdx.x - part * shape.windows) * shape.window;
  const Histogram own{memory,
                      memory + kSlots,
                      memory + 2 * kSlots,
                      counts + low,
                      static_cast<uint32_t>(min(segments - low, shape.window)),
                      shape.log_bits};
  for (int i = threadIdx.x; i < shape.shared_bytes() / 16; i += kThreads) shared[i] = {};
  __syncthreads();

  with_type(ids, [&](const auto* typed) {
    // Ids are read a batch ahead.
    std::decay_t<decltype(*typed)> loaded[kBatch];
    const auto load = [&](int64_t base) {
      const int left = max(min(rows - base, int64_t{kBatch * kThreads}), int64_t{0}) - threadIdx.x;
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        loaded[k] = k * kThreads < left ? __ldcg(typed + base + threadIdx.x + k * kThreads) : -1;
    };
    int64_t base = part * kBatch * kThreads;
    for (load(base); base < rows;) {
      uint32_t batch[kBatch];
#pragma unroll
      for (int k = 0; k < kBatch; ++k)
        batch[k] = in_range(loaded[k], int64_t{1} << 31) ? loaded[k] - low : own.size;
      load(base += shape.parts * kBatch * kThreads);
      own.add(batch);
    }
  });
  __syncthreads();
#pragma unroll 4
  for (uint32_t id = threadIdx.x; id < own.size; id += kThreads) {
    if (const uint32_t count = own.count_in(*own.word_of(id), id)) atomicAdd(own.table + id, count);
  }
  for (uint32_t slot = threadIdx.x; slot < kSlots; slot += kThreads) {
    if (own.owners[slot]) atomicAdd(own.table + own.owners[slot] - 1, own.spills[slot]);
  }
}

}  // namespace

void count_rows(const Stream& stream, Indices ids, Grouping grouping, int64_t rows,
                int64_t segments, MutableIndices counts) {
  if (segments == 0) return;
  if (grouping.ids.data && segments < rows) {
    return launch_threads(stream, count_grouped, 2 * segments, grouping.ids, rows, segments,
                          counts);
  }
  clear(stream, counts.data, segments * counts.element_size());
  if (needs_wide_positions(segments)) {
    return launch_threads(stream, count_sparse, rows, ids, rows, segments,
                          static_cast<unsigned long long*>(counts.data));
  }
  if (const HistogramShape shape(rows, segments, stream.target); shape.pays && !counts.wide) {
    return launch(stream, count_in_windows, shape.parts * shape.windows, HistogramShape::kThreads,
                  shape.shared_bytes(), ids, rows, segments, shape,
                  static_cast<uint32_t*>(counts.data));
  }
  // A sum of no columns, but for the one that counts.
  const DType dtype = counts.wide ? DType::kInt64 : DType::kInt32;
  const auto count = [&](auto one) {
    using T = decltype(one);
    launch_accumulate<T>(stream, {rows, 0, segments, dtype}, {}, {{ids}, segments},
                         Matrix::packed(counts.data, dtype, 1, 1), true, SumCells<T>{one});
  };
  counts.wide ? count(int64_t{1}) : count(int32_t{1});
}

}  // namespace baracuda::gpu
