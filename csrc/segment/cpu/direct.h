// Reduces rows in the order that they come, where grouping them would cost more than it saves. A
// task owns a part of the rows, and a table with a state for each segment and column; the tables
// are then combined pairwise. Parts follow from the problem alone, so threads change no bit.
#pragma once

#include "segment/cpu/stages.h"

namespace baracuda::cpu {

// Puts each row of [begin, end) in front of `table[id * stride + place(c, offset in the output)]`.
// It goes last row first, since a neutral state is only neutral after another.
template <class T, class Reducer, class Place>
void absorb_rows(const RowProblem& problem, const RowArgs& args, const ColumnBlock& columns,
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

// What a table starts as. A float sum stays -0.0 only while nothing else is added to it.
template <class Reducer>
typename Reducer::State untouched(const Reducer& reducer) {
  if constexpr (Reducer::kAtomics == Atomics::kAdd) return -reducer.neutral();
  return reducer.neutral();
}

// Whether a state has seen no row, or none that changes the output.
template <class Reducer>
bool is_untouched(const Reducer& reducer, typename Reducer::State state) {
  if constexpr (Reducer::kHasRow) return state.row < 0;
  const auto start = untouched(reducer);
  return memcmp(&state, &start, sizeof(state)) == 0;
}

// Counts each part's rows by segment, and returns the largest count.
inline int64_t count_parts(const ReduceProblem& p, Indices ids, const TableBuffers& tables) {
  std::atomic<uint32_t> longest{0};
  parallel_for(tables.parts, p.rows / tables.parts, [&](int64_t begin, int64_t end) {
    uint32_t own = 0;
    for (int64_t part = begin; part < end; ++part) {
      uint32_t* const counts = tables.counts + part * p.segments;
      count_rows(ids, tables.first_row(part), tables.first_row(part + 1), p.segments, counts);
      for (int64_t s = 0; s < p.segments; ++s) own = std::max(own, counts[s]);
    }
    for (uint32_t seen = 0; seen < own && !longest.compare_exchange_weak(seen, own);) continue;
  });
  return longest;
}

template <class T, class Reducer>
class DirectReduction {
 public:
  DirectReduction(const ReduceProblem& problem, const ReduceArgs& args, const TableBuffers& tables)
      : problem_(problem), args_(args), writer_(problem, args), tables_(tables) {}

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
  using State = typename Reducer::State;
  static constexpr int64_t kRows = TileTuning::kRows;

  // The states of one part and one block of columns, [segments, columns.count].
  State* table(int64_t part, const ColumnBlock& columns) const {
    const int64_t first = part * problem_.columns + columns.first;
    return static_cast<State*>(tables_.states) + first * problem_.segments;
  }

  uint32_t* counts(int64_t part) const { return tables_.counts + part * problem_.segments; }

  void reduce_part(int64_t part, const ColumnBlock& columns) const {
    State* states = table(part, columns);
    std::fill_n(states, problem_.segments * columns.count, untouched(writer_.reducer));
    absorb_rows<T>(problem_, args_, columns, tables_.first_row(part), tables_.first_row(part + 1),
                   writer_.reducer, states, columns.count, [](int64_t c, int64_t) { return c; });
  }

  // Combines and writes up to kRows segments.
  void finish(int64_t begin, int64_t end, const ColumnBlock& columns) const {
    const auto reducer = writer_.reducer;
    const int64_t width = columns.count, stride = args_.out.row_stride;
    for_each_pair(tables_.parts, [&](int64_t first, int64_t second) {
      State *left = table(first, columns), *right = table(second, columns);
      for (int64_t i = begin * width; i < end * width; ++i) {
        left[i] = is_untouched(reducer, left[i]) ? right[i] : reducer.combine(left[i], right[i]);
      }
    });
    int64_t rows[kRows];
    std::fill_n(rows, end - begin, 0);
    for (int64_t part = 0; problem_.ending == Ending::kAverage && part < tables_.parts; ++part) {
      for (int64_t s = begin; s < end; ++s) rows[s - begin] += counts(part)[s];
    }
    writer_.template with_write<OneElement>([&](auto write) {
      for (int64_t c = 0; c < width; ++c) {
        const State* states = table(0, columns) + c;
        const int64_t to = columns.out(c);
        // Listed first, because a branch on each would often be mispredicted.
        int64_t touched[kRows], count = 0;
        for (int64_t s = begin; s < end; ++s) {
          touched[count] = s;
          count += Reducer::kNormalises || !is_untouched(reducer, states[s * width]);
        }
        for (int64_t k = 0; k < count; ++k) {
          const int64_t s = touched[k];
          write(s * stride + to, [&](int) { return states[s * width]; }, rows[s - begin]);
        }
      }
    });
  }

  const ReduceProblem& problem_;
  const ReduceArgs& args_;
  const Writer<T, Reducer> writer_;
  const TableBuffers& tables_;
};

// Tables of doubles are slower, and needed only if a part has a long segment.
template <class T, class Reducer, class Precise>
void reduce_directly(const ReduceProblem& p, const ReduceArgs& args, const TableBuffers& tables) {
  if (tables.has_counts && count_parts(p, args.ids, tables) <= CpuSegmentTuning::kMaxRoundings) {
    return DirectReduction<T, Reducer>(p, args, tables).run();
  }
  DirectReduction<T, Precise>(p, args, tables).run();
}

}  // namespace baracuda::cpu
