"""Sums over neighbours that keep no grouping for the backward pass, which groups the ids again.

PyTorch keeps only the ids. A grouping for each layer would take more memory than fusing saves.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...._core.autograd import EagerFunction
from ...._core.torch_private import hidden_from_dynamo
from ...._ops.aggregate import sum_messages
from ...._ops.edges import Edges, accumulator_of
from ...semantics import in_plain_eager_mode
from .grouping import degree_weights, layer_edges, offsets_of


@dataclass
class _Reversal:
    """The reversed edges, from the backward pass of the last hop until that of the first."""

    edges: Edges | None = None


class Hops:
    """``hops(x)`` sums ``weight * x`` at each edge's source into its target, as often as asked.

    Args:
        ends: the sources and targets that the backward pass groups.
        weight: a constant for each edge.
    """

    def __init__(
        self,
        edges: Edges,
        ends: tuple[Tensor, ...],
        weight: Tensor | None = None,
        mean: bool = False,
    ) -> None:
        self.edges, self.ends, self.weight, self.mean = edges, ends, weight, mean
        self.reversal: _Reversal | None = None

    def __call__(self, x: Tensor, own_scale: Tensor | None = None) -> Tensor:
        """``own_scale``, a constant of the dtype of ``x``, adds that multiple of ``x`` itself."""
        if self.weight is not None and self.weight.dtype is not x.dtype:
            dtype = torch.promote_types(x.dtype, self.weight.dtype)
            x, self.weight = x.to(dtype), self.weight.to(dtype)
        return self._recorded(x, own_scale)

    def in_backward(self, x: Tensor, own_scale: Tensor | None = None) -> Tensor:
        """The same for a backward pass, which may run under a transform. It keeps the dtype."""
        return (self._recorded if in_plain_eager_mode() else self.run)(x, own_scale)

    def _recorded(self, x: Tensor, own_scale: Tensor | None) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Hop.apply(x, own_scale, self)
        return self.run(x, own_scale)

    def run(self, x: Tensor, own_scale: Tensor | None) -> Tensor:
        out = sum_messages(x, self.weight, *self.edges, self.mean)
        return out if own_scale is None else out.addcmul_(x, own_scale)


def mean_weights(
    ends: tuple[Tensor, ...], offsets: Tensor, weight: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The weights of the sum that equals a mean."""
    shares = degree_weights(ends[0], ends[1], offsets, False, accumulator_of(dtype))
    return shares if weight is None else shares.mul_(weight)


class _Hop(EagerFunction):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, own_scale: Tensor | None, hops: Hops) -> Tensor:
        offsets = offsets_of(hops.edges).clone() if hops.mean else None
        ctx.save_for_backward(*hops.ends, hops.weight, offsets, own_scale)
        is_first = hops.reversal is None
        if is_first:
            hops.reversal = _Reversal()
        ctx.state = hops.reversal, is_first, hops.edges.num_targets, hops.edges.num_sources
        return hops.run(x, own_scale)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        sources, targets, weight, offsets, own_scale = ctx.saved_tensors
        reversal, is_first, num_targets, num_sources = ctx.state
        if offsets is not None:
            weight = mean_weights((sources, targets), offsets, weight, grad.dtype)
        edges = reversal.edges or layer_edges(
            targets, sources, num_targets, num_sources, strict=False
        )
        reversal.edges = None if is_first else edges
        return Hops(edges, (targets, sources), weight).in_backward(grad, own_scale), None, None
