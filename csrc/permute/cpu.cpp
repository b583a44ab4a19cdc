// put_along and take_along on the CPU. A task owns a stretch of positions in a few neighbouring
// columns, so that the part of the table that it visits at random stays in the cache.
#include "fill/kernels.h"
#include "permute/kernels.h"
#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {
namespace {

constexpr int64_t kStripeBytes = 256;

// Calls `move(i, entry, valid)` with the offset of each index, and of the entry that it names.
template <class Move>
void for_each_index(const MoveProblem& problem, Indices all_indices, const Move& move) {
  const int64_t length = problem.length, inner = problem.inner, size = problem.table_length;
  const int64_t width = std::min(inner, kStripeBytes / size_of(problem.dtype));
  const int64_t stripes = ceil_div(inner, width);
  switch_indices(all_indices, [&](auto* indices) {
    parallel_for(problem.outer * stripes * length, width, [&](int64_t begin, int64_t end) {
      vectorised([=] {
        int64_t outer = begin / length / stripes, column = begin / length % stripes * width;
        for (int64_t first = begin % length, left = end - begin; left > 0; first = 0) {
          const int64_t last = std::min(length, first + left);
          const int64_t start = outer * length * inner, table = outer * size * inner;
          const auto visit = [&](int64_t i, int64_t c, int64_t step) {
            const int64_t place = start + i * step + c, index = indices[place];
            const bool valid = in_range(index, size);
            move(place, valid ? table + index * step + c : 0, valid);
          };
          if (inner == 1) {
            for (int64_t i = first; i < last; ++i) visit(i, 0, 1);
          } else {
            const int64_t last_column = std::min(column + width, inner);
            for (int64_t i = first; i < last; ++i) {
              for (int64_t c = column; c < last_column; ++c) visit(i, c, inner);
            }
          }
          left -= last - first;
          if ((column += width) >= inner) column = 0, ++outer;
        }
      });
    });
  });
}

}  // namespace

void put_along(const MoveProblem& problem, const MoveArgs& args) {
  const int element_size = size_of(problem.dtype);
  if (problem.zero_unwritten) {
    fill(FillArgs::dense(args.out, element_size, problem.rows() * problem.table_length, 0));
  }
  switch_bits(element_size, [&](auto zero) {
    auto* source = static_cast<const decltype(zero)*>(args.source);
    auto* out = static_cast<decltype(zero)*>(args.out);
    for_each_index(problem, args.indices, [=](int64_t i, int64_t entry, bool valid) {
      if (valid) out[entry] = source[i];
    });
  });
}

void take_along(const MoveProblem& problem, const MoveArgs& args) {
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    auto* source = static_cast<const decltype(zero)*>(args.source);
    auto* out = static_cast<decltype(zero)*>(args.out);
    for_each_index(problem, args.indices, [=](int64_t i, int64_t entry, bool valid) {
      out[i] = valid ? source[entry] : zero;
    });
  });
}

}  // namespace baracuda::cpu
