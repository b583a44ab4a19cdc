"""GAT, GATv2 and TransformerConv: the scores, their softmax and the sum share one grouping."""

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
from .arguments import Footprint, Inputs, Kind, Outcome, is_autocast, product_dtype, sums
from .attending import Additive, Dot, Dynamic, attended, softmax
from .native import layer_edges

_GATHERS_AND_TABLES = {nn.GATConv: (1, 0), nn.GATv2Conv: (3, 4), nn.TransformerConv: (3, 3)}
_EDGE_BYTES = 40
_KIND_BY_LOOPS = "attention", "attention with loops"  # rows of the thresholds


def _why_not(layer: Any, given: Inputs, kind: str, weights: Any, size: Any = None) -> str | None:
    if weights is not None or not sums(layer):
        return "attention weights are asked for, or another aggregation"
    if not 0 <= layer.dropout <= 1:
        return "a dropout that is no probability"
    if layer.node_dim or type(vars(layer).get("negative_slope", 0)) not in (int, float):
        return "another node_dim, or a slope that is no number"
    gathers, tables = _GATHERS_AND_TABLES[type(layer)]
    if is_autocast(given.x) and given.x.itemsize > 2:  # Its rows then have 16 bits, and ours 32.
        gathers, tables = gathers / 2, tables + 1
    elif given.x.itemsize == 2:  # Some of our tables have 32 bits.
        tables = 2 * tables + 2 * is_autocast(given.x)
    # We keep both groupings, and its softmax keeps three more numbers for each score than ours.
    edge_bytes = _EDGE_BYTES - 3 * layer.heads * given.x.itemsize
    footprint = Footprint(gathers, tables, kind == _KIND_BY_LOOPS[True], edge_bytes)
    return given.why_not(kind, layer.heads * layer.out_channels, footprint, size)


def _edges(layer: Any, given: Inputs, loops: bool, *tables: Tensor) -> Edges:
    """The edges, grouped by source too if one of ``tables`` gets a gradient."""
    edge_index, sizes = given.edge_index, (given.num_sources, given.num_targets)
    if loops and _drop(layer):
        # Dropout draws a number for each edge, so the given loops must go. That takes a wait.
        nodes = torch.arange(min(sizes), device=edge_index.device).expand(2, -1)
        edge_index = torch.cat([edge_index[:, edge_index[0] != edge_index[1]], nodes], 1)
        loops = False
    records = torch.is_grad_enabled() and any(x.requires_grad for x in tables)
    sources, targets = edge_index.unbind()
    return layer_edges(sources, targets, *sizes, loops, records)


def _drop(layer: Any) -> float:
    return layer.dropout if layer.training else 0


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
    if reason := _why_not(layer, given, _KIND_BY_LOOPS[loops], weights, size):
        return reason
    residual = None if layer.res is None else layer.res(given.own)
    if (linear := layer.lin) is None:
        x, own = layer.lin_src(given.x).view(shape), layer.lin_dst(given.own).view(shape)
    else:
        x = linear(given.x).view(shape)
        own = linear(given.own).view(shape) if given.is_pair else x
    a, b = (x * layer.att_src).sum(-1), (own * layer.att_dst).sum(-1)
    edges, x = _edges(layer, given, loops, a, b), x if x.dtype is a.dtype else x.to(a.dtype)
    out = attended(x, edges, _drop(layer), Additive(layer.negative_slope), a, b)
    return (_joined(layer, out, residual, layer.bias),)


def _gatv2(layer: Any, given: Inputs, features: Any, weights: Any) -> Outcome:
    loops, att = bool(layer.add_self_loops), layer.att
    row = layer.heads, layer.out_channels
    if features is not None:
        return "features on the edges"
    if att.shape != (1, *row) or att.device != given.x.device:
        return "a parameter of another shape"
    if reason := _why_not(layer, given, _KIND_BY_LOOPS[loops], weights):
        return reason
    residual = None if layer.res is None else layer.res(given.own)
    x = layer.lin_l(given.x).view(-1, *row)
    dtype = _summed_dtype(torch.promote_types(x.dtype, att.dtype), x)
    own = x = x.to(dtype)
    if given.is_pair or not layer.share_weights:
        own = layer.lin_r(given.own).view(-1, *row).to(dtype)
    edges, scorer = _edges(layer, given, loops, x, own, att), Dynamic(layer.negative_slope)
    out = attended(x, edges, _drop(layer), scorer, x, own, att.to(dtype))
    return (_joined(layer, out, residual, layer.bias),)


def _transformer(layer: Any, given: Inputs, features: Any, weights: Any) -> Outcome:
    shape = -1, layer.heads, layer.out_channels
    has_features = features is not None or layer.lin_edge is not None
    if has_features and (reason := _why_not_features(layer, given, features)):
        return reason
    kind = "attention with features" if has_features else "attention"
    if reason := _why_not(layer, given, kind, weights):
        return reason
    queries = layer.lin_query(given.own).view(shape)
    keys, values = layer.lin_key(given.x).view(shape), layer.lin_value(given.x).view(shape)
    edges, dtype = _edges(layer, given, False, keys, values), _summed_dtype(keys.dtype, keys)
    if dtype is not keys.dtype:
        queries, keys, values = queries.to(dtype), keys.to(dtype), values.to(dtype)
    if features is None:
        out = attended(values, edges, _drop(layer), Dot(layer.out_channels**-0.5), keys, queries)
    else:
        out = _attended_with_features(layer, queries, keys, values, features, edges)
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
    layer: Any, queries: Tensor, keys: Tensor, values: Tensor, features: Tensor, edges: Edges
) -> Tensor:
    """``lin_edge`` is linear, so it runs on the nodes: before the scores, and after the sum."""
    weight, (score, total) = layer.lin_edge.weight, _feature_formulas(keys.dtype)
    if torch.is_grad_enabled():
        # PyTorch keeps either only for the other's gradient, and under autocast it keeps a copy.
        is_cast = product_dtype(features) is not features.dtype
        features = features.to(product_dtype(features), copy=is_cast or not weight.requires_grad)
        weight = weight.clone()
    features, weight = features.unsqueeze(1), weight.view(layer.heads, layer.out_channels, -1)
    # A NaN in the query of a node without edges would reach the gradient of the weight.
    queries = queries.masked_fill((edges.degrees() == 0).view(-1, 1, 1), 0)
    probes = (queries.transpose(0, 1) @ weight).transpose(0, 1)
    scores = dot_ends(keys, queries, edges) + score(edges, features, probes).squeeze(2)
    shares = softmax(scores * layer.out_channels**-0.5, edges)
    shares = dropout(shares, layer.dropout, layer.training)
    totals = total(edges, features, shares.unsqueeze(2))
    out = sum_messages(values, shares, *edges, False)
    return out + (totals.transpose(0, 1) @ weight.mT).transpose(0, 1)


_SOFTMAX = "softmax", "F.dropout", "torch_geometric.utils._softmax:scatter"
_GAT = *_SOFTMAX, "F.leaky_relu", "remove_self_loops", "add_self_loops"
_UPDATES_EDGES = "edge_updater", "edge_update"
KINDS = (
    Kind(nn.GATConv, _gat, _GAT, _UPDATES_EDGES),
    Kind(nn.GATv2Conv, _gatv2, _GAT, _UPDATES_EDGES),
    Kind(nn.TransformerConv, _transformer, _SOFTMAX),
)
