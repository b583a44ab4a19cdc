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
from ...._ops.edges import accumulator_of
from ...semantics import in_plain_eager_mode
from . import native


@dataclass(slots=True)
class Hops:
    """``hops(x)`` sums ``weight * x`` at each edge's source into its target, as often as asked.

    Attributes:
        weight: a constant for each edge.
        by_target: the grouping, which the first hop makes if it is absent.
        strict: whether that refuses an id out of range, or skips it.
        by_source: holds the other grouping, from the last hop's backward pass to the first's.
    """

    sources: Tensor
    targets: Tensor
    num_targets: int
    weight: Tensor | None = None
    mean: bool = False
    by_target: Any = None
    strict: bool = True
    by_source: list[Tensor | None] | None = None

    def __call__(self, x: Tensor, eps: Tensor | None = None) -> Tensor:
        """``eps``, a constant of the dtype of ``x``, adds ``(1 + eps) * x``."""
        if self.weight is not None and self.weight.dtype is not x.dtype:
            dtype = torch.promote_types(x.dtype, self.weight.dtype)
            x, self.weight = x.to(dtype), self.weight.to(dtype)
        if x.requires_grad and torch.is_grad_enabled():
            return _Hop.apply(x, eps, self)
        return self.run(x, eps)[0]

    def in_backward(self, x: Tensor, eps: Tensor | None = None) -> Tensor:
        """The same for a backward pass, which may run under a transform. It keeps the dtype."""
        if not in_plain_eager_mode():
            edges = native.layer_edges(
                self.sources, self.targets, len(x), self.num_targets, strict=False
            )
            out = sum_messages(x, self.weight, *edges, self.mean)
            return out if eps is None else out + (1 + eps) * x
        if x.requires_grad and torch.is_grad_enabled():
            return _Hop.apply(x, eps, self)
        return self.run(x, eps)[0]

    def run(self, x: Tensor, eps: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The sums, with no gradient, and a copy of ``eps``."""
        out, self.by_target = native.hop(
            x,
            self.weight,
            self.sources,
            self.targets,
            self.by_target,
            self.num_targets,
            self.mean,
            self.strict,
        )
        return out, None if eps is None else native.add_own_(out, x, eps)

    def offsets(self) -> Tensor:
        """A copy of each target's first place among the grouped edges, and the end of the last."""
        return self.by_target.narrow_copy(0, 3 * self.targets.shape[0], self.num_targets + 1)


def weights_of_mean(targets: Tensor, offsets: Tensor, weight: Tensor | None, x: Tensor) -> Tensor:
    """Those of the sum that equals a mean of rows like ``x``."""
    shares = native.mean_weights(targets, offsets, accumulator_of(x.dtype))
    return shares if weight is None else shares.mul_(weight)


class _Hop(EagerFunction):
    @staticmethod
    @hidden_from_dynamo
    def forward(ctx: Any, x: Tensor, eps: Tensor | None, hops: Hops) -> Tensor:
        out, eps = hops.run(x, eps)
        offsets = hops.offsets() if hops.mean else None
        ctx.save_for_backward(hops.sources, hops.targets, hops.weight, offsets, eps)
        is_first = hops.by_source is None
        if is_first:
            hops.by_source = [None]
        ctx.state = x.shape[0], hops.by_source, is_first
        return out

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> Any:
        sources, targets, weight, offsets, eps = ctx.saved_tensors
        num_sources, by_source, is_first = ctx.state
        if offsets is not None:
            weight = weights_of_mean(targets, offsets, weight, grad)
        back = Hops(targets, sources, num_sources, weight, False, by_source[0], False)
        grad = back.in_backward(grad, eps)
        by_source[0] = None if is_first else back.by_target
        return grad, None, None
