// The family's operators that others of it are made of.
#pragma once

#include "graph/graph_call.h"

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

}  // namespace baracuda
