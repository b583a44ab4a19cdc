// The grouped variant: group the ids, write the empty segments, and reduce the rest in tiles.
#pragma once

#include "segment/cuda/normalise.cuh"
#include "segment/cuda/tiles.cuh"

namespace baracuda::gpu {

template <class T, class Reducer, class Position>
void reduce_round(const Stream& stream, const ReduceProblem& p, ReduceArgs args,
                  const GroupedBuffers& buffers) {
  args.grouping = buffers.groups.grouping(stream, p, args.ids, args.grouping);
  if (p.writes_empties()) write_empty_segments(stream, p, args);
  // Problems with 64-bit positions are too rare to earn kernels with vectors.
  constexpr int kWidth = Reducer::kLoadsVectors && sizeof(Position) == 4 ? kVectorWidth<T> : 1;
  // An expanded source, as the gradient of a sum is, fills a vector from one element.
  const OffsetMap& columns = args.source.column_offsets;
  const bool repeats = p.is_sum() && columns.strides[0] == 0 && columns.sizes[0] % kWidth == 0;
  const bool vectors =
      (repeats || args.source.has_vectors_of(kWidth)) && args.out.has_vectors_of(kWidth);
  const Writer<T, Reducer> writer(p, to_scales(p, args, buffers.scales));
  const bool spreads =
      spreads_columns(p) && args.source.has_packed_rows() && args.out.has_packed_rows();
  using Spread = std::conditional_t<kWidth == 1, Lanes<1>, SpreadLanesOf<T>>;
  constexpr bool kMayAdd = kWidth > 1 && Reducer::kAtomics == Atomics::kAdd;
  const auto reduce = vectors    ? reduce_levels<T, Lanes<kWidth>, Position, false, Reducer>
                      : !spreads ? reduce_levels<T, Lanes<1>, Position, false, Reducer>
                      : p.ending == Ending::kAdd
                          ? reduce_levels<T, Spread, Position, kMayAdd, Reducer>
                          : reduce_levels<T, Spread, Position, false, Reducer>;
  reduce(stream, p, args, buffers, writer);
  normalise_rows<T, Reducer>(stream, p, args, buffers.scales);
}

template <class T, class Reducer, class Position>
void reduce_grouped(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args,
                    void* scratch) {
  ReduceProblem round = first_round(p, stream.target);
  Workspace workspace(scratch);
  const GroupedBuffers buffers(workspace, round, stream.target);
  reduce_round<T, Reducer, Position>(stream, round, args, buffers);
  if (!round.adds()) round.ending = Ending::kAdd;
  for (int64_t row = round.rows; row < p.rows; row += round.rows) {
    round.rows = std::min(round.rows, p.rows - row);
    reduce_round<T, Reducer, Position>(stream, round, from_row(args, row), buffers);
  }
}

}  // namespace baracuda::gpu
