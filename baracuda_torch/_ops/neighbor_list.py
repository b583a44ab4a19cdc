"""``Neighbors``: the edges that a search found."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._core import checks
from .._core.checks import FLOATS
from .._core.ids import IdRule
from .._core.torch_private import is_transform_wrapper
from .._errors import invalid
from .edges import accumulator_of
from .graph import Graph, build_graph
from .segment import index_select

_OP = "Neighbors.vectors"


class _BesideFields:
    """What only eager code gives a Neighbors."""

    _was_captured = False  # The search ran in the capture of a CUDA graph.
    _num_cells: int | None = None  # If the search had one for each example.
    _kept: Graph | None = None


@dataclass(eq=False, repr=False)
class Neighbors(_BesideFields):
    """The edges that :func:`radius_neighbors` or :func:`nearest_neighbors` found.

    Attributes:
        edge_index: int64 ``[2, E]``. A neighbour is the source and its query the target. Targets
            ascend, but for padding, which is (-1, -1) and which this package's operators skip.
        shifts: int32 ``[E, 3]``, the cells by which each source is moved; None without a cell.
        count: the true number of edges, without padding and even on overflow, as a 0-dim tensor.

    Example:
        >>> from baracuda_torch import radius_neighbors
        >>> points, cell = torch.tensor([[0.5, 0, 0], [29.5, 0, 0]]), 10 * torch.eye(3)
        >>> radius_neighbors(points, 2, cell=cell).vectors(points, cell)
        tensor([[-1.,  0.,  0.],
                [ 1.,  0.,  0.]])
    """

    edge_index: Tensor
    shifts: Tensor | None
    count: Tensor
    _query_batch: Tensor | None  # Picks each edge's cell.
    _num_points: int
    _num_queries: int

    @property
    def graph(self) -> Graph:
        """The same edges as a :class:`Graph`. They are in order already, so it sorts nothing.

        It is made at first use. Padding amid the edges is the exception, and takes a sort.
        """
        is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        # A replay changes the edges, and makes again only what was captured with them.
        can_keep = is_eager and _is_capturing(self.edge_index) == self._was_captured
        if can_keep and self._kept is not None:
            return self._kept
        sizes = self._num_points, self._num_queries
        sources, targets = self.edge_index.unbind()
        graph = build_graph(sources, targets, *sizes, IdRule.SKIP, IdRule.SKIP)
        if can_keep and _is_plain(graph._by_target):
            self._kept = graph
        return graph

    def vectors(
        self, points: Tensor, cell: Tensor | None = None, queries: Tensor | None = None
    ) -> Tensor:
        """``points[source] - queries[target] + shifts @ cell``, and 0 for padding.

        It has gradients of any order for all three. They need not be the tensors that were
        searched, so a list with a margin can serve several steps. ``queries`` defaults to
        ``points``.
        """
        queries = points if queries is None else queries
        self._check_vectors(points, cell, queries)
        dtype = points.dtype
        wide = accumulator_of(dtype)
        # Padding reads row 0, since `strict_ids` would refuse its -1.
        sources, targets = self.edge_index.clamp(min=0).unbind()
        vectors = index_select(points.to(wide), 0, sources)
        vectors = vectors - index_select(queries.to(wide), 0, targets)
        if self.shifts is not None and cell is not None:
            cell = cell.to(wide)
            if cell.dim() == 3 and self._query_batch is not None:
                cell = index_select(cell, 0, index_select(self._query_batch, 0, targets))
            elif cell.dim() == 3:
                cell = cell[0]
            # No matrix product, which autocast and TF32 would round.
            vectors = vectors + (self.shifts.to(wide).unsqueeze(2) * cell).sum(1, dtype=wide)
        return torch.where(self.edge_index[0].unsqueeze(1) < 0, 0, vectors).to(dtype)

    def _check_vectors(self, points: Tensor, cell: Tensor | None, queries: Tensor) -> None:
        sizes = self._num_points, self._num_queries
        for name, x, rows in zip(("points", "queries"), (points, queries), sizes):
            checks.check_dtype(_OP, name, x.dtype, FLOATS)
            fits = x.dim() == 2 and x.shape[1] == points.shape[1] and x.shape[0] == rows
            if not (torch.jit.is_tracing() or fits):
                raise invalid(_OP, f"{name} must have shape [{rows}, D]", list(x.shape))
        checks.check_same_dtype(_OP, points=points, queries=queries)
        if (cell is None) != (self.shifts is None):
            rule = "cell must be given if the search had one, and only then"
            raise invalid(_OP, rule, None if cell is None else "a tensor")
        if cell is not None and (cell.dim() > 3 or cell.shape[-2:] != (3, 3)):
            raise invalid(_OP, "cell must have shape [3, 3] or [examples, 3, 3]", list(cell.shape))
        if cell is not None and cell.dim() == 3 and self._num_cells is not None:
            checks.check_shape(_OP, "cell", cell.shape, (self._num_cells, 3, 3))

    def __repr__(self) -> str:
        sizes = f"num_points={self._num_points}, num_queries={self._num_queries}"
        edges = f"num_edges={self.edge_index.shape[1]}"
        return f"Neighbors({sizes}, {edges}, device='{self.edge_index.device}')"


# Files name the class by its public path, which stays when this module moves.
Neighbors.__module__ = "baracuda_torch"
torch.serialization.add_safe_globals([Neighbors])
torch.export.register_dataclass(Neighbors, serialized_type_name="baracuda_torch.Neighbors")


def found_neighbors(
    edge_index: Tensor,
    shifts: Tensor | None,
    count: Tensor,
    points: Tensor,
    queries: Tensor | None,
    query_batch: Tensor | None = None,
    cell: Tensor | None = None,
) -> Neighbors:
    sizes = points.shape[0], (points if queries is None else queries).shape[0]
    neighbors = Neighbors(edge_index, shifts, count, query_batch, *sizes)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return neighbors
    if _is_capturing(edge_index):
        neighbors._was_captured = True
    if cell is not None and cell.dim() == 3:
        neighbors._num_cells = cell.shape[0]
    return neighbors


def _is_capturing(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cuda and torch.cuda.is_current_stream_capturing()


def _is_plain(x: Tensor) -> bool:
    """What a tracer or a transform made is valid only inside it."""
    return type(x) is Tensor and bool(is_transform_wrapper) and not is_transform_wrapper(x)
