// What the operators for known layers are made of.
#pragma once

#include "graph/graph_call.h"
#include "graph/layers.h"

namespace baracuda {

Tensor aggregate(Tensor x, std::optional<Tensor> weight, BARACUDA_EDGES_PARAMETERS, bool mean);

struct LayerOptions {
  bool strict;
  bool loops = false;  // see EdgeList
  bool both_ways = false;
  bool wants_ends = true;
};

// Whatever was not asked for may be absent.
struct LayerGraph {
  std::optional<Tensor> sources, targets, by_target, by_source;
};

LayerGraph group_layer(const Tensor& sources, const Tensor& targets, int64_t num_sources,
                       int64_t num_targets, const LayerOptions& options);

template <class Step>
void run_step(const Call& call, const Step& step, int64_t count, DType dtype) {
  if (!call.stream.target.cuda) {
    cpu::run_step(step, count, dtype);
  } else if constexpr (kHasCuda) {
    gpu::run_step(call.stream, step, count, dtype);
  }
}

inline void require_contiguous(const Call& call, const Operand& x) {
  if (x.tensor.is_contiguous()) return;
  fail(call.op, x.name, " must be contiguous, got strides ",
       to_string(Shape(x.strides, x.strides + x.rank)));
}

}  // namespace baracuda
