"""The layers that sum or average their neighbours' rows as they are: SAGE, GraphConv and GIN."""

from typing import Any

from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric import nn

from ...._core import nodes
from ..attempts import Outcome
from .arguments import Footprint, Inputs, Kind, Size, State, sums
from .hops import Hops

# We may copy a table to align its rows. For a mean, PyTorch Geometric makes one more too.
_SUM, _MEAN = Footprint(1, 1), Footprint(1, 0)


def _size(state: State, given: Inputs) -> Size:
    return given.hop_size(given.width)


def _why_not(layer: Any, given: Inputs, size: Any) -> str | None:
    return given.why_not(given.width, _SUM if sums(layer) else _MEAN, size)


def _hop(layer: Any, given: Inputs, x: Tensor, eps: Tensor | None = None) -> Tensor:
    """``eps`` adds ``(1 + eps) * x``."""
    sources, targets = given.edge_index.unbind()
    mean = not sums(layer)
    return nodes.hop(
        x, None, eps, sources, targets, None, given.num_targets, mean, True, None, True
    )[0]


def _sage(layer: Any, given: Inputs, size: Any) -> Outcome:
    x = given.x
    if reason := _why_not(layer, given, size):
        return reason
    if layer.project and hasattr(layer, "lin"):
        x = layer.lin(x).relu()
    out = layer.lin_l(_hop(layer, given, x))
    if layer.root_weight:
        out = out + layer.lin_r(given.own)
    return (normalize(out, p=2.0, dim=-1) if layer.normalize else out,)


def _graph_conv(layer: Any, given: Inputs, weight: Any, size: Any) -> Outcome:
    if reason := given.why_not_weights(weight) or _why_not(layer, given, size):
        return reason
    sources, targets = given.edge_index.unbind()
    out = Hops(sources, targets, given.num_targets, weight, not sums(layer))(given.x)
    return (layer.lin_rel(out) + layer.lin_root(given.own),)


def _gin(layer: Any, given: Inputs, size: Any) -> Outcome:
    x = given.x
    if reason := _why_not(layer, given, size):
        return reason
    if adds_own(eps := layer.eps, given):
        return (layer.nn(_hop(layer, given, x, eps)),)
    return (layer.nn(_hop(layer, given, x) + (1 + eps) * given.own),)


def adds_own(eps: Any, given: Inputs) -> bool:
    """Whether our kernel can add ``(1 + eps) * own`` to a sum of the dtype of ``x``."""
    x = given.x
    if type(eps) is not Tensor or eps.requires_grad or given.own is not x:
        return False
    return eps.dtype is x.dtype and eps.shape == (1,) and eps.device == x.device


KINDS = (
    Kind(nn.SAGEConv, _size, _sage, ("F.normalize",)),
    Kind(nn.GraphConv, _size, _graph_conv),
    Kind(nn.GINConv, _size, _gin),
)
