// The grouped variant: group the ids, write the empty segments, and reduce the rest in tiles.
#pragma once

#include "primitives/cuda/row_gather.cuh"
#include "segment/cuda/tiles.cuh"

namespace baracuda::gpu {

// The Reader that normalises each row by its segment's scale.
template <class Reducer>
struct Normalising {
  template <class T, int kWidth>
  struct Reader {
    using Element = T;
    using Result = Vector<T, kWidth>;
    using Scale = typename Writer<T, Reducer>::Stored;
    struct Column {
      const T* data;
      const Scale* scales;
    };
    struct Fetched {
      Result values;
      Vector<Scale, kWidth> scales;
    };

    Matrix data;
    const Scale* scales;
    int64_t columns;

    __device__ Column column(int64_t c) const { return {data.column<const T>(c), scales + c}; }
    __device__ Column packed_column(uint32_t c) const {
      return {static_cast<const T*>(data.data) + c, scales + c};
    }
    __device__ Fetched fetch(Column column, int64_t id, int64_t row) const {
      return {load_once(&vector_at<kWidth>(column.data + row * data.row_stride)),
              vector_at<kWidth>(column.scales + id * columns)};
    }
    __device__ Result finish(const Fetched& fetched) const {
      return Result::of([&](int i) {
        return Reducer{}.normalise(static_cast<Accumulator<T>>(fetched.values[i]),
                                   fetched.scales[i]);
      });
    }
  };
};

template <class T, class Reducer, class Position>
void reduce_round(const Stream& stream, const ReduceProblem& p, ReduceArgs args,
                  const GroupedBuffers& buffers) {
  args.grouping = buffers.groups.grouping(stream, p, args.ids, args.grouping);
  if (p.writes_empties()) write_empty_segments(stream, p, args);
  // Problems with 64-bit positions are too rare to earn kernels with vectors.
  constexpr int kWidth = Reducer::kLoadsVectors && sizeof(Position) == 4 ? kVectorWidth<T> : 1;
  const bool vectors = args.source.has_vectors_of(kWidth) && args.out.has_vectors_of(kWidth);
  const Matrix out = args.out;
  if (Reducer::kNormalises)
    args.out = Matrix::packed(buffers.scales, p.dtype, p.columns, p.columns);
  const Writer<T, Reducer> writer(p, args);
  if (vectors) {
    reduce_levels<T, kWidth, Position>(stream, p, args, buffers, writer);
  } else {
    reduce_levels<T, 1, Position>(stream, p, args, buffers, writer);
  }
  if constexpr (Reducer::kNormalises) {
    using Scale = typename Writer<T, Reducer>::Stored;
    launch_gather<Normalising<Reducer>::template Reader, T>(
        stream, {p, out, args.ids, {}}, args.source, static_cast<const Scale*>(buffers.scales),
        p.columns);
  }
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
