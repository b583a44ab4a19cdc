// Scatter and gather along a dim. A block owns a tile of the indexed array; see MoveShape.
#include "common/launch.cuh"
#include "common/vector.cuh"
#include "fill/kernels.h"
#include "permute/plan.h"

namespace baracuda::gpu {
namespace {

constexpr int kBatch = 8;  // loads in flight
constexpr int kMaxThreads = 1024;
static_assert(PermuteTuning::kMoveTile == kBatch * kBlockThreads, "a direct tile is one batch");

struct Params {
  MoveProblem problem;
  MoveArgs args;
  Divisor columns, positions;
  int64_t outers, window;
  // `parts` are a row's windows when staged, and otherwise its stretches of positions.
  uint32_t column_blocks, parts;
};

// Elements are numbered [outer][position][column] within the tile; a "line" is the first two.
struct Tile {
  int64_t outer, column, part;
  uint32_t outers, columns;

  __device__ explicit Tile(const Params& p)
      : outer(blockIdx.x / p.parts / p.column_blocks * p.outers),
        column(int64_t{blockIdx.x / p.parts % p.column_blocks} * p.columns.value),
        part(blockIdx.x % p.parts),
        outers(min(p.outers, p.problem.outer - outer)),
        columns(min(int64_t{p.columns.value}, p.problem.inner - column)) {}
};

struct Element {
  uint32_t outer, column;  // within the tile
  int64_t offset;          // from the first of the stretch, in the indexed array
  bool present;
};

// The tile's `lines` lines from `position` on.
template <bool kColumns>
struct Stretch {
  const Params& p;
  const Tile& tile;
  uint32_t count;
  int64_t start;

  __device__ Stretch(const Params& p, const Tile& tile, int64_t position, uint32_t lines)
      : p(p),
        tile(tile),
        count(kColumns ? lines * p.columns.value : lines),
        start((tile.outer * p.problem.length + position) * p.problem.inner + tile.column) {}

  // The thread's k-th element from `base`. An absent one stands in for the first, so that loads
  // need no branch.
  __device__ Element element(uint32_t base, int k) const {
    const uint32_t i = base + k * blockDim.x, line = kColumns ? p.columns.divide(i) : i;
    const uint32_t column = kColumns ? i - line * p.columns.value : 0;
    const bool present = i < count && (!kColumns || column < tile.columns);
    const int64_t offset = kColumns ? line * p.problem.inner + column : line;
    return {p.positions.divide(line), column, present ? offset : 0, present};
  }

  template <class T, class Item>
  __device__ __forceinline__ void load(const T* array, uint32_t base, Item (&items)[kBatch]) const {
#pragma unroll
    for (int k = 0; k < kBatch; ++k) items[k] = (array + start)[element(base, k).offset];
  }

  // Calls body(element, index, value) for each element.
  template <class Bits, class Body>
  __device__ __forceinline__ void for_each_pair(const Body& body) const {
    for (uint32_t base = threadIdx.x; base < count; base += kBatch * blockDim.x) {
      Bits values[kBatch];
      int64_t indices[kBatch];
      load(static_cast<const Bits*>(p.args.source), base, values);
      with_type(p.args.indices, [&](const auto* typed) { load(typed, base, indices); });
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const Element e = element(base, k);
        body(e, e.present ? indices[k] : -1, values[k]);
      }
    }
  }
};

// Scatters into shared memory and writes the result out whole, so that every access coalesces.
template <class Bits, bool kColumns>
__global__ __launch_bounds__(kMaxThreads) void put_staged(const __grid_constant__ Params p) {
  await_earlier_kernels();
  extern __shared__ uint4 shared[];
  Bits* const staged = reinterpret_cast<Bits*>(shared);
  const Tile tile(p);
  const int64_t first = tile.part * p.window;
  const uint32_t window = min(p.window, p.problem.table_length - first);
  const uint32_t pitch = kColumns ? p.columns.value : 1, count = tile.outers * window * pitch;
  if (p.problem.zero_unwritten) {
    for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) staged[i] = 0;
    __syncthreads();
  }
  const Stretch<kColumns> stretch(p, tile, 0, tile.outers * p.problem.length);
  stretch.template for_each_pair<Bits>([&](const Element& e, int64_t index, Bits value) {
    const uint64_t place = static_cast<uint64_t>(index) - first;
    const uint32_t slot = (e.outer * window + static_cast<uint32_t>(place)) * pitch + e.column;
    if (place < window) staged[slot] = value;
  });
  __syncthreads();
  Bits* const out = static_cast<Bits*>(p.args.out) +
                    (tile.outer * p.problem.table_length + first) * p.problem.inner + tile.column;
#pragma unroll 4
  for (uint32_t i = threadIdx.x; i < count; i += blockDim.x) {
    const uint32_t line = kColumns ? p.columns.divide(i) : i, column = i - line * pitch;
    if (!kColumns || column < tile.columns)
      out[kColumns ? line * p.problem.inner + column : line] = staged[i];
  }
}

// Blocks go down a few columns before they move across, which keeps the scattered side in L2.
template <class Bits, bool kPut>
__global__ __launch_bounds__(kBlockThreads) void move_direct(const __grid_constant__ Params p) {
  await_earlier_kernels();
  const Tile tile(p);
  const auto* source = static_cast<const Bits*>(p.args.source);
  auto* out = static_cast<Bits*>(p.args.out);
  const int64_t position = tile.part * p.positions.value, table_length = p.problem.table_length;
  const Stretch<true> stretch(
      p, tile, position,
      tile.outers * min(int64_t{p.positions.value}, p.problem.length - position));
  const auto in_table = [&](const Element& e, int64_t index) {
    return ((tile.outer + e.outer) * table_length + index) * p.problem.inner + tile.column +
           e.column;
  };
  if constexpr (kPut) {
    stretch.for_each_pair<Bits>([&](const Element& e, int64_t index, Bits value) {
      if (in_range(index, table_length)) out[in_table(e, index)] = value;
    });
  } else {
    int64_t indices[kBatch];
    Bits values[kBatch] = {};
    with_type(p.args.indices,
              [&](const auto* typed) { stretch.load(typed, threadIdx.x, indices); });
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const Element e = stretch.element(threadIdx.x, k);
      if (e.present && in_range(indices[k], table_length))
        values[k] = source[in_table(e, indices[k])];
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      const Element e = stretch.element(threadIdx.x, k);
      if (e.present) out[stretch.start + e.offset] = values[k];
    }
  }
}

void launch_tiles(const Stream& stream, void (*kernel)(Params), Variant variant,
                  const MoveProblem& problem, const MoveArgs& args) {
  const MoveShape shape(problem, stream.target, variant);
  const bool staged = variant == Variant::kStaged;
  const int64_t column_blocks = ceil_div(problem.inner, shape.columns);
  const int64_t parts = staged ? shape.windows : ceil_div(problem.length, shape.positions);
  const int64_t tile = shape.outers * shape.window * shape.columns;
  const int64_t threads = staged ? std::clamp<int64_t>(ceil_div(tile, 2 * kBatch * 128) * 128,
                                                       kBlockThreads, kMaxThreads)
                                 : kBlockThreads;
  launch(stream, kernel, ceil_div(problem.outer, shape.outers) * column_blocks * parts, threads,
         staged ? tile * size_of(problem.dtype) : 0,
         Params{problem, args, Divisor(shape.columns), Divisor(shape.positions), shape.outers,
                shape.window, static_cast<uint32_t>(column_blocks), static_cast<uint32_t>(parts)});
}

}  // namespace

void put_along(const Stream& stream, Variant variant, const MoveProblem& problem,
               const MoveArgs& args) {
  if (variant == Variant::kDirect && problem.zero_unwritten) {
    clear(stream, args.out, problem.rows() * problem.table_length * size_of(problem.dtype));
  }
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const auto staged = problem.inner > 1 ? put_staged<Bits, true> : put_staged<Bits, false>;
    launch_tiles(stream, variant == Variant::kStaged ? staged : move_direct<Bits, true>, variant,
                 problem, args);
  });
}

void take_along(const Stream& stream, const MoveProblem& problem, const MoveArgs& args) {
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    launch_tiles(stream, move_direct<decltype(zero), false>, Variant::kDirect, problem, args);
  });
}

}  // namespace baracuda::gpu
