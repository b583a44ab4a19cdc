// Writes the segments that have no rows.
#include "fill/kernels.h"
#include "segment/cuda/stages.cuh"

namespace baracuda::gpu {
namespace {

constexpr int kColumnsPerWarp = 1024;

// A lane looks its segment up in the sorted ids, and the warp then writes those that are missing.
template <class Bits>
__global__ void write_empties(ReduceProblem p, const __grid_constant__ ReduceArgs args) {
  await_earlier_kernels();
  const int lane = threadIdx.x % 32;
  const int64_t stretches = ceil_div(p.columns, kColumnsPerWarp), warp = global_thread() / 32;
  const int64_t first = warp / stretches * 32, begin = warp % stretches * kColumnsPerWarp;
  const int64_t end = min(begin + kColumnsPerWarp, p.columns), segment = first + lane;
  const int64_t place = min(first_place(args.grouping.ids, 0, p.rows, segment), p.rows - 1);
  const uint32_t empty =
      __ballot_sync(kWholeWarp, segment < p.segments && args.grouping.ids[place] != segment);
  for (int64_t column = begin + lane; empty && column < end; column += 32) {
    const int64_t offset = args.out.column_offsets(column);
    for (uint32_t left = empty; left; left &= left - 1) {
      const int64_t at = offset + (first + __ffs(left) - 1) * args.out.row_stride;
      static_cast<Bits*>(args.out.data)[at] = p.reducer.empty_bits;
      if (args.positions) args.positions[at] = args.empty_position;
    }
  }
}

}  // namespace

void write_empty_segments(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args) {
  const int size = size_of(p.dtype);
  if (seeks_empties(p)) {
    const int64_t warps = ceil_div(p.segments, 32) * ceil_div(p.columns, kColumnsPerWarp);
    return switch_bits(size, [&](auto zero) {
      launch_threads(stream, write_empties<decltype(zero)>, warps * 32, p, args);
    });
  }
  const int64_t count = p.segments * p.columns;
  fill(stream, FillArgs::dense(args.out.data, size, count, p.reducer.empty_bits));
  if (args.positions)
    fill(stream, FillArgs::dense(args.positions, sizeof(int64_t), count, args.empty_position));
}

}  // namespace baracuda::gpu
