// One call of an operator: its checks, its device and stream, and its allocations.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "binding/operand.h"
#include "common/planner.h"

// Both keys reach the same function, so a build without CUDA can say how to get it.
#define BARACUDA_KERNELS(add_kernels)                             \
  STABLE_TORCH_LIBRARY_IMPL(baracuda, CPU, m) { add_kernels(m); } \
  STABLE_TORCH_LIBRARY_IMPL(baracuda, CUDA, m) { add_kernels(m); }

namespace baracuda {

using Library = torch::stable::detail::StableLibrary;

Target target_of(const char* op, Device device);

// Scratch memory for one launch, from PyTorch's allocator or from the caller.
struct Scratch {
  std::optional<Operand> owner;

  void* data() const { return owner ? owner->write() : nullptr; }
};

class Call {
 public:
  // Makes the device of `first` current until the call ends.
  Call(const char* op, const Tensor& first);

  const char* const op;
  Stream stream;

  Operand operand(const char* name, const Tensor& tensor, DTypes allowed) const;
  int64_t checked_dim(const Operand& x, int64_t dim) const;
  void require_same_dtype(const Operand& a, const Operand& b) const;
  void require_shape(const Operand& x, const Shape& shape) const;
  // The shapes are equal, but for `dim`.
  void require_same_columns(const Operand& a, const Operand& b, int64_t dim) const;
  // `out` overlaps neither itself nor any of `others`.
  void require_writable(const Operand& out, std::initializer_list<const Operand*> others) const;

  Operand allocate(const Shape& shape, DType dtype) const;
  Scratch allocate_workspace(size_t bytes) const;
  Operand copy_of(const Operand& x) const;
  Operand contiguous(const Operand& x) const;
  // Replaces `x` by a contiguous copy in the rare case that a Matrix cannot describe it.
  Matrix input_matrix(Operand& x, int64_t dim) const;
  void copy(const Operand& to, const Operand& from) const;

 private:
  Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace baracuda
