// Rows too long for a block.
#include "common/ordered_key.h"
#include "sort/plan.h"
#include "sort/radix_prefix.cuh"
#include "sort/transpose.cuh"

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
};

template <class Bits, class Position>
void sort_rows(const Stream& stream, const SortProblem& p, const SortArgs& args,
               const LongSortBuffers& buffers) {
  const auto sort = [&](const Bits* input, Bits* values, MutableIndices indices) {
    RadixProblem turn = radix_problem(p);
    for (int64_t row = 0; row < p.rows(); row += turn.rows) {
      turn.rows = std::min(turn.rows, p.rows() - row);
      const int64_t start = row * p.length;
      const RowIo<Bits, Position> io{
          input + start, values + start, indices.from(start), {p.dtype, args.descending}};
      if constexpr (sizeof(Bits) == 8) {
        if (sorts_by_prefix(turn)) {
          radix_sort_by_prefix(stream, turn, io, buffers);
          continue;
        }
      }
      radix_sort(stream, turn, io, buffers.radix);
    }
  };
  const auto* input = static_cast<const Bits*>(args.input);
  auto* values = static_cast<Bits*>(args.values);
  if (p.inner == 1) return sort(input, values, args.indices);

  // Scattering along a strided dim would write a sector for each element.
  auto* sorted = static_cast<Bits*>(buffers.values);
  auto* positions = static_cast<Position*>(buffers.positions);
  transpose(stream, input, values, p.outer, p.length, p.inner);
  sort(values, sorted, {positions, sizeof(Position) == 8});
  transpose(stream, sorted, values, p.outer, p.inner, p.length);
  if (args.indices.wide) {
    transpose(stream, positions, static_cast<uint64_t*>(args.indices.data), p.outer, p.inner,
              p.length);
  } else {
    transpose(stream, positions, static_cast<uint32_t*>(args.indices.data), p.outer, p.inner,
              p.length);
  }
}

}  // namespace

void sort_by_radix(const Stream& stream, const SortProblem& problem, const SortArgs& args,
                   void* scratch) {
  Workspace workspace(scratch);
  const LongSortBuffers buffers(workspace, problem);
  switch_bits(size_of(problem.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    const bool wide = radix_problem(problem).position_size == 8;
    (wide ? sort_rows<Bits, unsigned long long> : sort_rows<Bits, uint32_t>)(stream, problem, args,
                                                                             buffers);
  });
}

}  // namespace baracuda::gpu
