// Element types, and the switches from a run-time dtype to a C++ type.
#pragma once

#include <type_traits>

#include "common/half.h"

namespace baracuda {

// Ordered so that each operator's set of dtypes is a prefix.
enum class DType {
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt32,
  kInt64,
  kInt16,
  kInt8,
  kUInt8,
  kBool,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
};

inline const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {
      "float16",         "bfloat16",       "float32", "float64", "int32",         "int64",
      "int16",           "int8",           "uint8",   "bool",    "float8_e4m3fn", "float8_e5m2",
      "float8_e4m3fnuz", "float8_e5m2fnuz"};
  return kNames[static_cast<int>(dtype)];
}

inline int size_of(DType dtype) {
  constexpr int kSizes[] = {2, 2, 4, 8, 4, 8, 2, 1, 1, 1, 1, 1, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

constexpr bool is_float(DType dtype) { return dtype <= DType::kFloat64; }
constexpr bool is_half(DType dtype) { return dtype <= DType::kBFloat16; }
constexpr DType accumulator_of(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;
template <class T>
using Accumulator = std::conditional_t<kIsHalf<T>, float, T>;

// The switches call `body` with a zero of the type: `[&](auto zero) { using T = decltype(zero); }`.
// Callers have checked the dtype.
template <class Body>
auto switch_float(DType dtype, const Body& body) {
  if (dtype == DType::kFloat16) return body(Float16{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat32) return body(float{});
  return body(double{});
}

template <class Body>
auto switch_number(DType dtype, const Body& body) {
  if (dtype == DType::kInt32) return body(int32_t{});
  if (dtype == DType::kInt64) return body(int64_t{});
  return switch_float(dtype, body);
}

// For kernels that only move or order elements: the unsigned integer of that size.
template <class Body>
auto switch_bits(int element_size, const Body& body) {
  if (element_size == 1) return body(uint8_t{});
  if (element_size == 2) return body(uint16_t{});
  if (element_size == 4) return body(uint32_t{});
  return body(uint64_t{});
}

}  // namespace baracuda
