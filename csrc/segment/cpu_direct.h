// Reduces rows in the order that they come, where grouping them would cost more than it saves. A
// task owns a part of the rows, and a table with a state for each segment and column; the tables
// are then combined pairwise. Parts follow from the problem alone, so threads change no bit.
#pragma once

#include "common/workspace.h"
#include "segment/cpu_reductions.h"

namespace baracuda::cpu {

struct DirectTuning {
  // Parts are as short as the cost of their tables allows, which keeps long sums accurate. A lone
  // column is so cheap to add that its parts are twice as long.
  static constexpr int64_t kPartRowsPerSegment = 8;
  static constexpr int64_t kMinPartRows = 1 << 11;
  static constexpr int64_t kMaxPartRows = 1 << 24;  // where a float32 sum of ones stops growing

  // Grouping costs by rows, so the wider they are, the smaller a table must be to beat it.
  static constexpr int64_t kNarrowColumns = 8;
  static constexpr int64_t kMaxCellsPerRow = 2;  // a narrow segment counts as one cell
  // One thread may as well sum this many elements alone.
  static constexpr int64_t kSerialElements = 1 << 18;
};

inline int64_t direct_parts(const SegmentProblem& p) {
  using Tuning = DirectTuning;
  const int64_t rows_per_segment = Tuning::kPartRowsPerSegment * (p.columns == 1 ? 2 : 1);
  const int64_t part_rows = std::max(rows_per_segment * p.segments, Tuning::kMinPartRows);
  return std::max<int64_t>(p.rows / part_rows, 1);
}

// A sum of one part needs no table, if the output is as wide as the accumulator.
inline bool sums_in_output(const SegmentProblem& p) {
  return (p.op == SegmentOp::kAdd || p.op == SegmentOp::kSum) && (!is_half(p.dtype) || p.widens) &&
         direct_parts(p) == 1;
}

inline bool reduces_directly(const SegmentProblem& p) {
  using Tuning = DirectTuning;
  if (ceil_div(p.rows, direct_parts(p)) > Tuning::kMaxPartRows) return false;
  const bool narrow = p.columns <= Tuning::kNarrowColumns || p.along_last_dim;
  if (sums_in_output(p) && (narrow || p.rows * p.columns <= Tuning::kSerialElements)) return true;
  return p.segments * (narrow ? 1 : p.columns) <= Tuning::kMaxCellsPerRow * p.rows;
}

struct TableBuffers {
  TableBuffers(Workspace& workspace, const SegmentProblem& p, int64_t state_size)
      : parts(direct_parts(p)),
        states(workspace.take(sums_in_output(p) ? 0 : parts * p.segments * p.columns * state_size)),
        counts(workspace.take<uint32_t>(p.op == SegmentOp::kMean ? parts * p.segments : 0)) {}

  int64_t parts;
  void* states;
  uint32_t* counts;
};

// Puts each row of [begin, end) in front of `table[id * stride + place(c, offset in the output)]`.
// It goes last row first, since a neutral state is only neutral after another.
template <class T, class Reducer, class Place>
void absorb_rows(const SegmentProblem& problem, const SegmentArgs& args, const ColumnBlock& columns,
                 int64_t begin, int64_t end, Reducer reducer, typename Reducer::State* table,
                 int64_t stride, Place place) {
  const T* source = static_cast<const T*>(args.source.data);
  const int64_t source_stride = args.source.row_stride, segments = problem.segments;
  const auto absorb = [=](auto& state, T value, int64_t row) {
    state = reducer.combine(reducer.lift(Accumulator<T>(value), row), state);
  };
  if (walks_by_column(problem, columns)) {
    return walk_by_column(args.ids, begin, end, columns.count, [&](int64_t c) {
      return [=, values = source + columns.source(c), states = table + place(c, columns.out(c))](
                 int64_t row, int64_t id) {
        if (in_range(id, segments)) absorb(states[id * stride], values[row * source_stride], row);
      };
    });
  }
  vectorised([=, &columns, ids = args.ids, first = place(0, columns.out(0))] {
    for (int64_t row = end - 1; row >= begin; --row) {
      const int64_t id = ids[row], coming = ids[std::max(row - TileTuning::kRowLookahead, begin)];
      if (in_range(coming, segments)) columns.prefetch(table + coming * stride + first);
      if (!in_range(id, segments)) continue;
      columns.for_each([=, states = table + id * stride, values = source + row * source_stride](
                           int64_t c, int64_t from, int64_t to) {
        absorb(states[place(c, to)], values[from], row);
      });
    }
  });
}

template <class A>
struct ScaledSum : Sum<A> {
  A lift(A value, int64_t) const { return multiply(alpha, value); }

  A alpha;
};

template <class T>
void sum_in_output(const SegmentProblem& problem, const SegmentArgs& args) {
  using A = Accumulator<T>;
  for_each_block(problem, args, 1, problem.rows, [&](auto& columns, int64_t, int64_t) {
    absorb_rows<T>(problem, args, columns, 0, problem.rows, ScaledSum<A>{{}, args.alpha.as<A>()},
                   static_cast<A*>(args.out.data), args.out.row_stride,
                   [](int64_t, int64_t offset) { return offset; });
  });
}

// What a table starts as. A float sum stays -0.0 only while nothing else is added to it.
template <class Reducer>
auto untouched(const Reducer& reducer) {
  return reducer.neutral();
}
template <class A>
A untouched(const Sum<A>&) {
  return -A{0};
}

// Whether a state has seen no row, or none that changes the output.
template <class Reducer>
bool is_untouched(const Reducer& reducer, typename Reducer::State state) {
  const auto start = untouched(reducer);
  return memcmp(&state, &start, sizeof(state)) == 0;
}
template <class A, class Row>
bool is_untouched(const Extremum<A, Row>&, typename Extremum<A, Row>::State state) {
  return state.row < 0;
}

template <class T, class Reduction>
class DirectReduction {
 public:
  DirectReduction(const SegmentProblem& problem, const SegmentArgs& args,
                  const Reduction& reduction, const TableBuffers& tables)
      : problem_(problem), args_(args), reduction_(reduction), tables_(tables) {}

  void run() const {
    const auto reduce_parts = [&](const ColumnBlock& columns, int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) reduce_part(part, columns);
    };
    const auto finish_segments = [&](const ColumnBlock& columns, int64_t begin, int64_t end) {
      for (; begin < end; begin += kRows) finish(begin, std::min(begin + kRows, end), columns);
    };
    for_each_block(problem_, args_, tables_.parts, problem_.rows / tables_.parts, reduce_parts);
    for_each_block(problem_, args_, problem_.segments, tables_.parts, finish_segments);
  }

 private:
  using State = typename decltype(Reduction::reducer)::State;
  static constexpr int64_t kRows = TileTuning::kRows;

  // The states of one part and one block of columns, [segments, columns.count].
  State* table(int64_t part, const ColumnBlock& columns) const {
    const int64_t first = part * problem_.columns + columns.first;
    return static_cast<State*>(tables_.states) + first * problem_.segments;
  }

  uint32_t* counts(int64_t part) const { return tables_.counts + part * problem_.segments; }

  void reduce_part(int64_t part, const ColumnBlock& columns) const {
    const int64_t rows = problem_.rows, step = ceil_div(rows, tables_.parts);
    const int64_t begin = std::min(part * step, rows), end = std::min(begin + step, rows);
    State* states = table(part, columns);
    std::fill_n(states, problem_.segments * columns.count, untouched(reduction_.reducer));
    absorb_rows<T>(problem_, args_, columns, begin, end, reduction_.reducer, states, columns.count,
                   [](int64_t c, int64_t) { return c; });
    if (problem_.op == SegmentOp::kMean && columns.first == 0) {
      count_rows(args_.ids, begin, end, problem_.segments, counts(part));
    }
  }

  // Combines and writes up to kRows segments.
  void finish(int64_t begin, int64_t end, const ColumnBlock& columns) const {
    const auto reducer = reduction_.reducer;
    const int64_t width = columns.count, stride = args_.out.row_stride;
    for_each_pair(tables_.parts, [&](int64_t first, int64_t second) {
      State *left = table(first, columns), *right = table(second, columns);
      for (int64_t i = begin * width; i < end * width; ++i) {
        left[i] = is_untouched(reducer, left[i]) ? right[i] : reducer.combine(left[i], right[i]);
      }
    });
    int64_t rows[kRows];
    std::fill_n(rows, end - begin, 0);
    for (int64_t part = 0; problem_.op == SegmentOp::kMean && part < tables_.parts; ++part) {
      for (int64_t s = begin; s < end; ++s) rows[s - begin] += counts(part)[s];
    }
    reduction_.with_writer([&](auto write) {
      for (int64_t c = 0; c < width; ++c) {
        const State* states = table(0, columns) + c;
        const int64_t column = columns.first + c, to = columns.out(c);
        // Listed first, because a branch on each would often be mispredicted.
        int64_t touched[kRows], count = 0;
        for (int64_t s = begin; s < end; ++s) {
          touched[count] = s;
          count += !is_untouched(reducer, states[s * width]);
        }
        for (int64_t k = 0; k < count; ++k) {
          const int64_t s = touched[k];
          write({s, column, s * stride + to, rows[s - begin]}, states[s * width]);
        }
      }
    });
  }

  const SegmentProblem& problem_;
  const SegmentArgs& args_;
  const Reduction& reduction_;
  const TableBuffers& tables_;
};

}  // namespace baracuda::cpu
