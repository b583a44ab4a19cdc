// The direct variant without tables, for sums: the cost then follows the rows, however many
// segments there are. Each row rounds its segment's sum once, so long float32 segments go in a few
// rounds instead, each of which is summed in doubles.
#pragma once

#include "segment/cpu/direct.h"

namespace baracuda::cpu {

// False only if no id occurs more than kMaxRoundings times.
inline bool may_have_long_segments(const RowProblem& p, Indices ids, const RoundBuffers& buffers) {
  const int bits = buffers.counter_bits;
  const int64_t slots = int64_t{1} << bits,
                parts = parts_for(p.rows, CpuSegmentTuning::kMaxCountingThreads);
  for_each_part(p.rows, parts, [&](int64_t part, int64_t begin, int64_t end) {
    uint32_t* const counters = buffers.counters + part * slots;
    std::fill_n(counters, slots, 0);
    walk_by_column(ids, begin, end, 1, [=](int64_t) {
      return [=](int64_t, int64_t id) { ++counters[hash_id(id, bits)]; };
    });
  });
  for (int64_t slot = 0; slot < slots; ++slot) {
    int64_t count = 0;
    for (int64_t part = 0; part < parts; ++part) count += buffers.counters[part * slots + slot];
    if (count > CpuSegmentTuning::kMaxRoundings) return true;
  }
  return false;
}

template <class T, class Precise>
void sum_in_rounds(const ReduceProblem& p, const ReduceArgs& args, const RoundBuffers& buffers) {
  Precise reducer;
  reducer.configure(args);
  const IdNumbers& numbering = buffers.numbering;
  for (int64_t first = 0; first < p.rows; first += buffers.rows) {
    RowProblem round = p;
    round.rows = std::min(buffers.rows, p.rows - first);
    round.segments = numbering.assign(args.ids.from(first), round.rows, p.segments);
    RowArgs numbered{args.source, args.out, {{numbering.numbers, true}}};
    numbered.source.data = static_cast<T*>(args.source.data) + first * args.source.row_stride;
    for_each_block(round, numbered, 1, round.rows, [&](auto& columns, int64_t, int64_t) {
      double* const sums = buffers.sums + columns.first * round.segments;
      std::fill_n(sums, round.segments * columns.count, untouched(reducer));
      absorb_rows<T>(round, numbered, columns, 0, round.rows, reducer, sums, columns.count,
                     [](int64_t c, int64_t) { return c; });
      for (int64_t number = 0; number < round.segments; ++number) {
        float* const out =
            static_cast<float*>(args.out.data) + numbering.ids[number] * args.out.row_stride;
        columns.for_each([=, own = sums + number * columns.count](int64_t c, int64_t, int64_t to) {
          out[to] += own[c];
        });
      }
    });
  }
}

template <class T, class Reducer, class Precise>
void sum_in_output(const ReduceProblem& p, const ReduceArgs& args, const RoundBuffers& buffers) {
  using A = Accumulator<T>;
  if constexpr (std::is_same_v<A, float>) {
    if (buffers.may_drift && may_have_long_segments(p, args.ids, buffers))
      return sum_in_rounds<T, Precise>(p, args, buffers);
  }
  Reducer reducer;
  reducer.configure(args);
  for_each_block(p, args, 1, p.rows, [&](auto& columns, int64_t, int64_t) {
    absorb_rows<T>(p, args, columns, 0, p.rows, reducer, static_cast<A*>(args.out.data),
                   args.out.row_stride, [](int64_t, int64_t offset) { return offset; });
  });
}

}  // namespace baracuda::cpu
