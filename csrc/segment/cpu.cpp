// The segment family on the CPU.
#include "common/reducer.h"
#include "segment/kernels.h"
#include "sort/cpu_radix.h"

namespace baracuda::cpu {
namespace {

struct GroupBuffers {
  uint64_t* words;
  RadixSorter sorter;

  GroupBuffers(Workspace& workspace, int64_t rows)
      : words(workspace.take<uint64_t>(rows)), sorter(workspace, rows, true) {}

  void sort(Indices ids, int64_t rows, int64_t segments) const {
    sorter.sort(words, rows, [&](int64_t i) { return std::min<uint64_t>(ids[i], segments); });
  }
};

// Calls `body(segment, count, row_at)` for each segment that has rows.
template <class Body>
void for_each_run(const SegmentProblem& problem, Indices ids, void* workspace, const Body& body) {
  Workspace parts(workspace);
  const GroupBuffers buffers(parts, problem.rows);
  buffers.sort(ids, problem.rows, problem.segments);
  const auto row = [&](int64_t i) { return buffers.sorter.position(buffers.words[i]); };
  for (int64_t begin = 0, end = 0; begin < problem.rows; begin = end) {
    const int64_t segment = ids[row(begin)];
    if (!in_range(segment, problem.segments)) return;
    while (end < problem.rows && ids[row(end)] == segment) ++end;
    body(segment, end - begin, [&](int64_t i) { return row(begin + i); });
  }
}

template <class T>
T& at(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix.column<T>(column)[row * matrix.row_stride];
}

template <class T, class Reducer, class RowAt>
typename Reducer::State fold(const Reducer& reducer, const Matrix& source, int64_t column,
                             int64_t begin, int64_t count, const RowAt& row_at) {
  if (count == 1) {
    return reducer.lift(Accumulator<T>(at<T>(source, row_at(begin), column)), row_at(begin));
  }
  const int64_t half = count / 2;
  return reducer.combine(fold<T>(reducer, source, column, begin, half, row_at),
                         fold<T>(reducer, source, column, begin + half, count - half, row_at));
}

}  // namespace

size_t segment_workspace(const SegmentProblem& problem) {
  return bytes_for<GroupBuffers>(problem.rows);
}

void reduce(const SegmentProblem& problem, const SegmentArgs& args, void* workspace) {
  const SegmentOp op = problem.op;
  switch_number(problem.dtype, [&](auto zero) {
    using T = decltype(zero);
    using A = Accumulator<T>;
    const int64_t count = (op >= SegmentOp::kSoftmax ? problem.rows : problem.segments);
    if (op != SegmentOp::kAdd) {
      std::fill_n(static_cast<T*>(args.out.data), count * problem.columns,
                  T(A(op == SegmentOp::kProduct)));
    }
    if (is_extremum(op)) std::fill_n(args.positions, count * problem.columns, -1);
    for_each_run(problem, args.ids, workspace, [&](int64_t segment, int64_t n, auto row_at) {
      for (int64_t c = 0; c < problem.columns; ++c) {
        const auto total = [&](auto reducer) {
          return fold<T>(reducer, args.source, c, 0, n, row_at);
        };
        if (op == SegmentOp::kAdd) {
          const A sum = multiply(args.alpha.as<A>(), total(Sum<A>{}));
          if (args.out.dtype == problem.dtype) {
            T& out = at<T>(args.out, segment, c);
            out = T(add(A(out), sum));
          } else {
            at<A>(args.out, segment, c) += sum;
          }
        } else if (op == SegmentOp::kSum || op == SegmentOp::kMean) {
          at<T>(args.out, segment, c) = T(total(Sum<A>{}) / A(op == SegmentOp::kMean ? n : 1));
        } else if (op == SegmentOp::kProduct) {
          at<T>(args.out, segment, c) = T(total(Product<A>{}));
        } else if (is_extremum(op)) {
          const Extremum<A> reducer{op == SegmentOp::kMin};
          const auto best = total(reducer);
          T& out = at<T>(args.out, segment, c);
          out = T(reducer.value(best));
          args.positions[&out - static_cast<T*>(args.out.data)] = best.row;
        } else if (op == SegmentOp::kSoftmax) {
          if constexpr (!std::is_integral_v<T>) {
            const auto scale = total(SoftmaxScale<A>{});
            for (int64_t i = 0; i < n; ++i) {
              const A value = A(at<T>(args.source, row_at(i), c));
              at<T>(args.out, row_at(i), c) = T(SoftmaxScale<A>{}.normalise(value, scale));
            }
          }
        } else {
          T value = at<T>(args.source, segment, c);
          if (op == SegmentOp::kMeanBackward) value = T(A(value) / A(n));
          for (int64_t i = 0; i < n; ++i) at<T>(args.out, row_at(i), c) = value;
        }
      }
    });
  });
}

void gather(const SegmentProblem& problem, const SegmentArgs& args, void* workspace) {
  reduce(problem, args, workspace);
}

size_t group_workspace(int64_t rows, int64_t) { return bytes_for<GroupBuffers>(rows); }

void group(Indices ids, int64_t rows, int64_t segments, MutableGrouping out, void* workspace) {
  Workspace parts(workspace);
  const GroupBuffers buffers(parts, rows);
  buffers.sort(ids, rows, segments);
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t row = buffers.sorter.position(buffers.words[i]);
    out.ids.set(i, std::min<uint64_t>(ids[row], segments));
    out.rows.set(i, row);
  }
}

void ids_from_offsets(Indices offsets, int64_t segments, int64_t rows, int64_t* ids) {
  parallel_for(rows, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) ids[row] = segment_of_row(offsets, segments, row);
  });
}

}  // namespace baracuda::cpu
