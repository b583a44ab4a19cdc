// The two macros with which a file in reductions/ ends. nvcc makes the GPU kernels of them, and the
// host's compiler makes the CPU kernels and the operators.
#pragma once

#ifdef __CUDACC__

#include "segment/cuda/reduce.cuh"

#define BARACUDA_REDUCTION(R) template ReductionKernels::Launcher gpu::reduce<R>;
#define BARACUDA_SEGMENT_OPERATOR(...)

#else

#include "segment/cpu/reduce.h"
#include "segment/operators.h"

namespace baracuda {

template <template <class, class, class> class R>
constexpr ReductionKernels kernels_of() {
  ReductionKernels kernels{ReductionOf<R>::Traits::kTakesIntegers, ReductionOf<R>::facts,
                           cpu::reduce<R>, nullptr};
  if constexpr (kHasCuda) kernels.gpu = gpu::reduce<R>;
  return kernels;
}

}  // namespace baracuda

#define BARACUDA_REDUCTION(R) const ReductionKernels k##R##Kernels = kernels_of<R>();

// Defines the native operator `_name`. Further arguments are the last fields of SegmentOperator.
#define BARACUDA_SEGMENT_OPERATOR(name, R, ...)                                           \
  constexpr SegmentOperator name##_operator{#name, k##R##Kernels, __VA_ARGS__};           \
  using name##_native = NativeOperator<name##_operator, ReductionOf<R>::Traits::kHasRow>; \
  STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) { name##_native::define(m); }                \
  BARACUDA_KERNELS(name##_native::implement)

#endif
