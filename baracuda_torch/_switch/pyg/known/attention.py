"""What GAT, GATv2 and TransformerConv share. All steps of one of them use one grouping."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn

from ...._ops.direct_graph import layer_edges
from ...._ops.edges import Edges
from .arguments import Footprint, Inputs, is_autocast, sums

SOFTMAX_HELPERS = "softmax", "F.dropout", "torch_geometric.utils._softmax:scatter"

_GATHERS_AND_TABLES = {nn.GATConv: (1, 0), nn.GATv2Conv: (3, 4), nn.TransformerConv: (3, 3)}
_EDGE_BYTES = 40


def why_not(
    layer: Any,
    given: Inputs,
    weights: Any,
    loops: bool = False,
    size: Any = None,
    rows: tuple[float, float] | None = None,
) -> str | None:
    """``rows`` are the gathers and tables of its ``Footprint``, if not the usual ones."""
    if weights is not None or not sums(layer):
        return "attention weights are asked for, or another aggregation"
    if not 0 <= layer.dropout <= 1:
        return "a dropout that is no probability"
    if layer.node_dim or type(vars(layer).get("negative_slope", 0)) not in (int, float):
        return "another node_dim, or a slope that is no number"
    gathers, tables = rows or _GATHERS_AND_TABLES[type(layer)]
    if is_autocast(given.x) and given.x.itemsize > 2:  # Its rows then have 16 bits, and ours 32.
        gathers, tables = gathers / 2, tables + 1
    elif given.x.itemsize == 2:  # Some of our tables have 32 bits.
        tables = 2 * tables + 2 * is_autocast(given.x)
    # We keep both groupings, and its softmax keeps three more numbers for each score than ours.
    edge_bytes = _EDGE_BYTES - 3 * layer.heads * given.x.itemsize
    footprint = Footprint(gathers, tables, loops, edge_bytes)
    return given.why_not(layer.heads * layer.out_channels, footprint, size)


def edges_of(given: Inputs, edge_index: Tensor, loops: bool, *tables: Tensor) -> Edges:
    """The edges, grouped by source too if one of ``tables`` gets a gradient."""
    records = torch.is_grad_enabled() and any(x.requires_grad for x in tables)
    sources, targets = edge_index.unbind()
    return layer_edges(sources, targets, given.num_sources, given.num_targets, loops, records)


def drop_of(layer: Any) -> float:
    return layer.dropout if layer.training else 0


def joined(layer: Any, out: Tensor, *terms: Tensor | None) -> Tensor:
    """The heads side by side or averaged, plus those of ``terms`` that are there."""
    out = out.view(-1, layer.heads * layer.out_channels) if layer.concat else out.mean(1)
    for term in terms:
        if term is not None:
            out = out + term
    return out


def summed_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """On a GPU, autocast gives sums in float32."""
    widens = like.is_cuda and is_autocast(like)
    return torch.promote_types(dtype, torch.float32) if widens else dtype
