#include "neighbors/operands.h"

#include "graph/adjacency.h"

namespace baracuda::neighbors {

void Operands::require_not_negative(const char* name, std::optional<int64_t> size) const {
  if (size && *size < 0) fail(call_.op, name, " must not be negative, got ", *size);
}

Points Operands::points(const char* name, const Tensor& tensor, const char* batch_name,
                        const OptionalTensor& batch, int64_t examples) {
  const Operand x = call_.operand(name, tensor, DTypes::kFloats);
  if (x.rank != 2) fail(call_.op, name, " must have shape [N, D], got ", to_string(x.shape()));
  require_not_negative("num_examples", examples);
  if (std::max(x.sizes[0], examples) > kMaxGraphSize) {
    fail_unsupported(call_.op, "a search holds at most ", kMaxGraphSize,
                     " points and examples in memory, got ", std::max(x.sizes[0], examples));
  }
  Points points{{x.read(), x.dtype}, x.sizes[0], x.sizes[1], x.strides[0],
                x.strides[1],        {},         examples};
  if (batch) {
    Operand& ids = batches_.emplace_back(call_.operand(batch_name, *batch, DTypes::kIndices));
    call_.require_shape(ids, {points.count});
    points.batch = call_.ids_under(id_rule(), ids, examples);
  }
  return points;
}

Inputs Operands::inputs(const Tensor& point_tensor, const OptionalTensor& query_tensor,
                        const OptionalTensor& batch, const OptionalTensor& query_batch,
                        std::optional<int64_t> num_examples, bool loop) {
  if (query_batch.has_value() != (query_tensor && batch)) {
    fail(call_.op, "query_batch must be given if both queries and batch are, and only then, got ",
         query_batch ? "a tensor" : "None");
  }
  // No array has an entry for each example, so their number need not be known.
  const int64_t examples = num_examples.value_or(kMaxGraphSize);
  if (!batch && examples == 0)
    fail(call_.op, "num_examples must be positive without a batch, got 0");
  const Points searched = points("points", point_tensor, "batch", batch, examples);
  if (!query_tensor) return {searched, searched, true, !loop};
  const Points asking = points("queries", *query_tensor, "query_batch", query_batch, examples);
  if (asking.values.dtype != searched.values.dtype) {
    fail(call_.op, "points and queries must have the same dtype, got ",
         name_of(searched.values.dtype), " and ", name_of(asking.values.dtype));
  }
  if (asking.dims != searched.dims) {
    fail(call_.op, "queries must have shape ", to_string({asking.count, searched.dims}), ", got ",
         to_string({asking.count, asking.dims}));
  }
  return {searched, asking, false, false};
}

Cells Operands::cells(const Tensor& cell_tensor, const OptionalTensor& pbc, int64_t axes,
                      std::optional<int64_t>& num_examples) const {
  // The stride between examples of a tensor of `shape`, or of one such for each example.
  const auto example_stride = [&](const Operand& x, Shape shape) {
    const bool is_shared = x.rank <= static_cast<int64_t>(shape.size());
    if (!is_shared) {
      num_examples = num_examples.value_or(x.sizes[0]);
      shape.insert(shape.begin(), *num_examples);
    }
    call_.require_shape(x, shape);
    return is_shared ? 0 : x.strides[0];
  };
  const Operand cell = call_.operand("cell", cell_tensor, DTypes::kFloats);
  Cells cells{{cell.read(), cell.dtype}, {example_stride(cell, {kAxes, kAxes})}};
  std::copy_n(cell.strides + cell.rank - 2, 2, cells.strides + 1);
  if (!in_range(axes, 1 << kAxes)) fail(call_.op, "periodic_axes must be from 0 to 7, got ", axes);
  cells.axes = axes;
  if (pbc) {
    const Operand flags = call_.operand("pbc", *pbc, DTypes::kAll);
    if (flags.dtype != DType::kBool)
      fail(call_.op, "pbc must hold bools, got ", name_of(flags.dtype));
    cells.flags = static_cast<const bool*>(flags.read());
    if (flags.rank > 0) {
      cells.flag_strides[0] = example_stride(flags, {kAxes});
      cells.flag_strides[1] = flags.strides[flags.rank - 1];
    }
  }
  return cells;
}

}  // namespace baracuda::neighbors
