"""Per-edge tensors as formulas: which steps can be put off, and what they fuse into."""

from __future__ import annotations

from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Graph, aggregate, edge_dot, gatv2_score
from ..._ops.graph import build_graph
from ..semantics import FLOATS, STRICT, autocast_sum_dtype, known_to_be_bad, weight_dims


class Step(Enum):
    """The last step of a formula, where ``a = table[ids]`` and ``b = other[other_ids]``."""

    ROWS = auto()  # a
    SCALED = auto()  # a * factor, with a factor for each edge
    PRODUCT = auto()  # a * b
    SUM = auto()  # a + b
    ACTIVATED = auto()  # leaky_relu(a + b)
    ATTENDED = auto()  # leaky_relu(a + b) * factor, with one factor for all edges


class Scope:
    """What one call of a layer shares.

    In a ``sealed`` scope only PyTorch Geometric's own code runs, which changes no tensor between a
    gather and its sum. In any other, formulas keep copies and no grouping is used twice.
    """

    def __init__(self, sealed: bool) -> None:
        self.sealed = sealed
        # The ids are held with their graph, so that their addresses cannot be reused.
        self._built: tuple[Graph, Tensor, Tensor] | None = None
        self._gathered: list[tuple[Tensor, int]] = []

    def note_gather(self, ids: Tensor, table_rows: int) -> None:
        if self.sealed:
            self._gathered.append((ids, table_rows))

    def keep(self, x: Tensor) -> Tensor:
        return x if self.sealed else x.clone()

    def graph(self, sources: Tensor, targets: Tensor, sizes: tuple[int, int]) -> Graph:
        if self._built is not None:
            graph, *ends = self._built
            fits = sizes == (graph.num_sources, graph.num_targets)
            if fits and _same(sources, ends[0]) and _same(targets, ends[1]):
                return graph
        graph = build_graph(sources, targets, *sizes, STRICT, STRICT)
        if self.sealed:
            self._built = graph, sources, targets
        return graph

    def graph_into(self, targets: Tensor, num_targets: int) -> Graph | None:
        """The graph that the layer will aggregate over, if it has gathered the other end."""
        for ids, size in self._gathered:
            if ids.shape == targets.shape and not _same(ids, targets):
                return self.graph(ids, targets, (size, num_targets))
        return None


def _same(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and a.stride() == b.stride()


class Recipe(NamedTuple):
    """A formula for a tensor with one row for each edge."""

    step: Step
    scope: Scope
    dtype: torch.dtype
    ids: Tensor
    table: Tensor
    other_ids: Tensor | None = None
    other: Tensor | None = None
    factor: Tensor | None = None
    slope: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.ids.shape[0], *self.table.shape[1:])

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors that can have a gradient, by field."""
        fields = {"table": self.table, "other": self.other, "factor": self.factor}
        return {name: x for name, x in fields.items() if x is not None}

    def compute(self) -> Tensor:
        """The tensor itself, by the calls that were put off."""
        rows = self.table.index_select(0, self.ids)
        if self.other is not None and self.other_ids is not None:
            others = self.other.index_select(0, self.other_ids)
            rows = rows * others if self.step is Step.PRODUCT else rows + others
        if self.step in (Step.ACTIVATED, Step.ATTENDED):
            rows = torch.nn.functional.leaky_relu(rows, self.slope)
        return rows if self.factor is None else rows * self.factor

    def paired(self, step: Step, other: Recipe) -> Recipe | None:
        if not (self.step is other.step is Step.ROWS and self.shape == other.shape):
            return None
        if self.dtype != other.dtype or self.table.device != other.table.device:
            return None
        # Either order is right. That of edge_index's rows gives the graph that the layer sums over.
        a, b = sorted((self, other), key=lambda recipe: recipe.ids.storage_offset())
        return a._replace(step=step, other_ids=b.ids, other=b.table)

    def activated(self, slope: float) -> Recipe | None:
        return self._replace(step=Step.ACTIVATED, slope=slope) if self.step is Step.SUM else None

    def times(self, factor: Tensor) -> Recipe | None:
        shape = self.shape
        if factor.dtype not in FLOATS or factor.device != self.table.device or not factor.dim():
            return None
        # The product would take its strides from a permuted factor.
        if not (factor.is_contiguous() or factor.numel() == factor.shape[0]):
            return None
        dtype = torch.promote_types(self.dtype, factor.dtype)
        if self.step is Step.ACTIVATED and factor.shape in (shape[1:], (1, *shape[1:])):
            factor = self.scope.keep(factor.to(dtype))
            return self._replace(step=Step.ATTENDED, dtype=dtype, factor=factor)
        if self.step not in (Step.ROWS, Step.SCALED) or weight_dims(factor.shape, shape) is None:
            return None
        if self.factor is not None and dtype == torch.float16:
            return None  # The product of two factors may leave its small range.
        factor = factor.to(dtype)
        factor = self.scope.keep(factor) if self.factor is None else self.factor * factor
        return self._replace(step=Step.SCALED, dtype=dtype, factor=factor)

    def times_number(self, number: float) -> Recipe | None:
        if self.step is Step.ROWS:
            return self._replace(table=self.table * number)
        if self.factor is None or self.dtype == torch.float16:
            return None
        return self._replace(factor=self.factor * number)

    def row_sums(self) -> tuple[Tensor, str] | None:
        """``sum(-1)``, and the name of the operator that gave it."""
        if self.step not in (Step.PRODUCT, Step.ATTENDED) or self.table.dim() < 2:
            return None
        assert self.other is not None and self.other_ids is not None
        dtype = autocast_sum_dtype(self.table, self.dtype)
        a, b = self.table.to(dtype), self.other.to(dtype)
        graph = self.scope.graph(self.ids, self.other_ids, (a.shape[0], b.shape[0]))
        if self.factor is None:
            return edge_dot(a, b, graph), "edge_dot"
        att = self.factor.reshape(a.shape[1:]).to(dtype)
        return gatv2_score(a, b, att, graph, negative_slope=self.slope), "gatv2_score"

    def aggregated(self, targets: Tensor, num_targets: int, reduce: Any) -> Tensor | str:
        """The rows reduced into their targets, or why that cannot be fused."""
        if self.step not in (Step.ROWS, Step.SCALED):
            return "a message of another form"
        if targets.shape != self.ids.shape or targets.device != self.table.device:
            return "arguments that PyTorch refuses"
        if known_to_be_bad(targets, num_targets):
            return "an id out of range"
        weight = self.factor
        if weight is not None:
            dims = weight_dims(weight.shape, self.shape)
            weight = weight if dims == weight.dim() else weight.reshape(weight.shape[:dims])
        graph = self.scope.graph(self.ids, targets, (self.table.shape[0], num_targets))
        return aggregate(self.table.to(self.dtype), graph, weight, reduce=reduce)
