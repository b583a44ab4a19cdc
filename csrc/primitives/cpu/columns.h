// How CPU kernels that pair rows with a table cut the work up and walk through it.
#pragma once

#include <numeric>

#include "primitives/cpu/parallel.h"
#include "primitives/row_problem.h"

namespace baracuda::cpu {

struct TileTuning {
  static constexpr int64_t kRows = 256;
  static constexpr int64_t kColumns = 1024;
  static constexpr int64_t kMinBlockElements = 256;
  // Rows up to this wide are walked a column at a time.
  static constexpr int64_t kNarrowColumns = 3;
  // So are rows that are neighbours in memory, in blocks of about this many elements.
  static constexpr int64_t kAdjacentElements = 1 << 13;
  // With this few rows, a column is not worth starting a loop for.
  static constexpr int64_t kShortColumn = 4;
  static constexpr int64_t kCachedTableBytes = 1 << 20;
  // Rows that are visited at random are fetched this far ahead, and their pages further still.
  static constexpr int64_t kRowLookahead = 8;
  static constexpr int64_t kPageLookahead = 32;
  static constexpr int64_t kPrefetchBytes = 512;  // of a row; the hardware then takes over
};

// Some consecutive columns, and where they lie in the source and in the output.
class ColumnBlock {
 public:
  ColumnBlock(const RowArgs& args, int64_t first, int64_t count) : first(first), count(count) {
    const OffsetMap &source = args.source.column_offsets, &out = args.out.column_offsets;
    const auto in_one_line = [&](const OffsetMap& map) {
      return map.strides[0] == 1 && first % map.sizes[0] + count <= map.sizes[0];
    };
    dense = count == 1 || (in_one_line(source) && in_one_line(out));
    for (int64_t c = 0; c < (dense ? 1 : count); ++c) {
      source_[c] = source(first + c);
      out_[c] = out(first + c);
    }
  }

  int64_t source(int64_t c) const { return dense ? source_[0] + c : source_[c]; }
  int64_t out(int64_t c) const { return dense ? out_[0] + c : out_[c]; }

  // Calls `body(c, offset in the source, offset in the output)`, in no particular order.
  template <class Body>
  void for_each(const Body& body) const {
    const int64_t n = count, source = source_[0], out = out_[0];
    if (dense) {
      BARACUDA_INDEPENDENT
      for (int64_t c = 0; c < n; ++c) body(c, source + c, out + c);
    } else {
      for (int64_t c = 0; c < n; ++c) body(c, source_[c], out_[c]);
    }
  }

  template <class T>
  void prefetch(const T* first_element) const {
    const int64_t bytes =
        dense ? std::min<int64_t>(count * sizeof(T), TileTuning::kPrefetchBytes) : 1;
    for (int64_t b = 0; b < bytes; b += 64) __builtin_prefetch(first_element + b / sizeof(T));
  }

  const int64_t first, count;
  bool dense;  // the columns are neighbours on both sides

 private:
  int64_t source_[TileTuning::kColumns], out_[TileTuning::kColumns];
};

inline bool walks_by_column(const RowProblem& p, const ColumnBlock& columns) {
  return p.rows_adjacent || columns.count <= TileTuning::kNarrowColumns;
}

// Calls `body(columns, begin, end)` on threads, for blocks of columns and ranges of [0, count),
// where an item stands for `item_rows` rows.
template <class Body>
void for_each_block(const RowProblem& problem, const RowArgs& args, int64_t count,
                    int64_t item_rows, const Body& body) {
  const int64_t longest = std::max(problem.rows, problem.segments);
  const int64_t wanted =
      problem.rows_adjacent ? ceil_div(TileTuning::kAdjacentElements, longest) : problem.columns;
  // Blocks end where either side jumps in memory, unless that would leave them too little work.
  int64_t line = std::gcd(args.source.column_offsets.sizes[0], args.out.column_offsets.sizes[0]);
  if (line == 1 || line * longest < TileTuning::kMinBlockElements) line = problem.columns;
  const int64_t width = std::min({wanted, line, TileTuning::kColumns});
  const int64_t per_line = ceil_div(line, width), blocks = problem.columns / line * per_line;
  parallel_for(blocks * count, width * item_rows, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin / count; block * count < end; ++block) {
      const int64_t within = block % per_line * width, start = block * count;
      const ColumnBlock columns(args, block / per_line * line + within,
                                std::min(width, line - within));
      body(columns, std::max<int64_t>(begin - start, 0), std::min(end - start, count));
    }
  });
}

// Calls `column_rule(c)(row, id)` for each column and each row of [begin, end), last row first.
// Tiles of rows keep the data in the cache from one column to the next.
template <class ColumnRule>
__attribute__((noinline)) void walk_by_column(Indices all_ids, int64_t begin, int64_t end,
                                              int64_t columns, ColumnRule column_rule) {
  const int64_t step = columns == 1 ? end - begin : TileTuning::kRows;
  if (end - begin <= TileTuning::kShortColumn) {
    for (int64_t row = end - 1; row >= begin; --row) {
      const int64_t id = all_ids[row];
      for (int64_t c = 0; c < columns; ++c) column_rule(c)(row, id);
    }
    return;
  }
  switch_indices(all_ids, [&](auto* ids) {
    for (int64_t last = end; last > begin; last -= step) {
      const int64_t first = std::max(last - step, begin);
      for (int64_t c = 0; c < columns; ++c) {
        const auto visit = column_rule(c);
        read_ahead(
            last - first, [=](int64_t k) { return ids[last - 1 - k]; },
            [=](int64_t k, int64_t id) { visit(last - 1 - k, id); });
      }
    }
  });
}

// Sets each element of an output that has one row for each id. `row_rule(row, id)` gives a function
// from a column and its offset in the source to the value; skipped rows are 0. If the source
// is the table, as in a gather, its rows are fetched ahead.
template <class T, class RowRule>
void map_rows(const RowProblem& problem, const RowArgs& args, bool source_is_table,
              const RowRule& row_rule) {
  T* const out = static_cast<T*>(args.out.data);
  const T* const table = source_is_table ? static_cast<T*>(args.source.data) : nullptr;
  const int64_t out_stride = args.out.row_stride, table_stride = args.source.row_stride;
  const int64_t segments = problem.segments;
  const Indices ids = args.ids;
  for_each_block(problem, args, problem.rows, 1, [&](auto& columns, int64_t begin, int64_t end) {
    if (walks_by_column(problem, columns)) {
      return walk_by_column(ids, begin, end, columns.count, [&](int64_t c) {
        return [=, line = out + columns.out(c), column = columns.first + c,
                from = columns.source(c)](int64_t row, int64_t id) {
          line[row * out_stride] = in_range(id, segments) ? row_rule(row, id)(column, from) : T{};
        };
      });
    }
    vectorised([=, &columns, first = columns.first] {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t coming = ids[std::min(row + TileTuning::kRowLookahead, end - 1)];
        if (table && in_range(coming, segments)) {
          columns.prefetch(table + coming * table_stride + columns.source(0));
        }
        T* line = out + row * out_stride;
        if (const int64_t id = ids[row]; in_range(id, segments)) {
          columns.for_each([=, value = row_rule(row, id)](int64_t c, int64_t from, int64_t to) {
            line[to] = value(first + c, from);
          });
        } else {
          columns.for_each([=](int64_t, int64_t, int64_t to) { line[to] = T{}; });
        }
      }
    });
  });
}

// Counts the rows of [begin, end) in each segment.
template <class Count>
void count_rows(Indices ids, int64_t begin, int64_t end, int64_t segments, Count* counts) {
  std::fill_n(counts, segments, 0);
  walk_by_column(ids, begin, end, 1, [=](int64_t) {
    return [=](int64_t, int64_t id) {
      if (in_range(id, segments)) ++counts[id];
    };
  });
}

}  // namespace baracuda::cpu
