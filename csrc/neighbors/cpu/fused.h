// Distances are sums of fused multiply-adds, which cpu::vectorised leaves to the C library.
#pragma once

#include "primitives/cpu/parallel.h"

namespace baracuda::cpu {

#ifdef __x86_64__
template <class Body>
__attribute__((target("avx2,bmi2,fma,popcnt"), flatten)) void with_fma(Body body) {
  body();
}
#endif

// As vectorised(), with fused multiply-adds as instructions.
template <class Body>
void fused(const Body& body) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2") &&
      __builtin_cpu_supports("fma")) {
    return with_fma(body);
  }
  without_avx2(body);
#else
  body();
#endif
}

// Calls `body(i)` in that way for each i below `count`, on all threads.
template <class Body>
void fused_for(int64_t count, int64_t item_elements, const Body& body) {
  parallel_for(count, item_elements, [&](int64_t begin, int64_t end) {
    fused([=] {
      for (int64_t i = begin; i < end; ++i) body(i);
    });
  });
}

}  // namespace baracuda::cpu
