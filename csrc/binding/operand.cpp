#include "binding/operand.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <numeric>

#include "common/error.h"

namespace baracuda {
namespace {

// In DType's order.
constexpr ScalarType kScalarTypes[] = {ScalarType::Half,
                                       ScalarType::BFloat16,
                                       ScalarType::Float,
                                       ScalarType::Double,
                                       ScalarType::Int,
                                       ScalarType::Long,
                                       ScalarType::Short,
                                       ScalarType::Char,
                                       ScalarType::Byte,
                                       ScalarType::Bool,
                                       ScalarType::Float8_e4m3fn,
                                       ScalarType::Float8_e5m2,
                                       ScalarType::Float8_e4m3fnuz,
                                       ScalarType::Float8_e5m2fnuz};

// Beyond any memory, and small enough that no count of bytes derived from it overflows.
constexpr int64_t kMaxElements = int64_t{1} << 44;

const char* describe(DTypes allowed) {
  switch (allowed) {
    case DTypes::kFloats:
      return "float16, bfloat16, float32 or float64";
    case DTypes::kNumbers:
      return "float16, bfloat16, float32, float64, int32 or int64";
    case DTypes::kIndices:
      return "int32 or int64";
    case DTypes::kBytes:
      return "a float of 8 to 64 bits, int8, int16, int32, int64, uint8 or bool";
    default:
      return "float16, bfloat16, float32, float64, int8, int16, int32, int64, uint8 or bool";
  }
}

std::string python_name(ScalarType type) {
  if (type == ScalarType::ComplexHalf) return "complex32";
  if (type == ScalarType::ComplexFloat) return "complex64";
  if (type == ScalarType::ComplexDouble) return "complex128";
  std::string name = torch::headeronly::toString(type);
  for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
  return name;
}

}  // namespace

DType checked_dtype(const char* op, const char* name, ScalarType type, DTypes allowed) {
  const auto found = std::find(std::begin(kScalarTypes), std::end(kScalarTypes), type);
  const int code = static_cast<int>(found - std::begin(kScalarTypes));
  const auto dtype = static_cast<DType>(code);
  const bool accepted = allowed == DTypes::kIndices
                            ? dtype == DType::kInt32 || dtype == DType::kInt64
                            : code <= static_cast<int>(allowed);
  if (accepted) return dtype;
  fail_unsupported(op, "the dtype of ", name, " must be ", describe(allowed), ", got ",
                   found == std::end(kScalarTypes) ? python_name(type) : name_of(dtype));
}

int32_t shim_code(DType dtype) {
  static const int32_t kCodes[] = {
      aoti_torch_dtype_float16(),         aoti_torch_dtype_bfloat16(),
      aoti_torch_dtype_float32(),         aoti_torch_dtype_float64(),
      aoti_torch_dtype_int32(),           aoti_torch_dtype_int64(),
      aoti_torch_dtype_int16(),           aoti_torch_dtype_int8(),
      aoti_torch_dtype_uint8(),           aoti_torch_dtype_bool(),
      aoti_torch_dtype_float8_e4m3fn(),   aoti_torch_dtype_float8_e5m2(),
      aoti_torch_dtype_float8_e4m3fnuz(), aoti_torch_dtype_float8_e5m2fnuz()};
  return kCodes[static_cast<int>(dtype)];
}

std::ostream& operator<<(std::ostream& stream, const Device& device) {
  return device.cuda ? stream << "cuda:" << device.index : stream << "cpu";
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (size_t d = 0; d < shape.size(); ++d) text += (d ? ", " : "") + std::to_string(shape[d]);
  return text + "]";
}

int64_t checked_elements(const char* op, const Shape& shape) {
  int64_t nonzero = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    if (size < 0) fail(op, "sizes must not be negative, got ", to_string(shape));
    empty = empty || size == 0;
    if (size > 0 && (__builtin_mul_overflow(nonzero, size, &nonzero) || nonzero > kMaxElements)) {
      fail(op, "a size must be at most 2^44 elements to fit in memory, got ", to_string(shape));
    }
  }
  return empty ? 0 : nonzero;
}

Operand::Operand(const char* op, const char* name, Tensor held, DTypes allowed)
    : tensor(std::move(held)), name(name) {
  if (!tensor.defined()) fail(op, name, " must be a tensor, got None");
  dtype = checked_dtype(op, name, tensor.scalar_type(), allowed);
  device = {tensor.is_cuda(), tensor.get_device_index()};
  if (!device.cuda && !tensor.is_cpu()) fail(op, name, " must be on the CPU or on a CUDA device");
  rank = tensor.dim();
  numel = tensor.numel();
  sizes = tensor.sizes().data();
  strides = tensor.strides().data();
  if (numel > kMaxElements || numel == 0) checked_elements(op, shape());
}

int64_t Operand::elements_before(int64_t dim) const {
  return std::accumulate(sizes, sizes + dim, int64_t{1}, std::multiplies<>());
}

int64_t Operand::elements_after(int64_t dim) const {
  if (rank == 0) return 1;
  return std::accumulate(sizes + dim + 1, sizes + rank, int64_t{1}, std::multiplies<>());
}

Shape Operand::shape_with(int64_t dim, int64_t size) const {
  if (rank == 0) return {size};
  Shape changed = shape();
  changed[dim] = size;
  return changed;
}

std::optional<Matrix> Operand::matrix(int64_t dim, const void* data) const {
  // A lone row's stride is arbitrary, and must not rule out vector access.
  Matrix view{const_cast<void*>(data), dtype, size(dim) > 1 ? strides[dim] : 0, {}};
  for (int64_t d = rank - 1; d >= 0 && numel > 0; --d) {
    if (d != dim && !view.column_offsets.append(sizes[d], strides[d])) return std::nullopt;
  }
  return view;
}

}  // namespace baracuda
