// The segment reductions on the CPU: chooses between the direct and the grouped kernel. The choice
// ignores strides and any grouping at hand, so that neither changes the bits of a result.
#include <optional>

#include "fill/kernels.h"
#include "segment/cpu_direct.h"
#include "segment/cpu_grouped.h"

namespace baracuda::cpu {
namespace {

// Calls `body(T{}, reduction)`.
template <class Body>
void switch_reduction(const SegmentProblem& p, const SegmentArgs& args, void* scales,
                      const Body& body) {
  if (p.op == SegmentOp::kSoftmax) {
    return switch_float(p.dtype, [&](auto zero) {
      using Reduction = Normalisation<decltype(zero)>;
      const Reduction softmax{{}, static_cast<typename Reduction::Scale*>(scales), p.columns};
      body(zero, softmax);
      softmax.normalise_rows(p, args);
    });
  }
  switch_number(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* out = static_cast<T*>(args.out.data);
    if (p.op == SegmentOp::kProduct) return body(zero, Multiplication<T>{{}, out});
    if (!is_extremum(p.op)) return body(zero, Summation<T>{{}, p, args});
    const bool smallest = p.op == SegmentOp::kMin;
    // A row number as wide as its value lets the comparison use vectors.
    if constexpr (sizeof(T) <= 4) {
      if (!needs_wide_positions(p.rows)) {
        return body(zero, Comparison<T, int32_t>{{smallest}, out, args.positions});
      }
    }
    body(zero, Comparison<T, int64_t>{{smallest}, out, args.positions});
  });
}

int64_t state_size(const SegmentProblem& p) {
  if (is_extremum(p.op) && needs_wide_positions(p.rows)) return 16;
  const bool pair = is_extremum(p.op) || p.op == SegmentOp::kSoftmax;
  return (pair ? 2 : 1) * size_of(accumulator_of(p.dtype));
}

struct ReduceBuffers {
  ReduceBuffers(Workspace& workspace, const SegmentProblem& p) {
    scales =
        workspace.take(p.op == SegmentOp::kSoftmax ? p.segments * p.columns * state_size(p) : 0);
    if (reduces_directly(p)) {
      tables.emplace(workspace, p, state_size(p));
      return;
    }
    carries.emplace(workspace, p, state_size(p));
    if (p.has_grouping) return;
    const bool wide = needs_wide_positions(std::max(p.rows, p.segments));
    for (MutableIndices* array : {&grouping.ids, &grouping.rows}) {
      *array = {workspace.take(p.rows * (wide ? 8 : 4)), wide};
    }
    group_scratch = workspace.take(group_workspace(p.rows, p.segments));
  }

  void* scales;
  std::optional<TableBuffers> tables;
  std::optional<CarryBuffers> carries;
  MutableGrouping grouping;
  void* group_scratch = nullptr;
};

// The kernels write only the segments that have rows.
void write_empty_segments(const SegmentProblem& p, const SegmentArgs& args) {
  if (p.op == SegmentOp::kAdd || p.op == SegmentOp::kSoftmax) return;
  const int64_t count = p.segments * p.columns;
  switch_number(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const T value(Accumulator<T>(p.op == SegmentOp::kProduct ? 1 : 0));
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof(value));
    fill(FillArgs::dense(args.out.data, sizeof(T), count, bits));
  });
  if (!is_extremum(p.op)) return;
  fill(FillArgs::dense(args.positions, sizeof(int64_t), count, args.empty_position));
}

}  // namespace

size_t reduce_workspace(const SegmentProblem& problem) { return bytes_for<ReduceBuffers>(problem); }

void reduce(const SegmentProblem& problem, const SegmentArgs& args, void* workspace) {
  write_empty_segments(problem, args);
  if (problem.rows == 0) return;
  Workspace parts(workspace);
  const ReduceBuffers buffers(parts, problem);
  Grouping grouping = args.grouping;
  if (!buffers.tables && !problem.has_grouping) {
    const auto [ids, rows] = buffers.grouping;
    group(args.ids, problem.rows, problem.segments, buffers.grouping, buffers.group_scratch);
    grouping = {{ids.data, ids.wide}, {rows.data, rows.wide}};
  }
  switch_reduction(problem, args, buffers.scales, [&](auto zero, const auto& reduction) {
    using T = decltype(zero);
    using Reduction = std::decay_t<decltype(reduction)>;
    if (buffers.carries) {
      GroupedReduction<T, Reduction>(problem, args, grouping, reduction, *buffers.carries).run();
    } else if (sums_in_output(problem)) {
      sum_in_output<T>(problem, args);
    } else {
      DirectReduction<T, Reduction>(problem, args, reduction, *buffers.tables).run();
    }
  });
}

}  // namespace baracuda::cpu
