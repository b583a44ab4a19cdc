"""Sums over neighbours that keep no grouping for the backward pass, which groups the ids again.

PyTorch keeps only the ids. A grouping for each layer would take more memory than fusing saves.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...._core import nodes
from ...._ops.aggregate import sum_messages
from ...._ops.direct_graph import layer_edges
from ...semantics import in_plain_eager_mode


@dataclass(slots=True)
class Hops:
    """``hops(x)`` sums ``weight * x`` at each edge's source into its target, as often as asked.

    Attributes:
        weight: a constant for each edge.
        by_target: the grouping, which the first hop makes if it needs one.
        strict: whether that refuses an id out of range. If not, a skipped edge's ends are both -1.
        shared: an empty tensor of ids, if the backward passes are to share one grouping.
    """

    sources: Tensor
    targets: Tensor
    num_targets: int
    weight: Tensor | None = None
    mean: bool = False
    by_target: Any = None
    strict: bool = True
    shared: Tensor | None = None
    _is_first: bool = True

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight is not None and self.weight.dtype is not x.dtype:
            dtype = torch.promote_types(x.dtype, self.weight.dtype)
            x, self.weight = x.to(dtype), self.weight.to(dtype)
        edges = self.sources, self.targets, self.by_target, self.num_targets
        out, self.by_target = nodes.hop(
            x, self.weight, None, *edges, self.mean, self.strict, self.shared, self._is_first
        )
        self._is_first = False
        return out

    def in_backward(self, x: Tensor) -> Tensor:
        """The same for a backward pass, which may run under a transform."""
        if in_plain_eager_mode():
            return self(x)
        edges = layer_edges(self.sources, self.targets, len(x), self.num_targets, strict=False)
        return sum_messages(x, self.weight, *edges, self.mean)

    def for_many(self) -> "Hops":
        self.shared = self.sources.new_empty(0)
        return self
