// Rows of any length, by their digits.
#include "common/ordered_key.h"
#include "sort/cuda/radix_prefix.cuh"
#include "sort/plan.h"

namespace baracuda::gpu {
namespace {

template <class Bits, class PositionType>
struct RowIo {
  using Key = Bits;
  using Position = PositionType;
  static constexpr int kDigitBits = SortTuning::kRadixDigitBits;

  const Bits* input;
  Bits* values;
  MutableIndices indices;
  KeyOrder<Bits> order;
  SortedPrefix out;

  template <class Body>
  __device__ void with_input(const Body& body) const {
    body(input);
  }
  __device__ Key key(Bits bits) const { return order.encode(bits); }
  __device__ Bits unchanged(Bits bits) const { return bits; }
  __device__ Bits value(Key key, int64_t at) const {
    Bits bits = order.decode(key);
    if (order.is_shared(key)) bits = input[at];
    return bits;
  }
  __device__ radix::RowResult<Bits> result(int64_t row) const {
    return {static_cast<Bits*>(out.values) + row * out.length, out.indices.from(row * out.length),
            static_cast<uint64_t>(out.length)};
  }
};

template <class Bits, class Position>
void sort_rows(const Stream& stream, const SortProblem& p, const SortArgs& args, void* scratch) {
  const RowIo<Bits, Position> io{static_cast<const Bits*>(args.input),
                                 static_cast<Bits*>(args.values),
                                 args.indices,
                                 {p.dtype, args.descending},
                                 args.result(p.length)};
  const RadixProblem problem = radix_problem(p, stream.target);
  Workspace workspace(scratch);
  const RadixSortBuffers buffers(workspace, problem);
  if constexpr (sizeof(Bits) == 8) {
    if (sorts_by_prefix(problem)) return radix_sort_by_prefix(stream, problem, io, buffers);
  }
  radix_sort(stream, problem, io, buffers.radix);
}

}  // namespace

void sort_by_radix(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                   void* scratch) {
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    (has_wide_positions(problem) ? sort_rows<Bits, unsigned long long>
                                 : sort_rows<Bits, uint32_t>)(stream, problem, args, scratch);
  });
}

}  // namespace baracuda::gpu
