// The grouped variant: group the ids, write the empty segments, and reduce the rest in tiles.
#include "fill/kernels.h"
#include "segment/sinks.cuh"
#include "segment/stages.cuh"
#include "segment/tiles.cuh"

namespace baracuda::gpu {
namespace {

constexpr int kColumnsPerWarp = 1024;

// A lane looks its segment up in the sorted ids, and the warp then writes those that are missing.
template <class Bits>
__global__ void write_empties(SegmentProblem p, const __grid_constant__ SegmentArgs args,
                              Bits value) {
  await_earlier_kernels();
  const int lane = threadIdx.x % 32;
  const int64_t stretches = ceil_div(p.columns, kColumnsPerWarp), warp = global_thread() / 32;
  const int64_t first = warp / stretches * 32, begin = warp % stretches * kColumnsPerWarp;
  const int64_t end = min(begin + kColumnsPerWarp, p.columns), segment = first + lane;
  const int64_t place = min(first_place(args.grouping.ids, p.rows, segment), p.rows - 1);
  const uint32_t empty =
      __ballot_sync(kWholeWarp, segment < p.segments && args.grouping.ids[place] != segment);
  for (int64_t column = begin + lane; empty && column < end; column += 32) {
    const int64_t offset = args.out.column_offsets(column);
    for (uint32_t left = empty; left; left &= left - 1) {
      const int64_t at = offset + (first + __ffs(left) - 1) * args.out.row_stride;
      static_cast<Bits*>(args.out.data)[at] = value;
      if (args.positions) args.positions[at] = args.empty_position;
    }
  }
}

template <class T>
void write_empty_segments(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args) {
  const auto value = bit_cast<Builtin<sizeof(T)>>(
      static_cast<T>(static_cast<Accumulator<T>>(p.op == SegmentOp::kProduct)));
  if (seeks_empties(p)) {
    const int64_t warps = ceil_div(p.segments, 32) * ceil_div(p.columns, kColumnsPerWarp);
    return launch_threads(stream, write_empties<Builtin<sizeof(T)>>, warps * 32, p, args, value);
  }
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  const int64_t count = p.segments * p.columns;
  fill(stream, FillArgs::dense(args.out.data, sizeof(T), count, bits));
  if (args.positions) fill(stream, FillArgs::dense(args.positions, 8, count, args.empty_position));
}

template <class T, int kWidth, class Position>
void reduce_as(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
               const GroupedBuffers& buffers) {
  const auto reduce = [&](const auto& sink) {
    reduce_levels<T, kWidth, Position>(stream, p, args, buffers, sink);
  };
  if (is_extremum(p.op)) {
    reduce(ExtremumSink<T, Position>{{args.out}, {p.op == SegmentOp::kMin}, args.positions});
  } else if (p.op == SegmentOp::kProduct) {
    // Products are rare, and do without vectors.
    reduce_levels<T, 1, Position>(stream, p, args, buffers, ProductSink<T>{{args.out}});
  } else if (p.op != SegmentOp::kSoftmax) {
    reduce(SumSink<T>(p, args));
  } else if constexpr (!std::is_integral_v<T>) {
    reduce(SoftmaxSink<T>{{Matrix::packed(buffers.softmax_scales, p.dtype, p.columns, p.columns)}});
    normalise_rows(stream, p, args, buffers.softmax_scales);
  }
}

void reduce_round(const Stream& stream, const SegmentProblem& p, SegmentArgs args,
                  const GroupedBuffers& buffers) {
  args.grouping = grouping_of(stream, p, args, buffers.groups);
  switch_number(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidth = kVectorWidth<T>;
    if (p.op != SegmentOp::kAdd && p.op != SegmentOp::kSoftmax)
      write_empty_segments<T>(stream, p, args);
    const bool vectors = args.source.has_vectors_of(kWidth) && args.out.has_vectors_of(kWidth);
    const auto reduce = args.grouping.ids.wide ? reduce_as<T, 1, uint64_t>
                        : vectors              ? reduce_as<T, kWidth, uint32_t>
                                               : reduce_as<T, 1, uint32_t>;
    reduce(stream, p, args, buffers);
  });
}

}  // namespace

void reduce_grouped(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                    void* scratch) {
  SegmentProblem round = first_round(p, stream.target);
  Workspace workspace(scratch);
  const GroupedBuffers buffers(workspace, round, stream.target);
  reduce_round(stream, round, args, buffers);
  round.op = SegmentOp::kAdd;
  for (int64_t row = round.rows; row < p.rows; row += round.rows) {
    round.rows = std::min(round.rows, p.rows - row);
    reduce_round(stream, round, from_row(args, row), buffers);
  }
}

}  // namespace baracuda::gpu
