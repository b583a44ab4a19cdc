"""SchNet's convolution: the sum of each neighbour's row times a filter made for that edge."""

from math import pi
from typing import Any

import torch
from torch_geometric.nn.models.schnet import CFConv

from ...._core import nodes
from ...._core.checks import FLOATS
from ...._ops import direct_graph
from ..attempts import Outcome
from .arguments import Footprint, Inputs, Kind, Size, State, sums

_FOOTPRINT = Footprint(1, 1)


def _size(state: State, given: Inputs) -> Size:
    return "filtered", vars(state["_modules"]["lin1"])["out_features"]


def _filtered(layer: Any, given: Inputs, distances: Any, features: Any) -> Outcome:
    if given.is_pair or not (sums(layer) and given.is_for_each_edge(distances, 1)):
        return "arguments of another kind"
    if not given.is_for_each_edge(features, 2):
        return "features of another kind"
    if reason := given.why_not(layer.lin1.weight.shape[0], _FOOTPRINT):
        return reason
    envelope = 0.5 * (torch.cos(distances * pi / layer.cutoff) + 1.0)
    filters = layer.nn(features) * envelope.view(-1, 1)
    x = layer.lin1(given.x)
    is_plain = given.is_for_each_edge(filters, 2) and filters.is_contiguous()
    if not (is_plain and filters.shape[1] == x.shape[1] and x.dtype in FLOATS):
        # The user's network has run by now, so the call can no longer be declined.
        return (layer.lin2(layer.propagate(given.edge_index, x=x, W=filters)),)
    if x.dtype is not filters.dtype:  # As under autocast.
        dtype = torch.promote_types(x.dtype, filters.dtype)
        x, filters = x.to(dtype), filters.to(dtype)
    sources, targets = given.edge_index.unbind()
    edges = direct_graph.layer_edges(sources, targets, len(x), len(x), both_ways=x.requires_grad)
    return (layer.lin2(nodes.weighted_sum(x, filters, *edges)),)


KINDS = (Kind(CFConv, _size, _filtered, linear=torch.nn.Linear),)
