// From a table to the rows whose ids name it, through a Reader.
#pragma once

#include "primitives/cuda/packed_gather.cuh"
#include "primitives/cuda/row_block.cuh"

namespace baracuda::gpu {

// The rows that a thread has in flight, in about 64 bytes of registers.
template <class Reader>
constexpr int kBatchRows = sizeof(Fetched<Reader>) > 32  ? 2
                           : sizeof(Fetched<Reader>) > 4 ? 4
                                                         : 8;

struct GatherParams {
  RowProblem problem;
  Matrix out;
  // Entry i takes ids[i] to rows[i]. Either list may be absent, and then stands for i itself.
  Ids ids;
  Indices rows;
  bool sweeps = false;
};

// For any layout. A thread takes one vector of columns in a few entries, a block's rows apart.
template <class Reader>
__global__ __launch_bounds__(2 * RowTuning::kRowBlockThreads,
                             2) void gather_rows(const __grid_constant__ GatherParams p,
                                                 const __grid_constant__ Reader reader,
                                                 RowBlock block, uint32_t chunks) {
  await_earlier_kernels();
  using T = typename Reader::Element;
  using Result = typename Reader::Result;
  constexpr int kWidth = kReaderWidth<Reader>, kBatch = kBatchRows<Reader>;
  const RowBlockPlace place(block, chunks);
  if (place.row >= block.rows || place.unit * kWidth >= p.problem.columns) return;
  const auto column = reader.column(place.unit * kWidth);
  T* const out = p.out.column<T>(place.unit * kWidth);

  const int64_t first = int64_t{place.chunk} * kBatch * block.rows + place.row;
  if (first >= p.problem.rows) return;
  const int left = min(p.problem.rows - first, int64_t{INT32_MAX});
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
    ids[k] = p.ids.resolve(ids[k], p.problem.segments);
    found[k] = ids[k] >= 0;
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

template <class Reader>
__global__ void gather_short_columns(const __grid_constant__ GatherParams p,
                                     const __grid_constant__ Reader reader, ShortColumns shape) {
  await_earlier_kernels();
  using T = typename Reader::Element;
  constexpr int kBatch = ShortColumns::kBatch;
  const ShortColumnPlace place(shape);
  const int64_t id = p.ids.resolve(p.ids.data ? p.ids[place.row] : place.row, p.problem.segments);
  const int64_t row = p.rows.data ? p.rows[place.row] : place.row;
  if (!in_range(row, p.problem.rows)) return;
  const bool found = id >= 0;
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

// False if neither kernel for packed rows suits the problem.
template <class Reader>
bool launch_packed(const Stream& stream, const GatherParams& params, const Reader& reader) {
  const RowProblem& p = params.problem;
  const int64_t units = p.columns / kReaderWidth<Reader>, count = p.rows * units;
  const auto packed = [&] {
    return PackedGather{params.ids, p.rows, p.segments, params.out.data, Divisor(units)};
  };
  if constexpr (sizeof(typename Reader::Result) == 16) {
    if (params.sweeps) {
      const SweepShape shape(p, stream.target);
      launch(stream, gather_swept<Reader>, ceil_div(p.rows, shape.share), SweepShape::kThreads,
             shape.shared_bytes(), packed(), shape, reader);
      return true;
    }
  }
  if (std::max(count, p.columns) > INT32_MAX || slab_bytes(p, stream.target) < row_bytes(p))
    return false;
  // L2 sets the pace for rows of one vector, and more loads in flight only delay the stores.
  const int batch = units == 1 ? 2 : 4;
  launch(stream, batch == 2 ? gather_flat<Reader, 2> : gather_flat<Reader, 4>,
         ceil_div(count, batch * kBlockThreads), kBlockThreads, 0, packed(), count, reader);
  return true;
}

// Launches the widest Reader<T, width> that `source` and the output allow.
template <template <class, int> class Reader, class T, int kWidth = kVectorWidth<T>, class... Rest>
void launch_gather(const Stream& stream, const GatherParams& params, const Matrix& source,
                   const Rest&... rest) {
  if constexpr (kWidth > 1) {
    if (!source.has_vectors_of(kWidth) || !params.out.has_vectors_of(kWidth)) {
      // Only plain copies are common enough to earn a kernel for every width.
      constexpr int kNext = std::is_same_v<Reader<T, 1>, Copy<T, 1>> ? kWidth / 2 : 1;
      return launch_gather<Reader, T, kNext>(stream, params, source, rest...);
    }
  }
  const RowProblem& p = params.problem;
  if (p.rows == 0) return;
  const Reader<T, kWidth> reader{source, rest...};
  if constexpr (kWidth == 1) {
    if (has_short_columns(p)) {
      const ShortColumns shape(p.rows, p.columns, stream.target);
      return launch_threads(stream, gather_short_columns<Reader<T, 1>>, shape.threads(), params,
                            reader, shape);
    }
  }
  if (params.ids.data && !params.rows.data && !p.rows_adjacent && source.has_packed_rows() &&
      params.out.has_packed_rows() && launch_packed(stream, params, reader)) {
    return;
  }
  constexpr int kBatch = kBatchRows<Reader<T, kWidth>>;
  const RowBlock block = gather_block(p, stream.target, p.columns / kWidth, kBatch);
  const int64_t chunks = ceil_div(p.rows, block.rows * kBatch);
  launch(stream, gather_rows<Reader<T, kWidth>>, chunks * block.column_blocks, block.threads(), 0,
         params, reader, block, chunks);
}

}  // namespace baracuda::gpu
