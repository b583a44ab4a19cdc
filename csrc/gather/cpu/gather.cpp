// index_select and the mean's backward on the CPU. A task owns a range of output rows.
#include "gather/cpu/plan.h"
#include "primitives/cpu/columns.h"
#include "primitives/reducers.h"

namespace baracuda::cpu {
namespace {

// A row of kPiece to 2 * kPiece bytes is two pieces that may overlap. Longer ones repay a call.
template <size_t kPiece = 2>
void copy_rows(const RowProblem& problem, const RowArgs& args) {
  constexpr size_t kMaxPiece = 64;
  const int64_t size = size_of(problem.dtype), bytes = problem.columns * size;
  if constexpr (kPiece <= kMaxPiece) {
    if (bytes > int64_t{2 * kPiece}) return copy_rows<2 * kPiece>(problem, args);
  }
  const auto* table = static_cast<const char*>(args.source.data);
  auto* out = static_cast<char*>(args.out.data);
  const int64_t table_stride = args.source.row_stride * size, segments = problem.segments;
  const bool prefetches = segments * bytes > TileTuning::kCachedTableBytes;
  switch_indices(args.ids, [&](auto* ids) {
    parallel_for(problem.rows, problem.columns, [&](int64_t begin, int64_t end) {
      vectorised([=] {
        for (int64_t row = begin; row < end; ++row) {
          if (prefetches) {
            const int64_t coming = ids[std::min(row + 2 * TileTuning::kRowLookahead, end - 1)];
            if (in_range(coming, segments)) __builtin_prefetch(table + coming * table_stride);
          }
          char* const to = out + row * bytes;
          if (!in_range(ids[row], segments)) {
            memset(to, 0, bytes);
          } else if (const char* from = table + ids[row] * table_stride; kPiece > kMaxPiece) {
            memcpy(to, from, bytes);
          } else {
            memcpy(to, from, kPiece);
            memcpy(to + bytes - kPiece, from + bytes - kPiece, kPiece);
          }
        }
      });
    });
  });
}

void select(const RowProblem& problem, const RowArgs& args) {
  if (problem.columns > 1 && args.source.has_packed_rows() && args.out.has_packed_rows())
    return copy_rows(problem, args);
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    const auto* table = static_cast<const decltype(zero)*>(args.source.data);
    map_rows<decltype(zero)>(
        problem, args, true, [table, stride = args.source.row_stride](int64_t, int64_t id) {
          return [row = table + id * stride](int64_t, int64_t offset) { return row[offset]; };
        });
  });
}

// Writes the source, divided by the counts, to a table.
template <class T>
void divide_rows(const RowProblem& problem, const RowArgs& args, const int64_t* counts) {
  using A = Accumulator<T>;
  const auto divide = [=, source = static_cast<const T*>(args.source.data),
                       out = static_cast<T*>(args.out.data), source_stride = args.source.row_stride,
                       out_stride = args.out.row_stride](int64_t s, A count, int64_t from,
                                                         int64_t to) {
    out[s * out_stride + to] = T(A(source[s * source_stride + from]) / count);
  };
  for_each_block(problem, args, problem.segments, 1, [&](auto& columns, auto begin, auto end) {
    vectorised([=, &columns, by_column = walks_by_column(problem, columns)] {
      for (int64_t c = 0; by_column && c < columns.count; ++c) {
        const int64_t from = columns.source(c), to = columns.out(c);
        for (int64_t s = begin; s < end; ++s) divide(s, A(counts[s]), from, to);
      }
      for (int64_t s = begin; !by_column && s < end; ++s) {
        if (counts[s] == 0) continue;
        columns.for_each([=, count = A(counts[s])](int64_t, int64_t from, int64_t to) {
          divide(s, count, from, to);
        });
      }
    });
  });
}

// Divides each row as it is read, so that the cost follows the rows and not the table.
template <class T>
void select_shares(const RowProblem& problem, const RowArgs& args, const GatherBuffers& buffers) {
  const int64_t distinct = buffers.numbering.assign(args.ids, problem.rows, problem.segments);
  const int64_t *const numbers = buffers.numbering.numbers, *const counts = buffers.counts;
  count_rows({numbers, true}, 0, problem.rows, distinct, buffers.counts);
  const auto* table = static_cast<const T*>(args.source.data);
  map_rows<T>(problem, args, true, [=, stride = args.source.row_stride](int64_t row, int64_t id) {
    return [from = table + id * stride, count = counts[numbers[row]]](int64_t, int64_t offset) {
      return T(average(Accumulator<T>(from[offset]), count));
    };
  });
}

}  // namespace

void gather(const GatherProblem& problem, const GatherArgs& args, void* scratch) {
  if (!problem.divides || problem.segments == 0) return select(problem, args);
  Workspace workspace(scratch);
  const GatherBuffers buffers(workspace, problem);
  switch_float(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (!buffers.divide_first) return select_shares<T>(problem, args, buffers);
    count_rows(args.ids, 0, problem.rows, problem.segments, buffers.counts);
    const Matrix shares = scratch_table(buffers.divided, problem);
    divide_rows<T>(problem, {args.source, shares, args.ids}, buffers.counts);
    select(problem, {shares, args.out, args.ids});
  });
}

}  // namespace baracuda::cpu
