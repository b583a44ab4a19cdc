// Launchers of the segment family, which reduces the rows that share an id. `out` is never empty;
// the source may be.
#pragma once

#include "common/planner.h"
#include "grouping/kernels.h"

namespace baracuda {

// What becomes of a finished segment. All but the first are for sums.
enum class Ending {
  kStore,
  kAverage,
  kAdd,         // to the output, touching only the segments that have rows
  kAddWidened,  // the same, from a 16-bit source into float32
};

// The atomic operation that can stand in for a reducer's combine() on a GPU.
enum class Atomics {
  kNone,
  kAdd,
  kMax,
  kAddExponentials,  // of each value less the maximum, which a first pass finds
};

constexpr bool adds_terms(Atomics atomics) {
  return atomics == Atomics::kAdd || atomics == Atomics::kAddExponentials;
}

// What the planners must know of a reducer, read off its type.
struct ReducerFacts {
  int state_size;
  int precise_state_size;  // see Reduction::kRounds
  int scale_size;          // 0 unless it normalises
  Atomics atomics;
  uint64_t empty_bits;  // the element of an empty segment, in the low bytes
};

struct ReduceProblem : RowProblem {
  Ending ending;
  ReducerFacts reducer;
  bool has_positions = false;

  bool is_sum() const { return reducer.atomics == Atomics::kAdd; }
  bool adds() const { return ending == Ending::kAdd || ending == Ending::kAddWidened; }
  bool normalises() const { return reducer.scale_size > 0; }
  // The kernels write only the segments that have rows.
  bool writes_empties() const { return !adds() && !normalises(); }
  // The output is as wide as the accumulator, and so can take a sum in parts.
  bool can_sum_in_output() const {
    return is_sum() && ending != Ending::kAverage &&
           (!is_half(dtype) || ending == Ending::kAddWidened);
  }
};

// A scalar in both forms, since a double cannot hold every int64.
struct Alpha {
  double real = 1;
  int64_t integer = 1;

  template <class A>
  BARACUDA_INLINE A as() const {
    return std::is_integral_v<A> ? static_cast<A>(integer) : static_cast<A>(real);
  }
};

struct ReduceOptions {
  Alpha alpha = {};              // scales a sum
  bool smallest = false;         // makes a maximum a minimum
  int64_t* positions = nullptr;  // the winning rows, if wanted, laid out as `out` is
  int64_t empty_position = -1;   // what `positions` holds for an empty segment
};

struct ReduceArgs : RowArgs, ReduceOptions {
  Grouping grouping;  // with has_grouping
};

// Where a reduction finishes its segments: in the output, or in `scales` if it normalises.
inline ReduceArgs to_scales(const ReduceProblem& p, ReduceArgs args, void* scales) {
  if (p.normalises()) args.out = Matrix::packed(scales, p.dtype, p.columns, p.columns);
  return args;
}

// One reduction, compiled for every dtype and both devices. See reduction.h.
struct ReductionKernels {
  using Launcher = void(const Stream&, Variant, const ReduceProblem&, const ReduceArgs&,
                        void* workspace);

  bool takes_integers;
  ReducerFacts (*facts)(const RowProblem&);
  Launcher *cpu, *gpu;
};

extern const ReductionKernels kSummationKernels;

namespace gpu {
// By atomics, for fewer than 2^31 float32 elements in one column. It skips bad ids.
void sum_elements(const Stream& stream, const RowProblem& p, const RowArgs& args,
                  const ElementIds& ids);
}  // namespace gpu

}  // namespace baracuda
