"""What a plan calls in place of PyTorch's chains of gathers, products and sums."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from ..._core import nodes
from ..._core.ids import IdRule
from ..._core.torch_private import hidden_from_dynamo
from ..._ops.aggregate import sum_messages
from ..._ops.direct_graph import spoil_hopeless
from ..._ops.edges import Edges, accumulator_of, group_edges, with_trailing_dims
from ..._ops.segment import segment_sum
from ..._ops.segment_softmax import segment_softmax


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
        backwards = group_edges(targets, sources, *ctx.sizes, IdRule.STRICT, IdRule.STRICT)
        return sum_messages(grad, weight, *backwards, False), None, None, None, None, None


def weighted_sum(
    x: Tensor, weight: Tensor | None, edges: Edges, sources: Tensor, targets: Tensor, mean: bool
) -> Tensor:
    """``aggregate``, on ``edges`` that were just made from these ``sources`` and ``targets``."""
    is_trained = weight is not None and weight.requires_grad
    if nodes.hop and (weight is None or weight.dtype is x.dtype):  # These cost less host time.
        if is_trained and not mean:
            return nodes.weighted_sum(x, weight, *edges)
        if not is_trained and x.dim() == 2 and (weight is None or weight.dim() == 1):
            graph = sources, targets, edges.by_target, edges.num_targets
            return nodes.hop(x, weight, None, *graph, mean, True, None, True)[0]
    if (
        is_trained
        or edges.by_source is not None
        or not (x.requires_grad and torch.is_grad_enabled())
    ):
        return sum_messages(x, weight, *edges, mean)
    return _SumWithoutKeptGrouping.apply(x, weight, edges, sources, targets, mean)


def softmax_at_targets(scores: Tensor, edges: Edges) -> Tensor:
    """With NaN, as PyTorch Geometric has, where all of a target's scores are -inf."""
    scores = scores.clone()
    spoil_hopeless(scores, edges)
    return segment_softmax(scores, edges.segments())


def linear_of_read_rows(x: Tensor, weight: Tensor, bias: Tensor | None, unread: Tensor) -> Tensor:
    """The rows that are ``unread`` may hold anything, and so may theirs in the result."""
    if nodes.linear and x.dim() == 2 and not torch.is_autocast_enabled(x.device.type):
        return nodes.linear(x, weight, bias, unread)
    return functional.linear(without_rows(x, unread), weight, bias)


def is_unread(ids: Tensor, count: int) -> Tensor:
    """For each of ``count`` rows, as a column, whether no edge reads it. No id is skipped."""
    return ids.new_ones(count, 1, dtype=torch.bool).index_fill_(0, ids.long(), False)


def is_unread_or_skipped(ids: Tensor, count: int, segments_of: Any = None) -> Tensor:
    """The same for the ids of a ``Graph``."""
    ones = ids.new_ones((), dtype=torch.float32).expand(ids.shape)
    return segment_sum(ones, segments_of(ids) if segments_of else ids, count).unsqueeze(1) == 0


def without_rows(table: Tensor, dropped: Tensor) -> Tensor:
    return table.masked_fill(dropped if table.dim() == 2 else with_trailing_dims(dropped, table), 0)
