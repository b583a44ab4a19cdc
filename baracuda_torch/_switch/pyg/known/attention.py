"""GAT, GATv2 and TransformerConv: the scores, their softmax and the sum share one grouping."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch_geometric import nn

from ...._messages.program import Place
from ...._messages.terms import operand
from ...._ops.aggregate import dot_ends, sum_messages
from ...._ops.edges import Edges
from ...._ops.formula import Formula
from ...._ops.graph_attention import score_edges
from ...._ops.segment_softmax import segment_softmax
from .arguments import Inputs, Kind, Outcome, is_autocast, product_dtype
from .grouping import layer_edges, spoil_hopeless


def _why_not(layer: Any, given: Inputs, loops: bool, weights: Any, size: Any = None) -> str | None:
    if weights is not None or type(layer.aggr_module) is not nn.SumAggregation:
        return "attention weights are asked for, or another aggregation"
    if layer.node_dim or type(vars(layer).get("negative_slope", 0)) not in (int, float):
        return "another node_dim, or a slope that is no number"
    # We keep tables where PyTorch keeps their gathered rows, and autocast makes ours twice as wide.
    sizes = given.num_sources, given.num_targets
    if given.num_edges + loops * min(sizes) < max(sizes) * (2 if is_autocast(given.x) else 1):
        return "too few edges for the nodes"
    return given.why_not("attention" if loops else "hop", layer.heads * layer.out_channels, size)


def _edges(layer: Any, given: Inputs, loops: bool, *tables: Tensor) -> Edges:
    """The edges, grouped by source too if one of ``tables`` gets a gradient."""
    edge_index, sizes = given.edge_index, (given.num_sources, given.num_targets)
    if loops and layer.training and layer.dropout:
        # Dropout draws a number for each edge, so the given loops must go. That takes a wait.
        nodes = torch.arange(min(sizes), device=edge_index.device).expand(2, -1)
        edge_index = torch.cat([edge_index[:, edge_index[0] != edge_index[1]], nodes], 1)
        loops = False
    records = torch.is_grad_enabled() and any(x.requires_grad for x in tables)
    return layer_edges(*edge_index.unbind(), *sizes, loops, records)


def _shares(layer: Any, scores: Tensor, edges: Edges) -> Tensor:
    spoil_hopeless(scores, edges)
    shares = segment_softmax(scores, edges.segments())
    return dropout(shares, layer.dropout, layer.training) if layer.dropout else shares


def _attended(layer: Any, values: Tensor, scores: Tensor, edges: Edges) -> Tensor:
    if values.dtype is not scores.dtype:
        values = values.to(scores.dtype)
    return sum_messages(values, _shares(layer, scores, edges), *edges, False)


def _joined(layer: Any, out: Tensor, *terms: Tensor | None) -> Tensor:
    """The heads side by side or averaged, plus those of ``terms`` that are there."""
    out = out.view(-1, layer.heads * layer.out_channels) if layer.concat else out.mean(1)
    for term in terms:
        if term is not None:
            out = out + term
    return out


def _summed_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """On a GPU, autocast gives sums in float32."""
    widens = like.is_cuda and is_autocast(like)
    return torch.promote_types(dtype, torch.float32) if widens else dtype


def _gat(layer: Any, given: Inputs, features: Any, size: Any, weights: Any) -> Outcome:
    loops, shape = bool(layer.add_self_loops), (-1, layer.heads, layer.out_channels)
    if features is not None:
        return "features on the edges"
    if reason := _why_not(layer, given, loops, weights, size):
        return reason
    residual = None if layer.res is None else layer.res(given.own)
    if (linear := layer.lin) is None:
        x, own = layer.lin_src(given.x).view(shape), layer.lin_dst(given.own).view(shape)
    else:
        x = linear(given.x).view(shape)
        own = linear(given.own).view(shape) if given.is_pair else x
    a, b = (x * layer.att_src).sum(-1, True), (own * layer.att_dst).sum(-1, True)
    edges = _edges(layer, given, loops, a)
    scores = score_edges(a, b, a.new_ones(a.shape[1:]), edges, layer.negative_slope)
    return (_joined(layer, _attended(layer, x, scores, edges), residual, layer.bias),)


def _gatv2(layer: Any, given: Inputs, features: Any, weights: Any) -> Outcome:
    loops, att = bool(layer.add_self_loops), layer.att
    row = layer.heads, layer.out_channels
    if features is not None:
        return "features on the edges"
    if att.shape != (1, *row) or att.device != given.x.device:
        return "a parameter of another shape"
    if reason := _why_not(layer, given, loops, weights):
        return reason
    residual = None if layer.res is None else layer.res(given.own)
    x = layer.lin_l(given.x).view(-1, *row)
    dtype = _summed_dtype(torch.promote_types(x.dtype, att.dtype), x)
    own = x = x.to(dtype)
    if given.is_pair or not layer.share_weights:
        own = layer.lin_r(given.own).view(-1, *row).to(dtype)
    edges = _edges(layer, given, loops, x, att)
    scores = score_edges(x, own, att.view(row).to(dtype), edges, layer.negative_slope)
    return (_joined(layer, _attended(layer, x, scores, edges), residual, layer.bias),)


def _transformer(layer: Any, given: Inputs, features: Any, weights: Any) -> Outcome:
    shape = -1, layer.heads, layer.out_channels
    has_features = features is not None or layer.lin_edge is not None
    if has_features and (reason := _why_not_features(layer, given, features)):
        return reason
    if reason := _why_not(layer, given, False, weights):
        return reason
    queries = layer.lin_query(given.own).view(shape)
    keys, values = layer.lin_key(given.x).view(shape), layer.lin_value(given.x).view(shape)
    edges, dtype = _edges(layer, given, False, keys, values), _summed_dtype(keys.dtype, keys)
    queries, keys = queries.to(dtype), keys.to(dtype)
    scores = dot_ends(keys, queries, edges)
    if features is None:
        out = _attended(layer, values, scores / math.sqrt(layer.out_channels), edges)
    else:
        out = _attended_with_features(layer, queries, values, features, scores, edges)
    vars(layer)["_alpha"] = None
    out = _joined(layer, out)
    if not layer.root_weight:
        return (out,)
    own = layer.lin_skip(given.own)
    if layer.lin_beta is None:
        return (out + own,)
    beta = layer.lin_beta(torch.cat([out, own, out - own], -1)).sigmoid()
    return (beta * own + (1 - beta) * out,)


def _why_not_features(layer: Any, given: Inputs, features: Any) -> str | None:
    linear, width = layer.lin_edge, layer.out_channels
    if linear is None or linear.bias is not None or not given.is_for_each_edge(features, 2):
        return "features of another kind on the edges"
    weight, depth = linear.weight, features.shape[1]
    fits = weight.shape == (layer.heads * width, depth) and weight.device == features.device
    if not fits or len({product_dtype(x) for x in (features, weight, given.x)}) > 1:
        return "features of another kind on the edges"
    is_narrow = 0 < depth <= 4 * width and 2 * depth * given.num_targets <= width * given.num_edges
    return None if is_narrow else "wide features on the edges"


@cache
def _feature_formulas(dtype: torch.dtype) -> tuple[Formula, Formula]:
    """Each edge's features times its target's row, summed; and times its shares, at the target."""
    product = operand(0) * operand(1)
    return (
        Formula(product, (Place.EDGE, Place.TARGET), Place.EDGE, dtype=dtype, row=(-1, 1)),
        Formula(product, (Place.EDGE, Place.EDGE), Place.TARGET, dtype=dtype),
    )


def _attended_with_features(
    layer: Any, queries: Tensor, values: Tensor, features: Tensor, scores: Tensor, edges: Edges
) -> Tensor:
    """``lin_edge`` is linear, so it runs on the nodes: before the scores, and after the sum."""
    dtype, weight = scores.dtype, layer.lin_edge.weight
    score, total = _feature_formulas(dtype)
    if torch.is_grad_enabled():
        # PyTorch keeps either only for the other's gradient, and under autocast it keeps a copy.
        is_cast = product_dtype(features) is not features.dtype
        features = features.to(product_dtype(features), copy=is_cast or not weight.requires_grad)
        weight = weight.clone()
    features, weight = features.unsqueeze(1), weight.view(layer.heads, layer.out_channels, -1)
    # A NaN in the query of a node without edges would reach the gradient of the weight.
    queries = queries.masked_fill((edges.degrees() == 0).view(-1, 1, 1), 0)
    probes = (queries.transpose(0, 1) @ weight).transpose(0, 1)
    scores = scores + score(edges, features, probes).squeeze(2)
    shares = _shares(layer, scores / math.sqrt(layer.out_channels), edges)
    sums = total(edges, features, shares.unsqueeze(2))
    out = sum_messages(values.to(dtype), shares, *edges, False)
    return out + (sums.transpose(0, 1) @ weight.mT).transpose(0, 1)


_SOFTMAX = "softmax", "F.dropout", "torch_geometric.utils._softmax:scatter"
_GAT = *_SOFTMAX, "F.leaky_relu", "remove_self_loops", "add_self_loops"
_UPDATES_EDGES = "edge_updater", "edge_update"
KINDS = (
    Kind(nn.GATConv, _gat, _GAT, _UPDATES_EDGES),
    Kind(nn.GATv2Conv, _gatv2, _GAT, _UPDATES_EDGES),
    Kind(nn.TransformerConv, _transformer, _SOFTMAX),
)
