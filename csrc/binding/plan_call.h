// What the operators behind the Plan classes share. `_<op>_plan` asks the planner, and `_<op>_run`
// launches on the caller's buffers.
#pragma once

#include "binding/call.h"

#define BARACUDA_PLAN_SCHEMA(op)                                               \
  "_" op                                                                       \
  "_plan(int[] sizes, ScalarType dtype, int device, bool deterministic, int? " \
  "max_workspace_bytes, int? variant) -> int[]"
#define BARACUDA_RUN_SCHEMA(op, arguments) \
  "_" op "_run(" arguments ", Tensor(w!)? workspace, int variant, bool launch) -> ()"

namespace baracuda {

// How a plan accumulates, as Python reads it.
enum class Widening { kNone, kFloat32, kInt64 };

inline Widening widening_of_sum(DType dtype) {
  return is_half(dtype) ? Widening::kFloat32 : Widening::kNone;
}

inline Variant checked_variant(const char* op, int64_t code) {
  if (!in_range(code, kVariantCount)) fail(op, "variant must name a kernel, got code ", code);
  return static_cast<Variant>(code);
}

// `Family` gives kOp, kSizes, kDTypes, candidates(sizes, dtype, target) and widening(dtype).
template <class Family>
Shape select_plan(Shape sizes, ScalarType type, int64_t device, bool deterministic,
                  std::optional<int64_t> max_workspace_bytes, std::optional<int64_t> variant) {
  const char* op = Family::kOp;
  if (sizes.size() != Family::kSizes) {
    fail(op, "a plan takes ", Family::kSizes, " sizes, got ", to_string(sizes));
  }
  const DType dtype = checked_dtype(op, "the descriptor", type, Family::kDTypes);
  Preference preference{deterministic};
  if (max_workspace_bytes) {
    if (*max_workspace_bytes < 0) {
      fail(op, "max_workspace_bytes must not be negative, got ", *max_workspace_bytes);
    }
    preference.max_workspace_bytes = *max_workspace_bytes;
  }
  if (variant) preference.variant = checked_variant(op, *variant);
  const Target target = target_of(op, {device >= 0, static_cast<int32_t>(device)});
  if (!target.cuda && preference.variant == Variant::kThreaded) preference.variant = Variant::kAny;
  const Plan plan = choose(op, Family::candidates(sizes, dtype, target), preference);
  return {static_cast<int64_t>(plan.variant), static_cast<int64_t>(plan.workspace_bytes),
          plan.deterministic, static_cast<int64_t>(Family::widening(dtype))};
}

// A call that allocates nothing.
class PlanCall : public Call {
 public:
  PlanCall(const char* op, const Tensor& first, const std::optional<Tensor>& workspace,
           int64_t variant, bool launch)
      : Call(op, first), variant_(checked_variant(op, variant)), launch_(launch) {
    if (!workspace) return;
    scratch.owner = buffer("workspace", *workspace, DTypes::kAll);
    if (scratch.owner->dtype != DType::kUInt8) {
      fail(op, "the dtype of workspace must be uint8, got ", name_of(scratch.owner->dtype));
    }
  }

  Scratch scratch;

  Operand buffer(const char* name, const Tensor& tensor, DTypes allowed) const {
    Operand x = operand(name, tensor, allowed);
    if (!tensor.is_contiguous()) {
      fail_unsupported(op, "a plan needs ", name, " to be contiguous, got shape ",
                       to_string(x.shape()), " with strides ",
                       to_string(Shape(x.strides, x.strides + x.rank)));
    }
    if (scratch.owner) require_writable(*scratch.owner, {&x});
    return x;
  }

  // The checks of a plan that reorders each row of `in` into `out`, by `indices`.
  Lines checked_lines(const Operand& in, const Operand& out, const Operand& indices) const {
    require_same_dtype(in, out);
    require_shape(out, in.shape());
    require_shape(indices, in.shape());
    require_writable(out, {&in, &indices});
    const Lines lines = in.lines(checked_dim(in, -1));
    require_positions_fit(indices.dtype, lines.length);
    return lines;
  }

  // The plan to launch, or nothing if the caller asked only for the checks.
  std::optional<Plan> plan_to_launch(const Candidates& candidates) const {
    const Plan plan = choose(op, candidates, {false, SIZE_MAX, variant_});
    if (!launch_) return std::nullopt;
    const size_t given = scratch.owner ? scratch.owner->numel : 0;
    if (given < plan.workspace_bytes) {
      fail(op, "workspace must have ", plan.workspace_bytes, " bytes, got ", given);
    }
    return plan;
  }

 private:
  Variant variant_;
  bool launch_;
};

}  // namespace baracuda
