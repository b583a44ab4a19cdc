// The sort family on the CPU.
#include "common/ordered_key.h"
#include "sort/cpu_radix.h"
#include "sort/kernels.h"

namespace baracuda::cpu {
namespace {

struct SortBuffers {
  uint64_t* words;
  RadixSorter sorter;

  SortBuffers(Workspace& workspace, const SortProblem& problem)
      : words(workspace.take<uint64_t>(problem.length)), sorter(workspace, problem.length, true) {}
};

template <class Move>
void for_each_index(const MoveProblem& problem, const MoveArgs& args, const Move& move) {
  parallel_for(problem.outer, problem.length * problem.inner, [&](int64_t begin, int64_t end) {
    for (int64_t o = begin, i = begin * problem.length * problem.inner; o < end; ++o) {
      for (int64_t r = 0; r < problem.length; ++r) {
        for (int64_t c = 0; c < problem.inner; ++c, ++i) {
          const int64_t index = args.indices[i];
          const bool valid = in_range(index, problem.table_length);
          move(i, valid ? (o * problem.table_length + index) * problem.inner + c : -1);
        }
      }
    }
  });
}

}  // namespace

size_t sort_workspace(const SortProblem& problem) { return bytes_for<SortBuffers>(problem); }

void sort(const SortProblem& problem, const SortArgs& args, void* workspace) {
  Workspace parts(workspace);
  const SortBuffers buffers(parts, problem);
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const KeyOrder<Bits> order(problem.dtype, args.descending);
    const int64_t inner = problem.inner;
    for (int64_t row = 0; row < problem.rows(); ++row) {
      const int64_t start = row / inner * problem.length * inner + row % inner;
      const Bits* input = static_cast<const Bits*>(args.input) + start;
      buffers.sorter.sort(buffers.words, problem.length,
                          [&](int64_t i) { return order.encode(input[i * inner]); });
      for (int64_t i = 0; i < problem.length; ++i) {
        const int64_t position = buffers.sorter.position(buffers.words[i]);
        static_cast<Bits*>(args.values)[start + i * inner] = input[position * inner];
        args.indices.set(start + i * inner, position);
      }
    }
  });
}

void put_along(const MoveProblem& problem, const MoveArgs& args) {
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    auto* out = static_cast<decltype(zero)*>(args.out);
    if (problem.zero_unwritten) std::fill_n(out, problem.rows() * problem.table_length, zero);
    for_each_index(problem, args, [&](int64_t i, int64_t entry) {
      if (entry >= 0) out[entry] = static_cast<const decltype(zero)*>(args.source)[i];
    });
  });
}

void take_along(const MoveProblem& problem, const MoveArgs& args) {
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    auto* source = static_cast<const decltype(zero)*>(args.source);
    for_each_index(problem, args, [&](int64_t i, int64_t entry) {
      static_cast<decltype(zero)*>(args.out)[i] = entry >= 0 ? source[entry] : zero;
    });
  });
}

}  // namespace baracuda::cpu
