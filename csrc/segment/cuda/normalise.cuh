// The second half of a reduction that normalises its rows.
#pragma once

#include "primitives/cuda/row_gather.cuh"
#include "segment/cuda/stages.cuh"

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

template <class T, class Reducer>
void normalise_rows(const Stream& stream, const ReduceProblem& p, const ReduceArgs& args,
                    const void* scales) {
  if constexpr (Reducer::kNormalises) {
    using Scale = typename Writer<T, Reducer>::Stored;
    launch_gather<Normalising<Reducer>::template Reader, T>(
        stream, {p, args.out, args.ids, {}}, args.source, static_cast<const Scale*>(scales),
        p.columns);
  }
}

}  // namespace baracuda::gpu
