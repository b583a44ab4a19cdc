// One call of an operator: its checks, its device and stream, and its allocations.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "binding/operand.h"
#include "common/ids.h"
#include "common/planner.h"

// Both keys reach the same function, so a build without CUDA can say how to get it.
#define BARACUDA_KERNELS(add_kernels)                             \
  STABLE_TORCH_LIBRARY_IMPL(baracuda, CPU, m) { add_kernels(m); } \
  STABLE_TORCH_LIBRARY_IMPL(baracuda, CUDA, m) { add_kernels(m); }

namespace baracuda {

using Library = torch::stable::detail::StableLibrary;

Target target_of(const char* op, Device device);

// What the process has asked operators to do with an id out of range.
IdRule id_rule();
// Returns the earlier setting.
bool set_strict_ids(bool strict);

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
  // A list of at most one dim, of int32 or int64.
  Operand id_list(const char* name, const Tensor& tensor) const;
  int64_t checked_dim(const Operand& x, int64_t dim) const;
  void require_same_dtype(const Operand& a, const Operand& b) const;
  void require_shape(const Operand& x, const Shape& shape) const;
  // The shapes are equal, but for `dim`.
  void require_same_columns(const Operand& a, const Operand& b, int64_t dim) const;
  void require_positions_fit(DType index_dtype, int64_t length) const;
  // `out` overlaps neither itself nor any of `others`.
  void require_writable(const Operand& out, std::initializer_list<const Operand*> others) const;

  Operand allocate(const Shape& shape, DType dtype) const;
  Scratch allocate_workspace(size_t bytes) const;
  Operand copy_of(const Operand& x) const;
  Operand contiguous(const Operand& x) const;
  // Replaces `x` by a contiguous copy in the rare case that a Matrix cannot describe it.
  Matrix input_matrix(Operand& x, int64_t dim) const;
  // Makes `ids` contiguous and puts them under `rule`. A GPU kernel applies the rule itself. On the
  // CPU it is applied here, before anything is written, so that kernels there only ever skip.
  Ids ids_under(IdRule rule, Operand& ids, int64_t size) const;
  void copy(const Operand& to, const Operand& from) const;

 private:
  Device device_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace baracuda
