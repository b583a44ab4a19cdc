// Vectors for memory accesses of up to 16 bytes, and cheap division.
#pragma once

#include "common/dtype.h"

namespace baracuda::gpu {

template <class T>
constexpr int kVectorWidth = 16 / sizeof(T);

template <int kBytes>
using Builtin = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, unsigned,
                                          std::conditional_t<kBytes == 2, ushort, unsigned char>>>>;

// Elements under 4 bytes stay packed in words. Held apart, each would take a register, and the
// unpacking would wait on each load before the next could start.
template <class T, int kWidth>
class alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Vector {
  static constexpr bool kPacked = sizeof(T) < 4 && kWidth * sizeof(T) >= 4;
  static constexpr int kPerUnit = kPacked ? 4 / sizeof(T) : 1;

 public:
  // The vector of item(0), item(1) ...
  template <class Item>
  __device__ __forceinline__ static Vector of(const Item& item) {
    Vector made;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const T value = static_cast<T>(item(i));
      if constexpr (kPacked) {
        const uint32_t bits = uint32_t{bit_cast<Builtin<sizeof(T)>>(value)} << shift_of(i);
        made.units_[i / kPerUnit] = i % kPerUnit ? made.units_[i / kPerUnit] | bits : bits;
      } else {
        made.units_[i] = value;
      }
    }
    return made;
  }

  __device__ __forceinline__ T operator[](int i) const {
    if constexpr (kPacked) {
      return bit_cast<T>(static_cast<Builtin<sizeof(T)>>(units_[i / kPerUnit] >> shift_of(i)));
    } else {
      return units_[i];
    }
  }

 private:
  __device__ static int shift_of(int i) { return i % kPerUnit * 8 * sizeof(T); }

  std::conditional_t<kPacked, uint32_t, T> units_[kWidth / kPerUnit];
};

template <int kWidth, class T>
__device__ __forceinline__ auto& vector_at(T* address) {
  using Plain = Vector<std::remove_const_t<T>, kWidth>;
  return *reinterpret_cast<std::conditional_t<std::is_const_v<T>, const Plain, Plain>*>(address);
}

// For data that is touched once, so that it does not push tables and outputs out of L2.
template <class T>
__device__ __forceinline__ T load_once(const T* address) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const Builtin<sizeof(T)>*>(address)));
}

template <class T>
__device__ __forceinline__ void store_once(T* address, const T& value) {
  __stcs(reinterpret_cast<Builtin<sizeof(T)>*>(address), bit_cast<Builtin<sizeof(T)>>(value));
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Calls body(pointer) with the indices' own type. A batch of loads belongs inside one call: a test
// of the width at each load would make them wait for each other.
template <class Void, class Body>
__device__ __forceinline__ void with_type(BasicIndices<Void> indices, const Body& body) {
  constexpr bool kConst = std::is_const_v<Void>;
  if (indices.wide) {
    body(static_cast<std::conditional_t<kConst, const int64_t, int64_t>*>(indices.data));
  } else {
    body(static_cast<std::conditional_t<kConst, const int32_t, int32_t>*>(indices.data));
  }
}

// Divides numbers below 2^31 with one multiplication.
class Divisor {
 public:
  explicit Divisor(int64_t divisor)
      : value(divisor),
        shift_(ceil_log2(divisor)),
        magic_((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1) {}

  __device__ uint32_t divide(uint32_t n) const { return (__umulhi(n, magic_) + n) >> shift_; }

  uint32_t value;

 private:
  uint32_t shift_, magic_;
};

}  // namespace baracuda::gpu
