// Between ids, groupings and offsets: what a Segments is made with, and the torch-scatter layer.
#include "grouping/element_index.h"
#include "grouping/paired_rows.h"

namespace baracuda {
namespace {

constexpr const char* kOp = "Segments";

Operand allocate_grouping(const Call& call, int64_t rows, int64_t segments, bool wide) {
  if (!wide && needs_wide_grouping(rows, segments)) {
    fail(kOp, "an int32 grouping holds fewer than 2^31 - 1 rows and segments, got ", rows, " and ",
         segments);
  }
  return call.allocate({2, rows}, wide ? DType::kInt64 : DType::kInt32);
}

MutableGrouping halves_of(const Operand& grouping) {
  const MutableIndices ids = grouping.mutable_indices();
  return {ids, ids.from(grouping.size(1))};
}

Tensor group_under(IdRule rule, const Tensor& id_tensor, int64_t segments, bool wide) {
  const Call call(kOp, id_tensor);
  Operand list = call.id_list("ids", id_tensor);
  const int64_t rows = list.numel;
  require_segments(call, segments);
  const Ids ids = call.ids_under(rule, list, segments);
  const Operand out = allocate_grouping(call, rows, segments, wide);
  const Scratch scratch =
      call.allocate_workspace(group_workspace(rows, segments, wide, call.stream.target));
  group(call.stream, ids, rows, segments, halves_of(out), scratch.data());
  return out.tensor;
}

Tensor group_ids(Tensor ids, int64_t segments, bool wide) {
  return group_under(id_rule(), ids, segments, wide);
}

Tensor checked_group(Tensor ids, int64_t segments, bool wide, bool wraps) {
  return group_under(wraps ? IdRule::kWrap : IdRule::kStrict, ids, segments, wide);
}

Operand checked_offsets(const Call& call, const Tensor& tensor, int64_t rows) {
  const Operand offsets = call.id_list("offsets", tensor);
  if (offsets.numel == 0) fail(kOp, "offsets must be one more than the segments, got none");
  if (rows < 0) fail(kOp, "num_rows must not be negative, got ", rows);
  return call.contiguous(offsets);
}

Tensor expand_offsets(const Call& call, const Operand& offsets, int64_t rows, MutableGrouping out) {
  const Operand ids = call.allocate({rows}, DType::kInt64);
  group_offsets(call.stream, offsets.indices(), rows, offsets.numel - 1,
                static_cast<int64_t*>(ids.write()), out);
  return ids.tensor;
}

std::tuple<Tensor, Tensor> grouping_of_offsets(Tensor offset_tensor, int64_t rows, bool wide) {
  const Call call(kOp, offset_tensor);
  const Operand offsets = checked_offsets(call, offset_tensor, rows);
  const Operand out = allocate_grouping(call, rows, offsets.numel - 1, wide);
  return {expand_offsets(call, offsets, rows, halves_of(out)), out.tensor};
}

Tensor ids_from_offsets(Tensor offsets, int64_t rows) {
  const Call call(kOp, offsets);
  return expand_offsets(call, checked_offsets(call, offsets, rows), rows, {});
}

Tensor offsets_of_grouping(Tensor tensor, int64_t segments) {
  const Call call(kOp, tensor);
  const Operand grouping = call.contiguous(call.operand("grouping", tensor, DTypes::kIndices));
  const int64_t rows = grouping.numel / 2;
  call.require_shape(grouping, {2, rows});
  require_segments(call, segments);
  const Operand out = call.allocate({segments + 1}, DType::kInt64);
  find_offsets(call.stream, grouping.indices(), rows, segments, out.mutable_indices());
  return out.tensor;
}

Tensor element_ids(Tensor tensor, int64_t size, bool wide) {
  const Call call("scatter", tensor);
  return ElementIndex(call, tensor, size).numbered(wide).tensor;
}

void add_kernels(Library& m) {
  m.impl("_group", TORCH_BOX(&group_ids));
  m.impl("_checked_group", TORCH_BOX(&checked_group));
  m.impl("_group_offsets", TORCH_BOX(&grouping_of_offsets));
  m.impl("_ids_from_offsets", TORCH_BOX(&ids_from_offsets));
  m.impl("_offsets", TORCH_BOX(&offsets_of_grouping));
  m.impl("_element_ids", TORCH_BOX(&element_ids));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_group(Tensor ids, SymInt num_segments, bool wide) -> Tensor");
  m.def("_checked_group(Tensor ids, SymInt num_segments, bool wide, bool wraps) -> Tensor");
  m.def(
      "_group_offsets(Tensor offsets, SymInt num_rows, bool wide) -> (Tensor ids, Tensor "
      "grouping)");
  m.def("_ids_from_offsets(Tensor offsets, SymInt num_rows) -> Tensor");
  m.def("_offsets(Tensor grouping, SymInt num_segments) -> Tensor");
  m.def("_element_ids(Tensor index, SymInt size, bool wide) -> Tensor");
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
