"""The layers that sum or average their neighbours' rows as they are: SAGE, GraphConv and GIN."""

from typing import Any

from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric import nn

from .arguments import Inputs, Kind, Outcome
from .grouping import layer_edges
from .hops import Hops


def _hops(layer: Any, given: Inputs, weight: Tensor | None = None) -> Hops:
    ends = given.edge_index.unbind()
    edges = layer_edges(*ends, given.num_sources, given.num_targets)
    return Hops(edges, ends, weight, type(layer.aggr_module) is nn.MeanAggregation)


def _sage(layer: Any, given: Inputs, size: Any) -> Outcome:
    x = given.x
    if reason := given.why_not("hop", x.shape[1], size):
        return reason
    if layer.project and hasattr(layer, "lin"):
        x = layer.lin(x).relu()
    out = layer.lin_l(_hops(layer, given)(x))
    if layer.root_weight:
        out = out + layer.lin_r(given.own)
    return (normalize(out, p=2.0, dim=-1) if layer.normalize else out,)


def _graph_conv(layer: Any, given: Inputs, weight: Any, size: Any) -> Outcome:
    if reason := given.why_not_weights(weight) or given.why_not("hop", given.x.shape[1], size):
        return reason
    return (layer.lin_rel(_hops(layer, given, weight)(given.x)) + layer.lin_root(given.own),)


def _gin(layer: Any, given: Inputs, size: Any) -> Outcome:
    x = given.x
    if reason := given.why_not("hop", x.shape[1], size):
        return reason
    scale = 1 + layer.eps
    if is_own_scale(scale, given):
        out = _hops(layer, given)(x, scale)
    else:
        out = _hops(layer, given)(x) + scale * given.own
    return (layer.nn(out),)


def is_own_scale(scale: Any, given: Inputs) -> bool:
    """Whether a hop can add this multiple of each node's own row."""
    x = given.x
    if type(scale) is not Tensor or scale.requires_grad or given.own is not x:
        return False
    return scale.dtype is x.dtype and scale.shape == (1,) and scale.device == x.device


KINDS = (
    Kind(nn.SAGEConv, _sage, ("F.normalize",)),
    Kind(nn.GraphConv, _graph_conv),
    Kind(nn.GINConv, _gin),
)
