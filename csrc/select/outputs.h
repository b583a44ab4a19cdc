// The tensors that a selection fills, for the operators on rows and on segments.
#pragma once

#include "binding/call.h"
#include "select/blend.h"

namespace baracuda {

class PickedOutputs {
 public:
  // `shape` holds [outer, picks.count, inner].
  PickedOutputs(const Call& call, const Picks& picks, const Shape& shape, int64_t inner,
                DType dtype, DType index_dtype = DType::kInt64)
      : values(call.allocate(shape, dtype)),
        indices(call.allocate(shape, index_dtype)),
        picked{picks, inner, values.write(), indices.mutable_indices()} {
    if (picks.kind != Picks::Kind::kQuantiles) return;
    weights = call.allocate(shape, DType::kFloat64);
    picked.weights = static_cast<double*>(weights->write());
  }

  const Operand values, indices;
  std::optional<Operand> weights;
  Picked picked;

  std::tuple<Tensor, Tensor> pair() const { return {values.tensor, indices.tensor}; }

  // The quantiles, in a tensor of this shape, then the positions and weights that made them.
  std::tuple<Tensor, Tensor, Tensor> quantiles(const Call& call, const Shape& shape) const {
    const Operand out = call.allocate(shape, blended(values.dtype));
    if (out.numel > 0) {
      const Blend job{out.numel / picked.inner, picked.inner, values.dtype, picked.values,
                      picked.weights,           out.write()};
      if (!call.stream.target.cuda) {
        cpu::blend(job);
      } else if constexpr (kHasCuda) {
        gpu::blend(call.stream, job);
      }
    }
    return {out.tensor, indices.tensor, weights->tensor};
  }
};

inline Picks checked_quantile(const Call& call, double q, int64_t interpolation, bool skips_nan) {
  if (!(q >= 0 && q <= 1)) fail(call.op, "q must be in [0, 1], got ", q);
  if (!in_range(interpolation, static_cast<int>(Interpolation::kNearest) + 1))
    fail(call.op, "interpolation must name a method, got code ", interpolation);
  return {Picks::Kind::kQuantiles, 0, 2, skips_nan, static_cast<Interpolation>(interpolation), q};
}

}  // namespace baracuda
