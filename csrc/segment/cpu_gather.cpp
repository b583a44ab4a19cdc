// index_select and the mean's backward on the CPU. A task owns a range of output rows.
#include "segment/cpu.h"

namespace baracuda::cpu {
namespace {

struct MeanBackwardBuffers {
  MeanBackwardBuffers(Workspace& workspace, const SegmentProblem& p)
      : counts(workspace.take<int64_t>(p.segments)),
        shares(workspace.take(p.segments * p.columns * size_of(p.dtype))) {}

  int64_t* counts;
  void* shares;
};

// A row of kPiece to 2 * kPiece bytes is two pieces that may overlap. Longer ones repay a call.
template <size_t kPiece = 2>
void copy_rows(const SegmentProblem& problem, const SegmentArgs& args) {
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

void select(const SegmentProblem& problem, const SegmentArgs& args) {
  if (problem.columns > 1 && args.source.has_packed_rows() && args.out.has_packed_rows())
    return copy_rows(problem, args);
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    const auto* table = static_cast<const decltype(zero)*>(args.source.data);
    map_rows<decltype(zero)>(
        problem, args, [table, stride = args.source.row_stride](int64_t, int64_t id) {
          return [row = table + id * stride](int64_t, int64_t offset) { return row[offset]; };
        });
  });
}

// Writes the source, divided by the counts, to a table.
template <class T>
void divide_rows(const SegmentProblem& problem, const SegmentArgs& args, const int64_t* counts) {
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

}  // namespace

size_t segment_workspace(const SegmentProblem& problem) {
  if (!is_gather(problem.op)) return reduce_workspace(problem);
  return problem.op == SegmentOp::kSelect ? 0 : bytes_for<MeanBackwardBuffers>(problem);
}

void gather(const SegmentProblem& problem, const SegmentArgs& args, void* workspace) {
  if (problem.op == SegmentOp::kSelect || problem.segments == 0) return select(problem, args);
  Workspace parts(workspace);
  const MeanBackwardBuffers buffers(parts, problem);
  count_rows(args.ids, 0, problem.rows, problem.segments, buffers.counts);
  Matrix shares{buffers.shares, problem.dtype, problem.rows_adjacent ? 1 : problem.columns, {}};
  shares.column_offsets.append(problem.columns, problem.rows_adjacent ? problem.segments : 1);
  switch_float(problem.dtype, [&](auto zero) {
    divide_rows<decltype(zero)>(problem, {args.source, shares, args.ids}, buffers.counts);
  });
  select(problem, {shares, args.out, args.ids});
}

}  // namespace baracuda::cpu
