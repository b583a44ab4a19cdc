// Small helpers that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define BARACUDA_INLINE __host__ __device__ __forceinline__
#else
#define BARACUDA_INLINE inline __attribute__((always_inline))
#endif

namespace baracuda {

#ifdef BARACUDA_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

template <class To, class From>
BARACUDA_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

BARACUDA_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

BARACUDA_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The least k with 2^k >= n.
BARACUDA_INLINE constexpr int ceil_log2(int64_t n) {
  int k = 0;
  while ((int64_t{1} << k) < n) ++k;
  return k;
}

inline bool is_aligned(const void* pointer, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Whether positions below `count` need 64 bits. One value stays free to mean "none".
constexpr bool needs_wide_positions(int64_t count) { return count >= INT32_MAX; }

BARACUDA_INLINE constexpr int index_size(bool wide) { return wide ? 8 : 4; }

// An array of int32 or int64. The width is a run-time flag, so that it multiplies no kernel.
template <class Void>
struct BasicIndices {
  Void* data = nullptr;
  bool wide = false;

  BARACUDA_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  BARACUDA_INLINE void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i] = value;
    } else {
      static_cast<int32_t*>(data)[i] = static_cast<int32_t>(value);
    }
  }
  BARACUDA_INLINE int element_size() const { return index_size(wide); }
  BARACUDA_INLINE BasicIndices from(int64_t i) const {
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    return {static_cast<Byte*>(data) + i * element_size(), wide};
  }
};
using Indices = BasicIndices<const void>;
using MutableIndices = BasicIndices<void>;

// 0 <= index < size, in one comparison.
BARACUDA_INLINE bool in_range(int64_t index, int64_t size) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(size);
}

}  // namespace baracuda
