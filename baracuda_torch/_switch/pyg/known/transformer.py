"""TransformerConv, with features on the edges or without."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch_geometric import nn

from ...._core import nodes
from ...._core.autograd import EagerFunction
from ...._core.torch_private import hidden_from_dynamo
from ...._messages.program import Place
from ...._messages.terms import operand
from ...._ops.aggregate import dot_ends
from ...._ops.edges import Edges
from ...._ops.formula import Formula
from ..attempts import Outcome
from .arguments import Inputs, Kind, Size, State, product_dtype
from .attending import Dot, attended, softmax
from .attention import SOFTMAX_HELPERS, drop_of, edges_of, joined, summed_dtype, why_not


def _size(state: State, given: Inputs) -> Size:
    kind = "attention" if state["edge_dim"] is None else "attention with features"
    return kind, state["heads"] * state["out_channels"]


def _transformer(layer: Any, given: Inputs, features: Any, weights: Any) -> Outcome:
    shape = -1, layer.heads, layer.out_channels
    has_features = features is not None or layer.lin_edge is not None
    if has_features and (reason := _why_not_features(layer, given, features)):
        return reason
    if reason := why_not(layer, given, weights):
        return reason
    queries = layer.lin_query(given.own).view(shape)
    keys, values = layer.lin_key(given.x).view(shape), layer.lin_value(given.x).view(shape)
    edges, dtype = (
        edges_of(given, given.edge_index, False, keys, values),
        summed_dtype(keys.dtype, keys),
    )
    if dtype is not keys.dtype:
        queries, keys, values = queries.to(dtype), keys.to(dtype), values.to(dtype)
    if features is None:
        out = attended(values, edges, drop_of(layer), Dot(layer.out_channels**-0.5), keys, queries)
    else:
        out = _attended_with_features(layer, queries, keys, values, features, edges)
    vars(layer)["_alpha"] = None
    out = joined(layer, out)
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


def _by_heads(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


class _ByHeads(EagerFunction):
    """Each head of each row times that head's matrix.

    A node without edges must not bring a NaN to the gradient of the weight. If the product
    ``feeds_edges`` it would come from ``x``, and otherwise from the result's gradient.
    """

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, weight: Tensor, edgeless: Tensor, feeds_edges: bool) -> Tensor:
        (wants_x, wants_weight), ctx.feeds_edges = ctx.needs_input_grad[:2], feeds_edges
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None, edgeless)
        return _by_heads(x, weight)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, edgeless = ctx.saved_tensors
        by_x = None if weight is None else _by_heads(grad, weight.mT.to(grad.dtype))
        if x is None:
            return by_x, None, None, None
        if ctx.feeds_edges:
            x = x.masked_fill(edgeless, 0)
        else:
            grad = grad.masked_fill(edgeless, 0)
        # cuBLAS gives each matrix of a batch to one block, however long its sums are. It splits
        # those of one product, so this makes all pairs of heads.
        rows, heads = x.shape[:2]
        pairs = x.reshape(rows, -1).t().to(grad.dtype) @ grad.reshape(rows, -1)
        by_weight = pairs.view(*x.shape[1:], heads, -1).diagonal(0, 0, 2).permute(2, 0, 1)
        return by_x, by_weight, None, None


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
    edgeless = (edges.degrees() == 0).view(-1, 1, 1)
    probes = _ByHeads.apply(queries, weight, edgeless, True)
    scores = dot_ends(keys, queries, edges) + score(edges, features, probes).squeeze(2)
    shares = softmax(scores * layer.out_channels**-0.5, edges)
    shares = dropout(shares, drop) if (drop := drop_of(layer)) else shares
    totals = total(edges, features, shares.unsqueeze(2))
    out = nodes.weighted_sum(values, shares, *edges)
    return out + _ByHeads.apply(totals, weight.mT, edgeless, False)


KINDS = (Kind(nn.TransformerConv, _size, _transformer, SOFTMAX_HELPERS),)
