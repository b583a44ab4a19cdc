// The segment reductions, the mean's backward, and the grouping of ids.
#include "binding/plan_call.h"
#include "segment/job.h"

namespace baracuda {
namespace {

constexpr const char* name_of(SegmentOp op) {
  switch (op) {
    case SegmentOp::kSum:
      return "segment_sum";
    case SegmentOp::kMean:
      return "segment_mean";
    case SegmentOp::kProduct:
      return "segment_prod";
    case SegmentOp::kMax:
      return "segment_max";
    case SegmentOp::kMin:
      return "segment_min";
    case SegmentOp::kSoftmax:
      return "segment_softmax";
    default:
      return "segment_mean_backward";
  }
}

SegmentJob reduction(const Call& call, SegmentOp op, const Tensor& data, const Tensor& ids,
                     int64_t segments, int64_t dim, const std::optional<Tensor>& grouping) {
  const bool divides = op == SegmentOp::kMean || op == SegmentOp::kSoftmax;
  return {call,
          op,
          call.operand("data", data, divides ? DTypes::kFloats : DTypes::kNumbers),
          dim,
          call.id_list("segment_ids", ids),
          segments,
          grouping};
}

template <SegmentOp kOp>
Tensor reduce(Tensor data, Tensor ids, int64_t segments, int64_t dim,
              std::optional<Tensor> grouping, bool deterministic) {
  const Call call(name_of(kOp), data);
  SegmentJob job = reduction(call, kOp, data, ids, segments, dim, grouping);
  const Operand out = call.allocate(job.out_shape(), job.problem.dtype);
  job.run(deterministic, out);
  return out.tensor;
}

template <SegmentOp kOp>
std::tuple<Tensor, Tensor> extremum(Tensor data, Tensor ids, int64_t segments, int64_t dim,
                                    std::optional<Tensor> grouping, int64_t empty_position) {
  const Call call(name_of(kOp), data);
  SegmentJob job = reduction(call, kOp, data, ids, segments, dim, grouping);
  job.empty_position = empty_position;
  const Operand values = call.allocate(job.out_shape(), job.problem.dtype);
  const Operand positions = call.allocate(job.out_shape(), DType::kInt64);
  job.run(true, values, static_cast<int64_t*>(positions.write()));
  return {values.tensor, positions.tensor};
}

// `deterministic` is for this operator's own backward: a gather has no order to vary.
Tensor mean_backward(Tensor grad, Tensor ids, int64_t dim, std::optional<Tensor> grouping, bool) {
  const Call call(name_of(SegmentOp::kMeanBackward), grad);
  SegmentJob job(call, SegmentOp::kMeanBackward, call.operand("grad", grad, DTypes::kFloats), dim,
                 call.id_list("segment_ids", ids), std::nullopt, grouping);
  const Operand out = call.allocate(job.out_shape(), job.problem.dtype);
  job.run(true, out);
  return out.tensor;
}

Tensor group(Tensor id_tensor, int64_t segments, bool wide) {
  const Call call("Segments", id_tensor);
  const Operand ids = call.contiguous(call.id_list("ids", id_tensor));
  const int64_t rows = ids.numel;
  require_segments(call, segments);
  if (!wide && needs_wide_grouping(rows, segments)) {
    fail(call.op, "an int32 grouping holds fewer than 2^31 - 1 rows and segments, got ", rows,
         " and ", segments);
  }
  const Operand out = call.allocate({2, rows}, wide ? DType::kInt64 : DType::kInt32);
  if (rows == 0) return out.tensor;
  const MutableIndices sorted = out.mutable_indices();
  const MutableGrouping grouping{sorted, sorted.from(rows)};
  const Scratch scratch =
      call.allocate_workspace(grouping_bytes(rows, segments, wide, call.stream.target));
  if (!call.stream.target.cuda) {
    cpu::group(ids.indices(), rows, segments, grouping, scratch.data());
  } else if constexpr (kHasCuda) {
    gpu::group(call.stream, ids.indices(), rows, segments, grouping, scratch.data());
  }
  return out.tensor;
}

Tensor ids_from_offsets(Tensor offset_tensor, int64_t rows) {
  const Call call("Segments", offset_tensor);
  const Operand offsets = call.contiguous(call.id_list("offsets", offset_tensor));
  if (offsets.numel == 0) fail(call.op, "offsets must be one more than the segments, got none");
  if (rows < 0) fail(call.op, "num_rows must not be negative, got ", rows);
  const Operand out = call.allocate({rows}, DType::kInt64);
  if (rows == 0) return out.tensor;
  auto* ids = static_cast<int64_t*>(out.write());
  if (!call.stream.target.cuda) {
    cpu::ids_from_offsets(offsets.indices(), offsets.numel - 1, rows, ids);
  } else if constexpr (kHasCuda) {
    gpu::ids_from_offsets(call.stream, offsets.indices(), offsets.numel - 1, rows, ids);
  }
  return out.tensor;
}

template <SegmentOp kSegmentOp>
struct MeanFamily {
  static constexpr const char* kOp = name_of(kSegmentOp);
  static constexpr size_t kSizes = 3;
  static constexpr DTypes kDTypes = DTypes::kFloats;

  static Candidates candidates(const Shape& sizes, DType dtype, const Target& target) {
    const int64_t rows = sizes[0], columns = sizes[1], segments = sizes[2];
    checked_elements(kOp, {rows, columns});
    checked_elements(kOp, {segments, columns});
    return plan_segments({kSegmentOp, rows, columns, segments, dtype}, target);
  }
  static Widening widening(DType dtype) { return widening_of_sum(dtype); }
};

template <SegmentOp kOp>
void mean_run(Tensor source_tensor, Tensor id_tensor, Tensor out_tensor,
              std::optional<Tensor> workspace, int64_t variant, bool launch) {
  constexpr bool kBackward = is_gather(kOp);
  const PlanCall call(name_of(kOp), source_tensor, workspace, variant, launch);
  const Operand source = call.buffer(kBackward ? "dy" : "input", source_tensor, DTypes::kFloats);
  const Operand ids = call.buffer("segment_ids", id_tensor, DTypes::kIndices);
  const Operand out = call.buffer(kBackward ? "dx" : "output", out_tensor, DTypes::kFloats);
  SegmentJob job(call, kOp, source, 0, call.id_list(ids.name, id_tensor),
                 kBackward ? std::nullopt : std::optional(out.size(0)), std::nullopt);
  call.require_same_dtype(source, out);
  call.require_shape(out, job.out_shape());
  job.require_writable(out);
  if (const auto plan = call.plan_to_launch(job.candidates())) job.launch(*plan, call.scratch, out);
}

void add_kernels(Library& m) {
  m.impl("_segment_sum", TORCH_BOX(&reduce<SegmentOp::kSum>));
  m.impl("_segment_mean", TORCH_BOX(&reduce<SegmentOp::kMean>));
  m.impl("_segment_prod", TORCH_BOX(&reduce<SegmentOp::kProduct>));
  m.impl("_segment_softmax", TORCH_BOX(&reduce<SegmentOp::kSoftmax>));
  m.impl("_segment_max", TORCH_BOX(&extremum<SegmentOp::kMax>));
  m.impl("_segment_min", TORCH_BOX(&extremum<SegmentOp::kMin>));
  m.impl("_segment_mean_backward", TORCH_BOX(&mean_backward));
  m.impl("_group", TORCH_BOX(&group));
  m.impl("_ids_from_offsets", TORCH_BOX(&ids_from_offsets));
  m.impl("_segment_mean_run", TORCH_BOX(&mean_run<SegmentOp::kMean>));
  m.impl("_segment_mean_backward_run", TORCH_BOX(&mean_run<SegmentOp::kMeanBackward>));
}

}  // namespace

#define REDUCTION "Tensor data, Tensor segment_ids, SymInt num_segments, int dim, Tensor? grouping"

STABLE_TORCH_LIBRARY_FRAGMENT(baracuda, m) {
  m.def("_segment_sum(" REDUCTION ", bool deterministic) -> Tensor");
  m.def("_segment_mean(" REDUCTION ", bool deterministic) -> Tensor");
  m.def("_segment_prod(" REDUCTION ", bool deterministic) -> Tensor");
  m.def("_segment_softmax(" REDUCTION ", bool deterministic) -> Tensor");
  m.def("_segment_max(" REDUCTION ", SymInt empty_position=-1) -> (Tensor, Tensor)");
  m.def("_segment_min(" REDUCTION ", SymInt empty_position=-1) -> (Tensor, Tensor)");
  m.def(
      "_segment_mean_backward(Tensor grad, Tensor segment_ids, int dim, Tensor? grouping, "
      "bool deterministic) -> Tensor");
  m.def("_group(Tensor ids, SymInt num_segments, bool wide) -> Tensor");
  m.def("_ids_from_offsets(Tensor offsets, SymInt num_rows) -> Tensor");
  m.def(BARACUDA_PLAN_SCHEMA("segment_mean"));
  m.def(BARACUDA_PLAN_SCHEMA("segment_mean_backward"));
  m.def(BARACUDA_RUN_SCHEMA("segment_mean", "Tensor input, Tensor segment_ids, Tensor(a!) output"));
  m.def(
      BARACUDA_RUN_SCHEMA("segment_mean_backward", "Tensor dy, Tensor segment_ids, Tensor(a!) dx"));
}

STABLE_TORCH_LIBRARY_IMPL(baracuda, CompositeExplicitAutograd, m) {
  m.impl("_segment_mean_plan", TORCH_BOX(&select_plan<MeanFamily<SegmentOp::kMean>>));
  m.impl("_segment_mean_backward_plan",
         TORCH_BOX(&select_plan<MeanFamily<SegmentOp::kMeanBackward>>));
}

BARACUDA_KERNELS(add_kernels)

}  // namespace baracuda
