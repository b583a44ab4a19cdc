// Reduces rows in grouped order. A task owns equal tiles of that order, whatever the segments, so
// skew costs nothing. A segment that crosses a tile's edge leaves a carry, and carries are then
// combined pairwise: the order of additions depends on the ids alone, and long sums stay accurate.
#pragma once

#include "segment/cpu/stages.h"

namespace baracuda::cpu {

template <class T, class Reducer>
class GroupedReduction {
 public:
  GroupedReduction(const ReduceProblem& problem, const ReduceArgs& args, Grouping grouping,
                   const GroupedBuffers& buffers)
      : problem_(problem),
        args_(args),
        grouping_(grouping),
        writer_(problem, args),
        buffers_(buffers) {}

  void run() const {
    const auto reduce_tiles = [&](const ColumnBlock& columns, int64_t begin, int64_t end) {
      vectorised([=, &columns, self = *this] {
        for (int64_t tile = begin; tile < end; ++tile) self.reduce_tile(tile, columns);
      });
    };
    const auto settle_tiles = [&](const ColumnBlock& columns, int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) settle_carries(tile, columns);
    };
    for_each_block(problem_, args_, buffers_.tiles, kRows, reduce_tiles);
    for_each_block(problem_, args_, buffers_.tiles, 2, settle_tiles);
  }

 private:
  using A = Accumulator<T>;
  using State = typename Reducer::State;
  static constexpr int64_t kRows = TileTuning::kRows;

  // Whether position `i` of the order continues the run before it.
  bool continues(int64_t i) const {
    return i > 0 && i < problem_.rows && grouping_.ids[i] == grouping_.ids[i - 1];
  }

  int64_t run_end(int64_t begin, int64_t limit) const {
    const int64_t segment = grouping_.ids[begin];
    while (++begin < limit && grouping_.ids[begin] == segment) continue;
    return begin;
  }

  // A caller's grouping may name any row.
  int64_t row_at(int64_t i) const {
    return std::min<uint64_t>(grouping_.rows[i], problem_.rows - 1);
  }

  State* slot(int64_t tile, bool began_before, const ColumnBlock& columns) const {
    const int64_t index = 2 * tile + !began_before;
    return static_cast<State*>(buffers_.carries) + index * problem_.columns + columns.first;
  }

  void write(int64_t segment, int64_t rows, const State* states, const ColumnBlock& columns) const {
    const int64_t start = segment * args_.out.row_stride;
    writer_.template with_write<OneElement>([&](auto write) {
      columns.for_each([=](int64_t c, int64_t, int64_t to) {
        write(start + to, [=](int) { return states[c]; }, rows);
      });
    });
  }

  void reduce_tile(int64_t tile, const ColumnBlock& columns) const {
    const int64_t first = tile * kRows, last = std::min(first + kRows, problem_.rows);
    const T* source = static_cast<const T*>(args_.source.data);
    const int64_t stride = args_.source.row_stride;
    const auto coming = [&, start = source + columns.source(0)](int64_t i) {
      return start + row_at(std::min(i, problem_.rows - 1)) * stride;
    };
    const auto reducer = writer_.reducer;
    State states[TileTuning::kColumns];
    for (int64_t begin = first, end; begin < last; begin = end) {
      end = run_end(begin, last);
      const int64_t segment = grouping_.ids[begin];
      if (!in_range(segment, problem_.segments)) continue;
      // Returns a function from an offset to the state of that element of the i-th row.
      const auto visit = [&](int64_t i) {
        __builtin_prefetch(coming(i + TileTuning::kPageLookahead), 0, 2);
        columns.prefetch(coming(i + TileTuning::kRowLookahead));
        const int64_t row = row_at(i);
        return [=, values = source + row * stride](int64_t from) {
          return reducer.lift(A(values[from]), row);
        };
      };
      // The rows are combined by themselves first, so that a long sum is rounded less often.
      const auto absorb = [&](auto row, auto... others) {
        columns.for_each([&](int64_t c, int64_t from, int64_t) {
          State state = row(from);
          ((state = reducer.combine(state, others(from))), ...);
          states[c] = reducer.combine(states[c], state);
        });
      };
      columns.for_each(
          [&, row = visit(begin)](int64_t c, int64_t from, int64_t) { states[c] = row(from); });
      int64_t i = begin + 1;
      // Rows read side by side wait for memory together, and share one trip to the states.
      for (; i + 4 <= end; i += 4) absorb(visit(i), visit(i + 1), visit(i + 2), visit(i + 3));
      for (; i < end; ++i) absorb(visit(i));
      if (continues(begin) || continues(end)) {
        std::copy_n(states, columns.count, slot(tile, continues(begin), columns));
      } else {
        write(segment, end - begin, states, columns);
      }
    }
  }

  // Finishes the run, if there is one, that begins in `tile` and goes on after it.
  void settle_carries(int64_t tile, const ColumnBlock& columns) const {
    const int64_t edge = (tile + 1) * kRows;
    if (!continues(edge) || !in_range(grouping_.ids[edge], problem_.segments)) return;
    int64_t begin = edge - 1;
    while (begin > edge - kRows && continues(begin)) --begin;
    if (continues(begin)) return;
    const int64_t end = run_end(edge, problem_.rows), carries = ceil_div(end, kRows) - tile;
    const auto carry = [&](int64_t k) { return slot(tile + k, k > 0, columns); };
    for_each_pair(carries, [&](int64_t first, int64_t second) {
      State *left = carry(first), *right = carry(second);
      for (int64_t c = 0; c < columns.count; ++c) {
        left[c] = writer_.reducer.combine(left[c], right[c]);
      }
    });
    write(grouping_.ids[edge], end - begin, carry(0), columns);
  }

  const ReduceProblem problem_;
  const ReduceArgs& args_;
  const Grouping grouping_;
  const Writer<T, Reducer> writer_;
  const GroupedBuffers buffers_;
};

}  // namespace baracuda::cpu
