// From a table to the rows: index_select, the mean's backward, and the second half of softmax.
#include "common/launch.cuh"
#include "common/reducer.h"
#include "common/vector.cuh"
#include "segment/stages.cuh"

namespace baracuda::gpu {
namespace {

constexpr int kBatch = 4;  // rows in flight

// A `Reader` makes one output vector: finish(fetch(column(c), id, row)), in two steps so that a
// whole batch of loads can start together. Its unit of kWidth columns is a `Result`.
template <class T, int kWidth>
struct Copy {
  using Element = T;
  using Result = Vector<T, kWidth>;

  Matrix table;

  __device__ const T* column(int64_t c) const { return table.column<const T>(c); }
  __device__ Result fetch(const T* column, int64_t id, int64_t) const {
    return vector_at<kWidth>(column + id * table.row_stride);
  }
  __device__ Result finish(const Result& fetched) const { return fetched; }
};

template <class T, int kWidth>
struct DivideByCount : Copy<T, kWidth> {
  using Result = Vector<T, kWidth>;
  struct Fetched {
    Result values;
    int64_t count;
  };

  const int64_t* counts;

  __device__ Fetched fetch(const T* column, int64_t id, int64_t row) const {
    return {Copy<T, kWidth>::fetch(column, id, row), counts[id]};
  }
  __device__ Result finish(const Fetched& fetched) const {
    const auto quotients =
        divide(Vector<Accumulator<T>, kWidth>::of([&](int i) { return fetched.values[i]; }),
               fetched.count);
    return Result::of([&](int i) { return quotients[i]; });
  }
};

template <class T, int kWidth>
struct Normalise {
  using Element = T;
  using Result = Vector<T, kWidth>;
  using Reducer = SoftmaxScale<Accumulator<T>>;
  struct Column {
    const T* data;
    const typename Reducer::State* scales;
  };
  struct Fetched {
    Result values;
    Vector<typename Reducer::State, kWidth> scales;
  };

  Matrix data;
  const typename Reducer::State* scales;
  int64_t columns;

  __device__ Column column(int64_t c) const { return {data.column<const T>(c), scales + c}; }
  __device__ Fetched fetch(Column column, int64_t id, int64_t row) const {
    return {load_once(&vector_at<kWidth>(column.data + row * data.row_stride)),
            vector_at<kWidth>(column.scales + id * columns)};
  }
  __device__ Result finish(const Fetched& fetched) const {
    return Result::of([&](int i) {
      return Reducer{}.normalise(static_cast<Accumulator<T>>(fetched.values[i]), fetched.scales[i]);
    });
  }
};

struct Params {
  SegmentProblem problem;
  Matrix out;
  // Entry i takes ids[i] to rows[i]. Either list may be absent, and then stands for i itself.
  Indices ids, rows;
};

// A thread owns one vector of columns in kBatch rows, which lie a kBatch-th of all rows apart.
template <class Reader>
__global__ __launch_bounds__(kBlockThreads) void gather_rows(
    const __grid_constant__ Params p, const __grid_constant__ Reader reader) {
  using T = typename Reader::Element;
  using Result = typename Reader::Result;
  constexpr int kWidth = sizeof(Result) / sizeof(T);
  const SegmentProblem& problem = p.problem;
  const int64_t lanes = problem.columns / kWidth, step = ceil_div(problem.rows, kBatch);
  const int64_t thread = global_thread(), fastest = problem.rows_adjacent ? step : lanes;
  if (thread >= lanes * step) return;
  const int64_t major = thread / fastest, minor = thread - major * fastest;
  const int64_t first = problem.rows_adjacent ? minor : major;
  const int64_t c = (problem.rows_adjacent ? major : minor) * kWidth;

  int64_t ids[kBatch], rows[kBatch];
#pragma unroll
  for (int k = 0; k < kBatch; ++k) ids[k] = rows[k] = min(first + k * step, problem.rows - 1);
  const auto look_up = [](Indices list, int64_t (&entries)[kBatch]) {
    if (!list.data) return;
    with_type(list, [&](const auto* typed) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) entries[k] = load_once(typed + entries[k]);
    });
  };
  look_up(p.ids, ids);
  look_up(p.rows, rows);
  const auto column = reader.column(c);
  const auto is_present = [&](int k) {
    return first + k * step < problem.rows && in_range(rows[k], problem.rows);
  };
  decltype(reader.fetch(column, 0, 0)) fetched[kBatch] = {};
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    if (in_range(ids[k], problem.segments)) fetched[k] = reader.fetch(column, ids[k], rows[k]);
  }
  T* const out = p.out.column<T>(c);
#pragma unroll
  for (int k = 0; k < kBatch; ++k) {
    const Result result = in_range(ids[k], problem.segments) ? reader.finish(fetched[k]) : Result{};
    if (is_present(k)) store_once(&vector_at<kWidth>(out + rows[k] * p.out.row_stride), result);
  }
}

// Launches the widest Reader<T, width> that `source` and the output allow.
template <template <class, int> class Reader, class T, int kWidth = kVectorWidth<T>, class... Rest>
void launch_widest(const Stream& stream, const Params& params, const Matrix& source,
                   const Rest&... rest) {
  if constexpr (kWidth > 1) {
    if (!source.has_vectors_of(kWidth) || !params.out.has_vectors_of(kWidth)) {
      // Only plain copies are common enough to earn a kernel for every width.
      constexpr int kNext = std::is_same_v<Reader<T, 1>, Copy<T, 1>> ? kWidth / 2 : 1;
      return launch_widest<Reader, T, kNext>(stream, params, source, rest...);
    }
  }
  launch_threads(stream, gather_rows<Reader<T, kWidth>>,
                 params.problem.columns / kWidth * ceil_div(params.problem.rows, kBatch), params,
                 Reader<T, kWidth>{source, rest...});
}

void divide_rows(const Stream& stream, const Params& params, const Matrix& table,
                 const int64_t* counts) {
  switch_float(params.problem.dtype, [&](auto zero) {
    launch_widest<DivideByCount, decltype(zero)>(stream, params, table, counts);
  });
}

}  // namespace

void gather(const Stream& stream, Variant variant, const SegmentProblem& p, const SegmentArgs& args,
            void* scratch) {
  Workspace workspace(scratch);
  const GatherBuffers buffers(workspace, p, stream.target, variant);
  Params params{p, args.out, args.ids, {}};
  if (variant == Variant::kGrouped) {
    const Grouping grouping = grouping_of(stream, p, args, buffers.groups);
    params.ids = grouping.ids;
    params.rows = grouping.rows;
  }
  Matrix table = args.source;
  if (p.op == SegmentOp::kMeanBackward) {
    count_rows(stream, p, args.ids, buffers.counts);
    if (!buffers.divide_first) return divide_rows(stream, params, table, buffers.counts);
    table = Matrix::packed(buffers.divided, p.dtype, p.columns,
                           p.rows_adjacent ? p.segments : p.columns);
    if (p.rows_adjacent) std::swap(table.row_stride, table.column_offsets.strides[0]);
    SegmentProblem whole_table = p;
    whole_table.rows = p.segments;
    divide_rows(stream, {whole_table, table, {}, {}}, args.source, buffers.counts);
  }
  switch_bits(size_of(p.dtype), [&](auto zero) {
    if constexpr (sizeof(zero) > 1) launch_widest<Copy, decltype(zero)>(stream, params, table);
  });
}

void normalise_rows(const Stream& stream, const SegmentProblem& p, const SegmentArgs& args,
                    const void* scales) {
  switch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    using State = typename SoftmaxScale<Accumulator<T>>::State;
    launch_widest<Normalise, T>(stream, {p, args.out, args.ids, {}}, args.source,
                                static_cast<const State*>(scales), p.columns);
  });
}

}  // namespace baracuda::gpu
