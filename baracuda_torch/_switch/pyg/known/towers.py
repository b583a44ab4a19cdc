"""PNA's layer, with all its towers in one matrix product and not in a Python loop."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import ModuleList, Sequential
from torch.nn.functional import linear
from torch_geometric import nn

from ..attempts import Outcome
from .arguments import Inputs, Kind, Size, State


def _size(state: State, given: Inputs) -> Size:
    return "towers", state["towers"] * state["F_in"]


def _pna(layer: Any, given: Inputs, features: Any) -> Outcome:
    x, towers, width = given.x, layer.towers, layer.F_in
    copies = towers if layer.divide_input else 1  # Otherwise every tower reads the same row.
    if given.is_pair or x.shape[1] != copies * width:
        return "features of another kind"
    if not (features is None if layer.edge_dim is None else given.is_for_each_edge(features, 2)):
        return "features of another kind"
    before, after = _linears(layer.pre_nns, towers), _linears(layer.post_nns, towers)
    if not (before and after):
        return "towers of several layers"
    if not given.is_small():  # Its traced message may then gain more.
        return "a large graph"
    if reason := given.why_not(towers * width, None):
        return reason
    sources, targets = given.edge_index.unbind()
    x = x.flatten().view(-1, copies, width)  # Through one dim, any gradient becomes contiguous.
    parts = [x.index_select(0, targets), x.index_select(0, sources)]
    if features is not None:
        parts.append(layer.edge_encoder(features).unsqueeze(1).expand(-1, copies, -1))
    messages = _side_by_side(before, torch.cat(parts, -1))
    out = layer.aggregate(messages, index=targets, ptr=None, dim_size=given.num_targets)
    out = _side_by_side(after, torch.cat([x.expand(-1, towers, -1), out], -1))
    return (layer.lin(out.flatten(1)),)


def _linears(networks: Any, towers: int) -> list[nn.Linear] | None:
    """Each tower's network, if all are single linear maps of one kind."""
    if type(networks) is not ModuleList or len(networks) != towers:
        return None
    if any(type(network) is not Sequential or len(network) != 1 for network in networks):
        return None
    linears: list[Any] = [part for network in networks for part in network.children()]
    if any(type(part) is not nn.Linear or part.bias is None for part in linears):
        return None
    kinds = {(part.weight.shape, part.weight.dtype, part.bias.dtype) for part in linears}
    return linears if len(kinds) == 1 else None


def _side_by_side(linears: list[nn.Linear], rows: Tensor) -> Tensor:
    """From ``[rows, towers or 1, inputs]`` to ``[rows, towers, outputs]``."""
    towers = len(linears)
    weight = torch.cat([part.weight for part in linears])
    bias = torch.cat([part.bias for part in linears])
    if rows.shape[1] == 1:
        return linear(rows.squeeze(1), weight, bias).unflatten(1, (towers, -1))
    weights = weight.unflatten(0, (towers, -1)).mT
    out = torch.baddbmm(bias.view(towers, 1, -1), rows.transpose(0, 1), weights)
    return out.transpose(0, 1).contiguous()


KINDS = (Kind(nn.PNAConv, _size, _pna, ("torch.nn:Sequential.forward",), opaque="aggr_module"),)
