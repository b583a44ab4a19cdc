// A tensor argument, read once through the stable ABI, with the name that errors call it by.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <ostream>
#include <vector>

#include "common/lines.h"
#include "common/matrix.h"

namespace baracuda {

using Tensor = torch::stable::Tensor;
using ScalarType = torch::headeronly::ScalarType;
using Shape = std::vector<int64_t>;

// Each operator takes the dtypes up to one of these.
enum class DTypes {
  kFloats = static_cast<int>(DType::kFloat64),
  kNumbers = static_cast<int>(DType::kInt64),
  kAll = static_cast<int>(DType::kBool),
  kBytes = static_cast<int>(DType::kFloat8E5M2Fnuz),  // for kernels that only move elements
  kIndices,                                           // int32 and int64 alone
};

DType checked_dtype(const char* op, const char* name, ScalarType type, DTypes allowed);
int32_t shim_code(DType dtype);

struct Device {
  bool cuda;
  int32_t index;

  bool operator==(const Device& other) const {
    return cuda == other.cuda && (!cuda || index == other.index);
  }
};

std::ostream& operator<<(std::ostream& stream, const Device& device);
std::string to_string(const Shape& shape);

// The product of a shape's sizes; refuses negative sizes and more elements than any memory holds.
int64_t checked_elements(const char* op, const Shape& shape);

struct Operand {
  Operand(const char* op, const char* name, Tensor tensor, DTypes allowed);

  Tensor tensor;
  const char* name;
  DType dtype;
  Device device;
  int64_t rank, numel;
  const int64_t* sizes;
  const int64_t* strides;

  // A 0-dim tensor counts as having one dim of size 1.
  int64_t size(int64_t dim) const { return rank == 0 ? 1 : sizes[dim]; }
  int64_t elements_before(int64_t dim) const;
  int64_t elements_after(int64_t dim) const;
  Shape shape() const { return Shape(sizes, sizes + rank); }
  Shape shape_with(int64_t dim, int64_t size) const;

  const void* read() const { return tensor.const_data_ptr(); }
  void* write() const { return tensor.mutable_data_ptr(); }
  Indices indices() const { return {read(), dtype == DType::kInt64}; }
  MutableIndices mutable_indices() const { return {write(), dtype == DType::kInt64}; }

  // For a contiguous tensor.
  Lines lines(int64_t dim) const {
    return {elements_before(dim), size(dim), elements_after(dim), dtype};
  }
  // The view along `dim` of this tensor's `data`; nothing if it has too many unmergeable dims.
  std::optional<Matrix> matrix(int64_t dim, const void* data) const;
};

}  // namespace baracuda
