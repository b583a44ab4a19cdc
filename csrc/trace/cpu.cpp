// trace on the CPU. A task owns whole matrices.
#include "primitives/cpu/parallel.h"
#include "primitives/reducers.h"
#include "trace/kernels.h"

namespace baracuda::cpu {
namespace {

// Each element of a diagonal has a cache line of its own, so it costs as much as this many.
constexpr int64_t kElementCost = 8;
constexpr int64_t kLeafLength = 256;

// Adds by halves, so that rounding errors grow with the logarithm of the length.
template <class A, class T>
A pairwise_sum(const T* first, int64_t length, int64_t stride) {
  if (length > kLeafLength) {
    const int64_t half = length / 2;
    return add(pairwise_sum<A>(first, half, stride),
               pairwise_sum<A>(first + half * stride, length - half, stride));
  }
  A sum = 0;
  for (int64_t i = 0; i < length; ++i) sum = add(sum, static_cast<A>(first[i * stride]));
  return sum;
}

}  // namespace

void trace(const TraceArgs& args) {
  const Matrix& diagonals = args.diagonals;
  switch_number(diagonals.dtype, [&](auto zero) {
    using T = decltype(zero);
    using Out = TraceOf<T>;
    parallel_for(args.batch, args.length * kElementCost, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) {
        const T* first = args.length ? diagonals.column<T>(b) : nullptr;
        static_cast<Out*>(args.out)[b] =
            Out(pairwise_sum<Accumulator<Out>>(first, args.length, diagonals.row_stride));
      }
    });
  });
}

void fill_diagonals(const DiagonalArgs& args) {
  const int64_t length = std::min(args.rows, args.columns);
  switch_bits(args.element_size, [&](auto zero) {
    using Bits = decltype(zero);
    parallel_for(args.batch, length * kElementCost, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) {
        Bits* matrix = static_cast<Bits*>(args.out) + b * args.rows * args.columns;
        const Bits grad = static_cast<const Bits*>(args.grad)[b];
        for (int64_t i = 0; i < length; ++i) matrix[i * (args.columns + 1)] = grad;
      }
    });
  });
}

}  // namespace baracuda::cpu
