"""The layers that weight each edge as GCN does: GCN, LightGCN's layer, APPNP, TAG and SG."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn

from ...._ops.aggregate import sum_messages
from ...._ops.direct_graph import layer_edges, normalised_edges
from ...._ops.edges import Edges
from ..attempts import Outcome
from .arguments import Footprint, Inputs, Kind, Size, State, inputs_of, sums
from .hops import Hops


def _size(state: State, given: Inputs, row: int | None = None) -> Size:
    row = given.width if row is None else row
    normalises = state.get("normalize", True) and state.get("_cached_edge_index") is None
    return ("normalised", row) if normalises else given.hop_size(row)


def _gcn_size(state: State, given: Inputs) -> Size:
    return _size(state, given, state["out_channels"])


def _why_not(
    layer: Any, given: Inputs, weight: Any, row: int, normalises: bool, loops: bool
) -> str | None:
    if given.is_pair or not sums(layer):
        return "a pair of tensors, or another aggregation"
    is_weighted = weight is not None or normalises
    footprint = Footprint(2 if is_weighted else 1, 1 if loops else 1.5, loops)
    return given.why_not_weights(weight) or given.why_not(row, footprint)


def _cached(layer: Any, given: Inputs, weight: Any) -> tuple[Any, Any, bool]:
    """The inputs and weights to use, or a reason in place of the first; and if to normalise."""
    if not layer.normalize:
        return given, weight, False
    if (cache := layer._cached_edge_index) is None:
        return "its cache is still to be filled" if layer.cached else given, weight, True
    cached = given if given.is_pair else inputs_of(given.x, cache[0])
    reason = cached if isinstance(cached, str) else cached.why_not_plain()
    return reason or cached, cache[1], False


def _hops(
    given: Inputs, weight: Tensor | None, normalises: bool, loops: bool, loop_weight: float = 1.0
) -> Hops:
    count, (sources, targets) = given.num_sources, given.edge_index.unbind()
    if not normalises:
        return Hops(sources, targets, count, weight)
    if weight is None:
        *ends, by_target, weight = normalised_edges(sources, targets, count, loops, given.x.dtype)
    else:
        edges = layer_edges(sources, targets, count, count, loops)
        if loops:
            weight = _with_loops(sources, targets, weight, count, loop_weight)
        ends, by_target, weight = [*edges[:2]], edges.by_target, _normalised(weight, edges)
    if loops:  # PyTorch Geometric then keeps a copy of the ids, so the caller may overwrite them.
        sources, targets = ends
    return Hops(sources, targets, count, weight, False, by_target)


def _with_loops(
    sources: Tensor, targets: Tensor, weight: Tensor, count: int, default: float
) -> Tensor:
    """A node's loop has the weight of the last one that it was given, or else the default."""
    numbers = torch.arange(len(weight), device=weight.device).masked_fill_(sources != targets, -1)
    # A loop's id may be negative, and then counts from the end.
    last = sources.new_full((count,), -1).scatter_reduce_(0, sources % count, numbers, "amax")
    return torch.cat([weight, weight[last].masked_fill_(last < 0, default)])


def _normalised(weight: Tensor, edges: Edges) -> Tensor:
    scales = sum_messages(weight.new_ones(edges.num_sources), weight, *edges, False).pow_(-0.5)
    scales.masked_fill_(scales == torch.inf, 0)
    # In this order, since the product of two scales alone could overflow.
    return scales[edges.sources].mul_(weight).mul_(scales[edges.targets])


def _gcn(layer: Any, given: Inputs, weight: Any) -> Outcome:
    given, weight, normalises = _cached(layer, given, weight)
    if type(given) is str:
        return given
    loops = normalises and bool(layer.add_self_loops)
    if reason := _why_not(layer, given, weight, layer.out_channels, normalises, loops):
        return reason
    hops = _hops(given, weight, normalises, loops, 2.0 if layer.improved else 1.0)
    out, bias = hops(layer.lin(given.x)), layer.bias
    return (out if bias is None else out + bias,)


def _light(layer: Any, given: Inputs, weight: Any) -> Outcome:
    if reason := _why_not(layer, given, weight, given.width, layer.normalize, False):
        return reason
    hops = _hops(given, weight, layer.normalize, False)
    return (hops(given.x),)


def _appnp(layer: Any, given: Inputs, weight: Any) -> Outcome:
    if layer.dropout > 0 and layer.training:
        return "dropout of edges"
    given, weight, normalises = _cached(layer, given, weight)
    if type(given) is str:
        return given
    loops = normalises and bool(layer.add_self_loops)
    if reason := _why_not(layer, given, weight, given.width, normalises, loops):
        return reason
    hops, x, alpha = _hops(given, weight, normalises, loops).for_many(), given.x, layer.alpha
    for _ in range(layer.K):
        x = hops(x)
        if type(alpha) is float:
            x = x.mul_(1 - alpha).add_(given.x, alpha=alpha)
        else:
            x = x * (1 - alpha) + alpha * given.x
    return (x,)


def _tag(layer: Any, given: Inputs, weight: Any) -> Outcome:
    if reason := _why_not(layer, given, weight, given.width, layer.normalize, False):
        return reason
    hops = _hops(given, weight, layer.normalize, False).for_many()
    x, (first, *others) = given.x, layer.lins
    out, bias = first(x), layer.bias
    for linear in others:
        x = hops(x)
        out = out + linear.forward(x)
    return (out if bias is None else out + bias,)


def _simplified(layer: Any, given: Inputs, weight: Any) -> Outcome:
    if layer._cached_x is not None:
        return "its result is cached"
    loops = bool(layer.add_self_loops)
    if reason := _why_not(layer, given, weight, given.width, True, loops):
        return reason
    hops, x = _hops(given, weight, True, loops).for_many(), given.x
    for _ in range(layer.K):
        x = hops(x)
        if layer.cached:
            layer._cached_x = x
    return (layer.lin(x),)


_GCN = nn.GCNConv.__module__
_NORM = "gcn_norm", f"{_GCN}:add_remaining_self_loops", f"{_GCN}:scatter"
KINDS = (
    Kind(nn.GCNConv, _gcn_size, _gcn, _NORM),
    Kind(nn.LGConv, _size, _light, _NORM),
    Kind(nn.APPNP, _size, _appnp, _NORM),
    Kind(nn.TAGConv, _size, _tag, _NORM),
    Kind(nn.SGConv, _size, _simplified, _NORM),
)
