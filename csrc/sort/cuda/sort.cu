// What the long-row sorts share: they take contiguous rows, a bounded number at a time.
#include "sort/cuda/transpose.cuh"
#include "sort/plan.h"

namespace baracuda::gpu {
namespace {

// How many of `p.outer` rows can be sorted at once in `bytes` of scratch, less `row_bytes` for
// each.
int64_t rows_that_fit(Variant variant, SortProblem p, int64_t bytes, int64_t row_bytes,
                      const Target& target) {
  const int64_t rows = p.outer;
  p.outer = 1;
  p.outer = std::min<int64_t>(rows, bytes / (row_bytes + turn_bytes(variant, p, target)));
  while (p.outer > 0 && turn_bytes(variant, p, target) > size_t(bytes - p.outer * row_bytes))
    --p.outer;
  return p.outer;
}

// Scratch memory, and the rows that it has room for.
struct Room {
  void* data = nullptr;
  int64_t rows = 0;
};

void sort_in_turns(const Stream& stream, Variant variant, const SortProblem& p,
                   const SortArgs& args, Room own) {
  if (variant == Variant::kNetwork) return sort_by_network(stream, p, args);
  if (variant == Variant::kBucketed) return sort_by_buckets(stream, p, args, p.length);
  const int64_t row_bytes = p.length * size_of(p.dtype);
  const int64_t index_bytes = p.length * args.indices.element_size();
  SortProblem turn = p;
  for (int64_t row = 0; row < p.outer; row += turn.outer) {
    turn.outer = p.outer - row;
    if (turn.outer > own.rows) {
      turn.outer = std::max(own.rows, rows_that_fit(variant, turn, turn.outer * index_bytes,
                                                    index_bytes, stream.target));
    }
    SortedPrefix prefix = args.prefix;
    if (prefix.values) {
      prefix.values = static_cast<char*>(prefix.values) + row * prefix.length * size_of(p.dtype);
      prefix.indices = prefix.indices.from(row * prefix.length);
    }
    // The rows after this turn have no indices yet.
    (variant == Variant::kMerge ? sort_by_merging : sort_by_radix)(
        stream, turn,
        {static_cast<const char*>(args.input) + row * row_bytes,
         static_cast<char*>(args.values) + row * row_bytes, args.indices.from(row * p.length),
         args.descending, prefix},
        turn.outer > own.rows ? args.indices.from((row + turn.outer) * p.length).data : own.data);
  }
}

template <class From>
void transpose_positions(const Stream& stream, const SortProblem& p, const void* positions,
                         const SortedPrefix& out) {
  const auto into = [&](auto* indices) {
    transpose(stream, static_cast<const From*>(positions), indices, p.outer, p.inner, out.length,
              p.length);
  };
  if (out.indices.wide) return into(static_cast<uint64_t*>(out.indices.data));
  into(static_cast<uint32_t*>(out.indices.data));
}

}  // namespace

void sort(const Stream& stream, Variant variant, const SortProblem& p, const SortArgs& args,
          void* scratch) {
  if (sorts_in_one_launch(variant, p, stream.target))
    return sort_in_turns(stream, variant, p, args, {});
  Workspace workspace(scratch);
  const LongSortBuffers buffers(workspace, variant, p, stream.target);
  Room room{buffers.turn, rows_per_turn(variant, p, stream.target)};
  if (p.inner == 1) return sort_in_turns(stream, variant, p, args, room);

  // The indices are written last, so until then they can be scratch.
  const SortProblem rows{p.rows(), p.length, 1, p.dtype};
  if (room.rows < rows.outer) {
    const int64_t bytes = p.elements() * args.indices.element_size();
    const Room borrowed{args.indices.data, rows_that_fit(variant, rows, bytes, 0, stream.target)};
    if (borrowed.rows > room.rows) room = borrowed;
  }

  // Scattering along a strided dim would write a sector for each element.
  const SortedPrefix out = args.result(p.length);
  switch_bits(size_of(p.dtype), [&](auto zero) {
    using Bits = decltype(zero);
    auto* values = static_cast<Bits*>(args.values);
    transpose(stream, static_cast<const Bits*>(args.input), values, p.outer, p.length, p.inner,
              p.inner);
    sort_in_turns(stream, variant, rows,
                  {values, buffers.values, buffers.positions, args.descending}, room);
    transpose(stream, static_cast<const Bits*>(buffers.values), static_cast<Bits*>(out.values),
              p.outer, p.inner, out.length, p.length);
  });
  (buffers.positions.wide ? transpose_positions<uint64_t>
                          : transpose_positions<uint32_t>)(stream, p, buffers.positions.data, out);
}

}  // namespace baracuda::gpu
