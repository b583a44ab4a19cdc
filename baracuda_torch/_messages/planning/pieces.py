"""What a plan calls in place of PyTorch's chains of gathers, products and sums."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._core.torch_private import hidden_from_dynamo
from ..._ops.aggregate import sum_messages
from ..._ops.edges import Edges, accumulator_of, group_edges, with_trailing_dims
from ..._ops.segment import segment_sum
from ..._ops.segment_softmax import segment_softmax

_STRICT = 1  # An id out of range is refused, as PyTorch refuses it.


def grouped(
    sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, both_ways: bool = False
) -> Edges:
    edges = group_edges(sources, targets, num_sources, num_targets, _STRICT, _STRICT)
    return edges._replace(by_source=edges.group_by_source()) if both_ways else edges


class _SumWithoutKeptGrouping(Function):
    """PyTorch keeps only the caller's ids for such a sum, so backward groups them again.

    A grouping for each of many hops would take more memory than fusing narrow rows saves.
    """

    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, edges: Edges, *rest: Any) -> Tensor:
        sources, targets, mean = rest
        ctx.save_for_backward(sources, targets, weight, edges.degrees() if mean else None)
        ctx.sizes = edges.num_targets, edges.num_sources
        return sum_messages(x, weight, *edges, mean)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        sources, targets, weight, degrees = ctx.saved_tensors
        if degrees is not None:
            shares = degrees.to(accumulator_of(grad.dtype)).reciprocal().index_select(0, targets)
            weight = shares if weight is None else weight * with_trailing_dims(shares, weight)
        return sum_messages(grad, weight, *grouped(targets, sources, *ctx.sizes), False), *[
            None
        ] * 5


def weighted_sum(
    x: Tensor, weight: Tensor | None, edges: Edges, sources: Tensor, targets: Tensor, mean: bool
) -> Tensor:
    """``aggregate``, on ``edges`` that were just made from these ``sources`` and ``targets``."""
    is_trained = weight is not None and weight.requires_grad
    if (
        is_trained
        or edges.by_source is not None
        or not (x.requires_grad and torch.is_grad_enabled())
    ):
        return sum_messages(x, weight, *edges, mean)
    return _SumWithoutKeptGrouping.apply(x, weight, edges, sources, targets, mean)


def softmax_at_targets(scores: Tensor, edges: Edges) -> Tensor:
    """With NaN, as PyTorch Geometric has, where all of a target's scores are -inf."""
    segments = edges.segments()
    shares = segment_softmax(scores, segments)
    totals = segment_sum(shares.detach(), segments)
    shares.data.add_((0 / totals).index_select(0, edges.targets))
    return shares


def is_read(ids: Tensor, count: int) -> Tensor:
    """For each of ``count`` rows, whether an edge reads it."""
    return segment_sum(ids.new_ones((), dtype=torch.float32).expand(ids.shape), ids, count) > 0


def only_rows(table: Tensor, kept: Tensor) -> Tensor:
    return table.where(with_trailing_dims(kept, table), 0)
