"""GAT and GATv2.

With features on the edges, the scores are computed as PyTorch Geometric computes them. That suits a
small graph, whose time is the host's. A large one is left to the trace, which fuses them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch_geometric import nn
from torch_geometric.utils import scatter

from ...._ops.edges import Edges
from ..attempts import Outcome
from .arguments import Inputs, Kind, Size, State
from .attending import Additive, Dynamic, Given, attended
from .attention import SOFTMAX_HELPERS, drop_of, edges_of, joined, summed_dtype, why_not

# Past the first we gain nothing on narrow rows, and from the second on a trace gains more.
_MOST_EDGES, _TRACED_ELEMENTS = 2**18, 2**25
_FILLS = "mean", "add", "sum"
_ROWS_WITH_FEATURES = 1, 0  # Only the gathered values are spared.


def _size(state: State, given: Inputs) -> Size:
    kind = "attention with loops" if state["add_self_loops"] else "attention"
    return kind, state["heads"] * state["out_channels"]


def _why_not(
    layer: Any, given: Inputs, features: Any, weights: Any, size: Any = None
) -> str | None:
    loops = bool(layer.add_self_loops)
    if features is None:
        return why_not(layer, given, weights, loops, size)
    if layer.lin_edge is None or not given.is_for_each_edge(features, 2):
        return "features of another kind on the edges"
    fill, row = layer.fill_value, layer.heads * layer.out_channels
    is_plain_fill = type(fill) in (int, float) or (type(fill) is str and fill in _FILLS)
    if loops and (given.is_pair or not is_plain_fill):
        return "features of another kind on the loops"
    is_large = given.num_edges > _MOST_EDGES or given.num_edges * row >= _TRACED_ELEMENTS
    if is_large and not (given.x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return "features on the edges of a large graph"
    return why_not(layer, given, weights, loops, size, _ROWS_WITH_FEATURES)


def _edges(layer: Any, given: Inputs, features: Any, *tables: Tensor) -> tuple[Edges, Any]:
    """The edges and their features, both with the layer's loops."""
    edge_index, loops = given.edge_index, bool(layer.add_self_loops)
    count = min(given.num_sources, given.num_targets)
    if loops and drop_of(layer):
        # Dropout draws a number for each edge, so the given loops must go. That takes a wait.
        kept = (edge_index[0] != edge_index[1]).nonzero().view(-1)
        nodes = torch.arange(count, device=kept.device).expand(2, -1)
        edge_index = torch.cat([edge_index.index_select(1, kept), nodes], 1)
        edges = edges_of(given, edge_index, False, *tables)
        if features is not None:
            features = _with_loops(layer, features[kept], edge_index[1, : len(kept)], count)
        return edges, features
    edges = edges_of(given, edge_index, loops, *tables)
    if loops and features is not None:
        targets = edges.targets[: given.num_edges].long()
        features = features.masked_fill((targets < 0).unsqueeze(1), 0)
        features = _with_loops(layer, features, targets % (count + 1), count)
    return edges, features


def _with_loops(layer: Any, features: Tensor, targets: Tensor, count: int) -> Tensor:
    """An edge whose target is ``count`` is skipped."""
    if type(fill := layer.fill_value) is str:
        return torch.cat([features, scatter(features, targets, 0, count + 1, fill)[:count]])
    return torch.cat([features, features.new_full((count, features.shape[1]), fill)])


def _at_ends(a: Tensor, b: Tensor, edges: Edges) -> Tensor:
    """``a[source] + b[target]``. A skipped edge reads the first node, and takes no share."""
    sources, targets = edges.sources.clamp(min=0), edges.targets.clamp(min=0)
    return a.index_select(0, sources) + b.index_select(0, targets)


def _gat(layer: Any, given: Inputs, features: Any, size: Any, weights: Any) -> Outcome:
    if reason := _why_not(layer, given, features, weights, size):
        return reason
    shape, slope = (-1, layer.heads, layer.out_channels), layer.negative_slope
    residual = None if layer.res is None else layer.res(given.own)
    if (linear := layer.lin) is None:
        x, own = layer.lin_src(given.x).view(shape), layer.lin_dst(given.own).view(shape)
    else:
        x = linear(given.x).view(shape)
        own = linear(given.own).view(shape) if given.is_pair else x
    a, b = (x * layer.att_src).sum(-1), (own * layer.att_dst).sum(-1)
    edges, features = _edges(layer, given, features, a, b)
    if features is None:
        out = attended(x, edges, drop_of(layer), Additive(slope), a, b)
    else:
        scores = _at_ends(a, b, edges) + (
            layer.lin_edge(features).view(shape) * layer.att_edge
        ).sum(-1)
        out = attended(x, edges, drop_of(layer), Given(1), leaky_relu(scores, slope))
    return (joined(layer, out, residual, layer.bias),)


def _gatv2(layer: Any, given: Inputs, features: Any, weights: Any) -> Outcome:
    shape, slope, att = (-1, layer.heads, layer.out_channels), layer.negative_slope, layer.att
    if att.shape != (1, *shape[1:]) or att.device != given.x.device:
        return "a parameter of another shape"
    if reason := _why_not(layer, given, features, weights):
        return reason
    residual = None if layer.res is None else layer.res(given.own)
    own = x = layer.lin_l(given.x).view(shape)
    if given.is_pair or not layer.share_weights:
        own = layer.lin_r(given.own).view(shape)
    edges, features = _edges(layer, given, features, x, own, att)
    if features is None:
        dtype = summed_dtype(torch.promote_types(x.dtype, att.dtype), x)
        if dtype is not x.dtype:
            x, own = x.to(dtype), own.to(dtype)
        out = attended(x, edges, drop_of(layer), Dynamic(slope), x, own, att.to(dtype))
    else:
        rows = leaky_relu(_at_ends(x, own, edges) + layer.lin_edge(features).view(shape), slope)
        scores = (rows * att).sum(-1)
        del rows
        out = attended(x, edges, drop_of(layer), Given(1), scores)
    return (joined(layer, out, residual, layer.bias),)


_LOOPS = "torch_geometric.utils.loop"
_HELPERS = (
    *SOFTMAX_HELPERS,
    *("F.leaky_relu", "remove_self_loops", "add_self_loops"),
    *(f"{_LOOPS}:compute_loop_attr", f"{_LOOPS}:scatter"),
)
KINDS = (
    Kind(nn.GATConv, _size, _gat, _HELPERS, ("edge_updater", "edge_update")),
    Kind(nn.GATv2Conv, _size, _gatv2, _HELPERS, ("edge_updater", "edge_update")),
)
