// From a table to the rows: index_select, the mean's backward, and the second half of softmax.
#include "common/launch.cuh"
#include "common/reducer.h"
#include "common/vector.cuh"
#include "segment/stages.cuh"

namespace baracuda::gpu {
namespace {

// A `Reader` makes one output vector: finish(fetch(column(c), id, entry)), in two steps so that a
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
    uint32_t count_low, count_high;
  };

  Indices counts;

  __device__ Fetched fetch(const T* column, int64_t id, int64_t row) const {
    const auto* count = static_cast<const uint32_t*>(counts.from(id).data);
    return {Copy<T, kWidth>::fetch(column, id, row), count[0], counts.wide ? count[1] : 0};
  }
  __device__ Result finish(const Fetched& fetched) const {
    const auto quotients =
        divide(Vector<Accumulator<T>, kWidth>::of([&](int i) { return fetched.values[i]; }),
               int64_t{fetched.count_high} << 32 | fetched.count_low);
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

template <class Reader>
using Fetched = decltype(std::declval<Reader>().fetch({}, 0, 0));

// The rows that a thread has in flight, in about 64 bytes of registers.
template <class Reader>
constexpr int kBatchRows = sizeof(Fetched<Reader>) > 32  ? 2
                           : sizeof(Fetched<Reader>) > 4 ? 4
                                                         : 8;

struct Params {
  SegmentProblem problem;
  Matrix out;
  // Entry i takes ids[i] to rows[i]. Either list may be absent, and then stands for i itself.
  Indices ids, rows;
};

// A block takes `chunk_rows` entries, and a thread one vector of columns in every few of them.
template <class Reader>
__global__ __launch_bounds__(2 * SegmentTuning::kRowBlockThreads,
                             2) void gather_rows(const __grid_constant__ Params p,
                                                 const __grid_constant__ Reader reader,
                                                 RowBlock block, uint32_t chunks, int chunk_rows) {
  using T = typename Reader::Element;
  using Result = typename Reader::Result;
  constexpr int kWidth = sizeof(Result) / sizeof(T), kBatch = kBatchRows<Reader>;
  const RowBlockPlace place(block, chunks);
  if (place.row >= block.rows || place.unit * kWidth >= p.problem.columns) return;
  const auto column = reader.column(place.unit * kWidth);
  T* const out = p.out.column<T>(place.unit * kWidth);

  int64_t first = int64_t{place.chunk} * chunk_rows + place.row;
  int left = min(p.problem.rows - first, int64_t{chunk_rows - place.row});
  for (; left > 0; left -= kBatch * block.rows, first += kBatch * block.rows) {
    // Past the end, a thread repeats its first entry and writes nothing.
    const auto present = [&](int k) { return k * block.rows < left; };
    const auto entry = [&](int k) { return first + (present(k) ? k * block.rows : 0); };
    const auto look_up = [&](Indices list, int64_t (&items)[kBatch]) {
#pragma unroll
      for (int k = 0; k < kBatch; ++k) items[k] = entry(k);
      if (!list.data) return;
      with_type(list, [&](const auto* typed) {
#pragma unroll
        for (int k = 0; k < kBatch; ++k) items[k] = load_once(typed + items[k]);
      });
    };
    int64_t ids[kBatch];
    look_up(p.ids, ids);
    Fetched<Reader> fetched[kBatch] = {};
    bool found[kBatch];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      found[k] = in_range(ids[k], p.problem.segments);
      if (found[k]) fetched[k] = reader.fetch(column, ids[k], entry(k));
    }
    const auto store = [&](int k, T* to) {
      store_once(&vector_at<kWidth>(to), found[k] ? reader.finish(fetched[k]) : Result{});
    };
    if (p.rows.data) {
      int64_t rows[kBatch];
      look_up(p.rows, rows);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        if (present(k) && in_range(rows[k], p.problem.rows))
          store(k, out + rows[k] * p.out.row_stride);
      }
    } else {
      T* to = out + first * p.out.row_stride;
#pragma unroll
      for (int k = 0; k < kBatch; ++k, to += block.rows * p.out.row_stride) {
        if (present(k)) store(k, to);
      }
    }
  }
}

template <class Reader>
__global__ void gather_short_columns(const __grid_constant__ Params p,
                                     const __grid_constant__ Reader reader, ShortColumns shape) {
  using T = typename Reader::Element;
  constexpr int kBatch = ShortColumns::kBatch;
  const ShortColumnPlace place(shape);
  const int64_t id = p.ids.data ? p.ids[place.row] : place.row;
  const int64_t row = p.rows.data ? p.rows[place.row] : place.row;
  if (!in_range(row, p.problem.rows)) return;
  const bool found = in_range(id, p.problem.segments);
  T* const out = static_cast<T*>(p.out.data) + row * p.out.row_stride;

  for (int64_t first = place.first; first < place.end; first += kBatch * shape.step) {
    const auto column = [&](int k) { return first + k * shape.step; };
    Fetched<Reader> fetched[kBatch] = {};
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (found && column(k) < place.end)
        fetched[k] = reader.fetch(reader.column(column(k)), id, row);
    }
#pragma unroll
    for (int k = 0; k < kBatch && column(k) < place.end; ++k) {
      store_once(&vector_at<1>(out + p.out.column_offsets(column(k))),
                 found ? reader.finish(fetched[k]) : typename Reader::Result{});
    }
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
  const SegmentProblem& p = params.problem;
  if (p.rows == 0) return;
  const Reader<T, kWidth> reader{source, rest...};
  if constexpr (kWidth == 1) {
    if (has_short_columns(p)) {
      const ShortColumns shape(p.rows, p.columns, stream.target);
      return launch_threads(stream, gather_short_columns<Reader<T, 1>>, shape.threads(), params,
                            reader, shape);
    }
  }
  const RowBlock block = gather_block(p, stream.target, p.columns / kWidth);
  const int chunk_rows = gather_chunk_rows(p, stream.target, block, kBatchRows<Reader<T, kWidth>>);
  const int64_t chunks = ceil_div(p.rows, chunk_rows);
  launch(stream, gather_rows<Reader<T, kWidth>>, chunks * block.column_blocks, block.threads(), 0,
         params, reader, block, chunks, chunk_rows);
}

// Neighbouring lanes find a segment's start and its end.
__global__ void count_grouped(Indices sorted_ids, int64_t rows, int64_t segments,
                              MutableIndices counts) {
  const int64_t segment = global_thread() / 2;
  const int64_t start = first_place(sorted_ids, rows, segment + threadIdx.x % 2);
  const int64_t end = __shfl_down_sync(kWholeWarp, start, 1);
  if (threadIdx.x % 2 == 0 && segment < segments) counts.set(segment, end - start);
}

void divide_rows(const Stream& stream, const Params& params, const Matrix& table,
                 MutableIndices counts) {
  switch_float(params.problem.dtype, [&](auto zero) {
    launch_widest<DivideByCount, decltype(zero)>(stream, params, table,
                                                 Indices{counts.data, counts.wide});
  });
}

}  // namespace

void gather(const Stream& stream, Variant variant, const SegmentProblem& p, const SegmentArgs& args,
            void* scratch) {
  Workspace workspace(scratch);
  const GatherBuffers buffers(workspace, p, stream.target, variant);
  Params params{p, args.out, args.ids, {}};
  const bool grouped = variant == Variant::kGrouped;
  const Grouping grouping = grouped ? grouping_of(stream, p, args, buffers.groups) : args.grouping;
  if (grouped) params = {p, args.out, grouping.ids, grouping.rows};
  Matrix table = args.source;
  if (p.op == SegmentOp::kMeanBackward) {
    if (grouping.ids.data && p.segments < p.rows) {
      launch_threads(stream, count_grouped, 2 * p.segments, grouping.ids, p.rows, p.segments,
                     buffers.counts);
    } else {
      count_rows(stream, p, args.ids, buffers.counts);
    }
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
