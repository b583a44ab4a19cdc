#include "binding/call.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "binding/overlap.h"
#include "primitives/cpu/parallel.h"

namespace baracuda {
namespace {

// The stream's accessor lives in a library that a CPU-only PyTorch lacks and that a CUDA one does
// not load globally, so it is looked up at first use and not linked.
void* current_stream(const char* op, int32_t device) {
  using Accessor = AOTITorchError (*)(int32_t, void**);
  static const auto accessor = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Accessor>(
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (!accessor || accessor(device, &stream) != AOTI_TORCH_SUCCESS) {
    fail(op, "this PyTorch gives no CUDA stream for device ", device);
  }
  return stream;
}

// The C library maps a large block afresh each time, and faulting it in 4 KiB at a time takes
// longer than most kernels do. Smaller blocks are recycled, and share their mapping with other
// owners.
void prefer_huge_pages([[maybe_unused]] const Operand& fresh) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kMinBytes = 32 << 20, kHugePage = 2 << 20;
  const int64_t bytes = fresh.numel * size_of(fresh.dtype);
  if (fresh.device.cuda || bytes < kMinBytes) return;
  const auto start = reinterpret_cast<int64_t>(fresh.write());
  const int64_t skipped = round_up(start, kHugePage) - start;
  // Only a hint, so a refusal changes nothing.
  madvise(static_cast<char*>(fresh.write()) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

std::atomic<bool> strict_ids{false};

}  // namespace

IdRule id_rule() { return strict_ids ? IdRule::kStrict : IdRule::kSkip; }

bool set_strict_ids(bool strict) { return strict_ids.exchange(strict); }

Target target_of(const char* op, Device device) {
  if (!device.cuda) return {};
  if constexpr (kHasCuda) return gpu::describe_device(op, device.index);
  fail_unsupported(op, "this build has no CUDA kernels, got ", device,
                   ". Rebuild from the project's folder with BARACUDA_CPU_ONLY unset: "
                   "pip install --force-reinstall --no-deps .");
}

Call::Call(const char* op, const Tensor& first) : op(op), device_{false, -1} {
  if (!first.defined() || !first.is_cuda()) return;
  device_ = {true, first.get_device_index()};
  stream = {target_of(op, device_), current_stream(op, device_.index), op};
  guard_.emplace(device_.index);
}

Operand Call::operand(const char* name, const Tensor& tensor, DTypes allowed) const {
  Operand x(op, name, tensor, allowed);
  if (!(x.device == device_)) {
    fail(op, "all tensors must be on the same device, got ", device_, " and ", name, " on ",
         x.device);
  }
  return x;
}

Operand Call::id_list(const char* name, const Tensor& tensor) const {
  Operand ids = operand(name, tensor, DTypes::kIndices);
  if (ids.rank > 1) fail(op, name, " must be 1-D, got shape ", to_string(ids.shape()));
  return ids;
}

int64_t Call::checked_dim(const Operand& x, int64_t dim) const {
  const int64_t rank = std::max<int64_t>(x.rank, 1);
  if (dim < -rank || dim >= rank) {
    fail(op, "dim must be in [", -rank, ", ", rank - 1, "] for ", x.name, " of shape ",
         to_string(x.shape()), ", got ", dim);
  }
  return dim < 0 ? dim + rank : dim;
}

void Call::require_same_dtype(const Operand& a, const Operand& b) const {
  if (a.dtype == b.dtype) return;
  fail(op, a.name, " and ", b.name, " must have the same dtype, got ", name_of(a.dtype), " and ",
       name_of(b.dtype));
}

void Call::require_shape(const Operand& x, const Shape& shape) const {
  if (std::equal(shape.begin(), shape.end(), x.sizes, x.sizes + x.rank)) return;
  fail(op, x.name, " must have shape ", to_string(shape), ", got ", to_string(x.shape()));
}

void Call::require_same_columns(const Operand& a, const Operand& b, int64_t dim) const {
  bool same = std::max<int64_t>(a.rank, 1) == std::max<int64_t>(b.rank, 1);
  for (int64_t d = 0; same && d < a.rank; ++d) same = d == dim || a.size(d) == b.size(d);
  if (same) return;
  fail(op, a.name, " and ", b.name, " must have the same shape but for dim ", dim, ", got ",
       to_string(a.shape()), " and ", to_string(b.shape()));
}

void Call::require_positions_fit(DType index_dtype, int64_t length) const {
  if (index_dtype == DType::kInt32 && length - 1 > INT32_MAX) {
    fail(op, "int32 indices hold rows of at most 2^31 elements, got a row of ", length);
  }
}

void Call::require_writable(const Operand& out,
                            std::initializer_list<const Operand*> others) const {
  if (overlaps_itself(out)) {
    fail(op, out.name, " must not overlap itself, as an expanded tensor does, got shape ",
         to_string(out.shape()), " with strides ",
         to_string(Shape(out.strides, out.strides + out.rank)));
  }
  for (const Operand* other : others) {
    if (other && overlap(out, *other)) {
      fail(op, out.name, " must not overlap ", other->name, " in memory, got addresses ",
           out.read(), " and ", other->read());
    }
  }
}

Operand Call::allocate(const Shape& shape, DType dtype) const {
  const int64_t elements = checked_elements(op, shape);
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) {
    strides[d - 2] = strides[d - 1] * std::max<int64_t>(shape[d - 1], 1);
  }
  // The shim takes a null pointer to mean "no sizes given", even for a 0-dim tensor.
  const int64_t none = 0;
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(
          shape.size(), shape.empty() ? &none : shape.data(),
          shape.empty() ? &none : strides.data(), shim_code(dtype),
          device_.cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
          device_.index, &handle) != AOTI_TORCH_SUCCESS) {
    // The shim gives no cause. It also fails once an earlier kernel has broken the CUDA context.
    if constexpr (kHasCuda) {
      if (device_.cuda) gpu::require_working_context(op);
    }
    fail(op, device_.cuda ? "CUDA " : "", "out of memory. Could not allocate ",
         elements * size_of(dtype), " bytes on ", device_, " for shape ", to_string(shape), " of ",
         name_of(dtype));
  }
  Operand out(op, "the output", Tensor(handle), DTypes::kBytes);
  prefer_huge_pages(out);
  return out;
}

Scratch Call::allocate_workspace(size_t bytes) const {
  if (bytes == 0) return {};
  return {allocate({static_cast<int64_t>(bytes)}, DType::kUInt8)};
}

void Call::copy(const Operand& to, const Operand& from) const {
  if (aoti_torch_copy_(to.tensor.get(), from.tensor.get(), 0) != AOTI_TORCH_SUCCESS) {
    fail(op, "could not copy ", from.name, " of shape ", to_string(from.shape()));
  }
}

Operand Call::copy_of(const Operand& x) const {
  Operand packed = allocate(x.shape(), x.dtype);
  copy(packed, x);
  return packed;
}

Operand Call::contiguous(const Operand& x) const {
  return x.tensor.is_contiguous() ? x : copy_of(x);
}

Ids Call::ids_under(IdRule rule, Operand& ids, int64_t size) const {
  const char* const name = ids.name;
  ids = contiguous(ids);
  if (rule != IdRule::kSkip && size == 0 && ids.numel > 0) {
    fail(op, name, " must be empty for a table of no rows, got ", ids.numel, " ids");
  }
  if (stream.target.cuda || rule == IdRule::kSkip) return {ids.indices(), rule};
  const Indices given = ids.indices();
  bool all_in_range = true;
  cpu::switch_indices(given, [&](auto* typed) {
    cpu::vectorised([&all_in_range, typed, size, count = ids.numel] {
      int64_t strays = 0;
      for (int64_t i = 0; i < count; ++i) strays += !in_range(typed[i], size);
      all_in_range = strays == 0;
    });
  });
  if (all_in_range) return {given};
  const int64_t least = rule == IdRule::kWrap ? -size : 0;
  const Operand wrapped = allocate(ids.shape(), DType::kInt64);
  auto* const out = static_cast<int64_t*>(wrapped.write());
  for (int64_t i = 0; i < ids.numel; ++i) {
    if (given[i] < least || given[i] >= size) {
      fail(op, name, " must be in [", least, ", ", size, "), got ", given[i], " at position ", i);
    }
    out[i] = given[i] < 0 ? given[i] + size : given[i];
  }
  ids = wrapped;
  return {ids.indices()};
}

Matrix Call::input_matrix(Operand& x, int64_t dim) const {
  if (const auto view = x.matrix(dim, x.read())) return *view;
  x = copy_of(x);
  return *x.matrix(dim, x.read());
}

}  // namespace baracuda
