"""RGCN: one sum fills a table of nodes x relations, and one matrix product reads it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch_geometric
from torch import Tensor
from torch_geometric import nn

from ...._core.autograd import EagerFunction
from ...._core.ids import INT32_LIMIT
from ...._core.torch_private import hidden_from_dynamo
from ...._ops.direct_graph import layer_edges
from ...._ops.edges import sum_of
from ...semantics import known_to_be_bad
from ..attempts import Outcome
from .arguments import Inputs, Kind, Size, State, product_dtype, sums
from .hops import Hops

# A pass over the edges must take this many relations to be faster than PyTorch Geometric's loop.
_FEWEST_RELATIONS = 3
# The bytes of a pass beside its table: of the ids and their grouping, and for each row.
_EDGE_BYTES, _ROW_BYTES = 80, 8


class _Table(NamedTuple):
    """Its rows are those of the first target for each relation, then the second target's."""

    num_sources: int
    num_targets: int
    mean: bool
    span: int  # So many relations are taken in one pass.

    def passes(self, ids: Tensor, count: int) -> Iterator[tuple[slice, Hops]]:
        """``ids`` holds each edge's source, target and relation."""
        sources, targets, relations = ids.unbind()
        for first in range(0, count, self.span):
            span = min(self.span, count - first)
            rows = torch.add(relations, targets, alpha=span)
            if span < count:
                rows.sub_(first).masked_fill_((relations < first) | (relations >= first + span), -1)
            size = self.num_targets * span
            edges = layer_edges(sources, rows, self.num_sources, size, strict=False)
            del rows
            yield slice(first, first + span), Hops(*edges[:2], size, None, self.mean, edges[2])


def _shares(hops: Hops) -> Tensor:
    """For each edge that is not skipped, one over its target's degree."""
    offsets = hops.by_target.narrow(0, 3 * len(hops.targets), hops.num_targets + 1)
    return offsets.diff()[hops.targets].double().reciprocal_()


class _Convolution(EagerFunction):
    """The backward pass makes the table again, or it would lie in memory beside its gradient."""

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, weight: Tensor, ids: Tensor, table: _Table) -> Any:
        wants_x, wants_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None, ids)
        ctx.table, ctx.shape, out = table, weight.shape, None
        for part, hops in table.passes(ids, len(weight)):
            out = sum_of(out, hops(x).view(table.num_targets, -1) @ weight[part].flatten(0, 1))
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, ids = ctx.saved_tensors
        table, (count, width, _), x_grad, weight_grads = ctx.table, ctx.shape, None, []
        for part, hops in table.passes(ids, count):
            if x is not None:
                weight_grads.append(hops.in_backward(x).view(table.num_targets, -1).T @ grad)
            if weight is not None:
                shares = None
                if table.mean:
                    shares = _shares(hops).to(grad.dtype)
                back = Hops(hops.targets, hops.sources, table.num_sources, shares, strict=False)
                by_row = (grad @ weight[part].flatten(0, 1).T).view(-1, width)
                x_grad = sum_of(x_grad, back.in_backward(by_row))
                del by_row
        weight_grad = torch.cat(weight_grads).view(ctx.shape) if weight_grads else None
        return x_grad, weight_grad, None, None


def _span(layer: Any, given: Inputs, dtype: torch.dtype) -> int:
    """How many relations fit in the memory that PyTorch Geometric would take."""
    count, row = layer.num_relations, given.x.shape[1] * dtype.itemsize
    edges, targets = given.num_edges, given.num_targets
    # It works on one relation at a time, but keeps each one's sums and ids for the gradients.
    spare = targets * row + edges * row // count
    if torch.is_grad_enabled() and layer.weight.requires_grad:
        spare += count * targets * row + 16 * edges * given.x.requires_grad
    spare -= _EDGE_BYTES * edges + given.num_sources * row
    return min(spare // (targets * (row + _ROW_BYTES)), count)


def _size(state: State, given: Inputs) -> Size:
    return "relations", given.width


def _why_not(layer: Any, given: Inputs, relations: Any) -> str | None:
    x, weight = given.x, layer.weight
    if layer.num_relations < _FEWEST_RELATIONS:
        return "too few relations"
    if layer.num_blocks is not None or layer.node_dim:
        return "blocks, or another node_dim"
    # With pyg-lib it may take a mean over all relations, and without its heuristic skip bad ones.
    if torch_geometric.backend.use_segment_matmul is not None or (
        torch_geometric.typing.WITH_SEGMM and layer.num_bases is None
    ):
        return "segment_matmul may serve it"
    if type(relations) is not Tensor or relations.dtype is not torch.int64:
        return "relations of another kind"
    if relations.shape != (given.num_edges,) or {relations.device, weight.device} != {x.device}:
        return "relations of another kind"
    count = layer.num_relations if layer.num_bases is None else layer.num_bases
    fits = weight.shape == (count, x.shape[1], layer.out_channels)
    if not fits or product_dtype(x) is not product_dtype(weight):
        return "features that do not fit the weights"
    if known_to_be_bad(relations, layer.num_relations):
        return "an id out of range"
    return given.why_not(given.width, None)


def _rgcn(layer: Any, given: Inputs, relations: Any) -> Outcome:
    if reason := _why_not(layer, given, relations):
        return reason
    count, dtype = layer.num_relations, product_dtype(given.x)
    span = _span(layer, given, dtype)
    if span < _FEWEST_RELATIONS:
        return "its table would take more memory"
    span = math.ceil(count / math.ceil(count / span))  # Passes of one size take the least.
    sizes = given.num_sources, given.num_targets, count
    if relations.is_cuda:  # PyTorch's own check that the ids are in range, with no wait.
        for ids, size in zip((*given.edge_index, relations), sizes):
            ids.new_empty(size, dtype=torch.bool).index_select(0, ids)
    weight = layer.weight
    if layer.num_bases is not None:
        weight = (layer.comp @ weight.view(len(weight), -1)).view(count, *weight.shape[1:])
    # Copies, since PyTorch Geometric keeps none of these, and the caller may overwrite them.
    narrow = torch.int32 if max(sizes[0], sizes[1] * span + count) < INT32_LIMIT else torch.int64
    ids = torch.cat([given.edge_index, relations[None]]).to(narrow)
    table = _Table(*sizes[:2], not sums(layer), span)
    out = _Convolution.apply(given.x.to(dtype, copy=True), weight.to(dtype), ids, table)
    out = out.to(torch.promote_types(torch.get_default_dtype(), dtype))
    if (root := layer.root) is not None:
        out = out + given.own @ root
    return (out if layer.bias is None else out + layer.bias,)


KINDS = (Kind(nn.RGCNConv, _size, _rgcn, ("masked_edge_index", "scatter")),)
