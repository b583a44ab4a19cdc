// A reduction on the GPU: from the run-time dtype and variant to its kernels.
#pragma once

#include "segment/cuda/atomic.cuh"
#include "segment/cuda/exact.cuh"
#include "segment/cuda/grouped.cuh"

namespace baracuda::gpu {

template <template <class, class, class> class R>
void reduce(const Stream& stream, Variant variant, const ReduceProblem& p, const ReduceArgs& args,
            void* workspace) {
  // Positions count from the start of a round.
  ReductionOf<R>::switch_types(first_round(p, stream.target), [&](auto zero, auto wide) {
    using T = decltype(zero);
    constexpr bool kWide = decltype(wide)::value;
    using Reducer = typename ReductionOf<R>::template Reducer<T, kWide>;
    if constexpr (Reducer::kAtomics == Atomics::kAdd || Reducer::kAtomics == Atomics::kMax) {
      // A row's number, where a cell holds one, has 32 bits.
      using Narrow = typename ReductionOf<R>::template Reducer<T, false>;
      if (variant == Variant::kAtomic) return reduce_atomic<T, Narrow>(stream, p, args, workspace);
    }
    if constexpr (adds_terms(Reducer::kAtomics) && std::is_same_v<Accumulator<T>, float>) {
      if (variant == Variant::kExact) return reduce_exactly<T, Reducer>(stream, p, args, workspace);
    }
    reduce_grouped<T, Reducer, std::conditional_t<kWide, uint64_t, uint32_t>>(stream, p, args,
                                                                              workspace);
  });
}

}  // namespace baracuda::gpu
