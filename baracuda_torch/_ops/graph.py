"""``Graph``: edges grouped once for many calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import check_id_dtype, checked_size
from .._core.checks import INDICES
from .._core.dtensor import is_distributed
from .._core.ids import IdRule
from .._core.shapes import id_count
from .._core.stored import check_format_version, in_legacy_load, is_loaded, usable_in_training
from .._core.torch_private import is_exporting, is_jit_tracing, is_transform_wrapper, raw_stream
from .._core.tracing import dispatch
from .._errors import invalid
from .edges import Edges, adjacency_size, group_edges
from .grouping import ids_from_offsets_op
from .segments import Segments

_FORMAT_VERSION = 1
_TENSORS = ("sources", "targets", "by_target", "by_source")


class _BesideFields:
    """What a Graph may hold beside its fields. An exported program takes every Graph without it."""

    # Fixed when the Graph is made.
    _by_source: Tensor | None = None
    # Made by an eager call, with the stream that wrote it and an event after that. Compiled code
    # does not look at it, or it would compile again whenever this appeared.
    _kept: tuple[Tensor, int | None, Any] | None = None
    # True for one that was loaded before its tensors had values, until its first use.
    _awaits_check = False


@dataclass(eq=False, repr=False)
class Graph(_BesideFields):
    """Edges grouped once, for :func:`aggregate` and the other graph functions.

    Build one with :meth:`from_edges` or :meth:`from_csr`; neither waits for the GPU. Edges may
    come in any order, repeat and loop, and per-edge tensors stay in that order. An edge with an
    end out of range is skipped. A Graph holds its own data, saves with ``torch.save``, loads with
    ``weights_only=True``, and passes into compiled and exported code.

    Gradients need the edges grouped by source too. The first eager call that records one does
    that, and the Graph keeps it. For compiled training, see :meth:`for_training`.

    Example:
        >>> from baracuda_torch import aggregate
        >>> graph = Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 1]]), 3)
        >>> aggregate(torch.tensor([1.0, 2.0, 4.0]), graph)
        tensor([0., 5., 2.])
    """

    _sources: Tensor
    _targets: Tensor
    _by_target: Tensor
    _num_sources: int
    _num_targets: int

    @staticmethod
    def from_edges(
        edge_index: Tensor | Sequence[Tensor], num_nodes: int | tuple[int, int]
    ) -> Graph:
        """Group a list of edges.

        Args:
            edge_index: int32 or int64 ids, sources first: ``[2, E]``, or a pair of 1-D tensors.
            num_nodes: a number, or ``(num_sources, num_targets)``.
        """
        op = "Graph.from_edges"
        if isinstance(edge_index, Tensor):
            if edge_index.dim() != 2 or edge_index.shape[0] != 2:
                raise invalid(op, "edge_index must have shape [2, E]", list(edge_index.shape))
        elif not isinstance(edge_index, (tuple, list)) or len(edge_index) != 2:
            rule = "edge_index must be a tensor or a pair of tensors"
            raise invalid(op, rule, type(edge_index).__name__)
        sources, targets = edge_index[0], edge_index[1]
        check_id_dtype(op, sources, "edge_index")
        check_id_dtype(op, targets, "edge_index")
        sizes = num_nodes if isinstance(num_nodes, (tuple, list)) else (num_nodes, num_nodes)
        if len(sizes) != 2:
            raise invalid(op, "num_nodes must be a number or a pair", num_nodes)
        num_sources, num_targets = (checked_size(op, "num_nodes", size) for size in sizes)
        return build_graph(sources, targets, num_sources, num_targets)

    @staticmethod
    def from_csr(offsets: Tensor, sources: Tensor, num_sources: int) -> Graph:
        """Target ``t`` has the edges ``offsets[t]`` up to ``offsets[t + 1]``; others are skipped.

        ``offsets`` must ascend, as for :meth:`Segments.from_offsets`.
        """
        op = "Graph.from_csr"
        check_id_dtype(op, offsets, "offsets")
        check_id_dtype(op, sources, "sources")
        num_sources = checked_size(op, "num_sources", num_sources)
        num_targets = id_count(op, offsets.shape) - 1
        if num_targets < 0:
            raise invalid(op, "offsets must be one more than the targets", "none")
        targets = dispatch(ids_from_offsets_op, offsets, id_count(op, sources.shape))
        return build_graph(sources, targets, num_sources, num_targets, IdRule.AS_SET, IdRule.SKIP)

    @property
    def num_sources(self) -> int:
        return self._num_sources

    @property
    def num_targets(self) -> int:
        return self._num_targets

    @property
    def num_edges(self) -> int:
        """How many rows a per-edge tensor must have, skipped edges included."""
        return self._sources.shape[0]

    @property
    def device(self) -> torch.device:
        return self._sources.device

    @property
    def by_target(self) -> Segments:
        """The edges as :class:`Segments` of their targets, for the segment functions."""
        return self._edges(False).segments()

    @property
    def by_source(self) -> Segments:
        """The edges as :class:`Segments` of their sources."""
        return self.reverse().by_target

    def reverse(self) -> Graph:
        """The same edges in the same order, each with its ends exchanged."""
        with usable_in_training():
            return _graph_of(self._edges(True).reversed())

    def for_training(self) -> Graph:
        """This graph, already grouped by source too.

        Compiled code cannot leave a grouping behind, so its backward pass otherwise makes one in
        every step. Call this once on a graph that serves many steps.
        """
        return self.reverse().reverse()

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Graph:
        """The same graph on ``device``, without grouping again."""
        edges = self._edges(False)
        with usable_in_training():
            moved = (x if x is None else x.to(device, non_blocking=non_blocking) for x in edges[:4])
            return _graph_of(Edges(*moved, *edges[4:]))  # type: ignore[arg-type, call-arg]

    def _edges(self, wants_by_source: bool) -> Edges:
        tensors = self._sources, self._targets, self._by_target
        sizes = self._num_sources, self._num_targets
        if torch.compiler.is_compiling():
            by_source = None if is_exporting() else self._by_source
            return Edges(*tensors, by_source, *sizes)
        by_source = self._by_source
        if self._awaits_check:
            _check_loaded(Edges(*tensors, by_source, *sizes))
            del self._awaits_check
        if wants_by_source and by_source is None and not is_jit_tracing():
            by_source = self._kept_by_source()
        return Edges(*tensors, by_source, *sizes)

    def _kept_by_source(self) -> Tensor:
        if self._kept is not None:
            by_source, stream, written = self._kept
            is_elsewhere = stream is not None and raw_stream(by_source.get_device()) != stream
            # A capture starts by waiting for the device, and cannot wait for an outside event.
            if is_elsewhere and not torch.cuda.is_current_stream_capturing():
                torch.cuda.current_stream(by_source.device).wait_event(written)
            return by_source
        by_source = self._edges(False).group_by_source()
        # What a tracer or a transform made is valid only inside it, and what a capture made has
        # not been computed.
        if (
            type(by_source) is not Tensor
            or not is_transform_wrapper
            or is_transform_wrapper(by_source)
        ):
            return by_source
        if not by_source.is_cuda:
            self._kept = by_source, None, None
        elif not torch.cuda.is_current_stream_capturing():
            current = torch.cuda.current_stream(by_source.device)
            self._kept = by_source, current.cuda_stream, current.record_event()
        return by_source

    def __repr__(self) -> str:
        nodes = f"num_sources={self.num_sources}, num_targets={self.num_targets}"
        return f"Graph({nodes}, num_edges={self.num_edges}, device='{self.device}')"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, **self._edges(False)._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format_version("Graph", state, _FORMAT_VERSION)
        edges = Edges(*(state.get(name) for name in Edges._fields))  # type: ignore[arg-type]
        _check_loaded(edges)
        vars(self).update(vars(_graph_of(edges)))
        if in_legacy_load():
            self._awaits_check = True


# Files name the class by its public path, which stays when this module moves.
Graph.__module__ = "baracuda_torch"
torch.serialization.add_safe_globals([Graph])
torch.export.register_dataclass(Graph, serialized_type_name="baracuda_torch.Graph")


def build_graph(
    sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, *id_rules: IdRule
) -> Graph:
    with usable_in_training():
        return _graph_of(group_edges(sources, targets, num_sources, num_targets, *id_rules))


def edges_for(op: str, graph: Graph, **read: Tensor) -> Edges:
    """The arguments that name ``graph`` in a call. The gradients of ``read`` are sums by source."""
    if not isinstance(graph, Graph):
        raise invalid(op, "graph must be a Graph", type(graph).__name__)
    records = False
    for name, x in read.items():
        if not isinstance(x, Tensor):
            raise invalid(op, f"{name} must be a tensor", type(x).__name__)
        records = records or x.requires_grad
    return graph._edges(records and torch.is_grad_enabled())


def _graph_of(edges: Edges) -> Graph:
    graph = Graph(*edges[:3], *edges[4:])
    if edges.by_source is not None:
        graph._by_source = edges.by_source
    return graph


def _check_loaded(edges: Edges) -> None:
    """Kernels stay within bounds whatever a file holds, but a damaged one gives wrong numbers."""
    sizes = edges[4:]
    if not all(isinstance(size, int) and size >= 0 for size in sizes):
        raise invalid("Graph", "the saved numbers of nodes must not be negative", sizes)
    count = edges.sources.numel() if isinstance(edges.sources, Tensor) else 0
    lengths = count, count, adjacency_size(count, sizes[1]), adjacency_size(count, sizes[0])
    for name, x, length in zip(_TENSORS, edges, lengths):
        if x is None and name == "by_source":
            continue
        if not isinstance(x, Tensor):
            raise invalid("Graph", f"the saved {name} must be a tensor", type(x).__name__)
        if x.dtype not in INDICES or (x.shape != (length,) and not is_distributed(edges.sources)):
            rule = f"the saved {name} must hold {length} integers"
            raise invalid("Graph", rule, f"{x.dtype} of shape {list(x.shape)}")
    if not is_loaded(edges.sources):
        return
    for one_way in (edges,) if edges.by_source is None else (edges, edges.reversed()):
        if not _is_intact(one_way):
            raise invalid(
                "Graph", "the saved groupings must be those of the edges", "a damaged one"
            )


def _is_intact(edges: Edges) -> bool:
    fresh = group_edges(*edges[:2], *edges[4:], IdRule.SKIP, IdRule.SKIP)

    def parts(e: Edges) -> list[Tensor]:
        # The order in which the targets are visited is free, and is followed by two flags.
        end = len(e.by_target) - 2
        head, visits, flags = e.by_target.tensor_split([end - e.num_targets, end])
        return [e.sources, e.targets, head, visits.sort().values, flags]

    return all(map(torch.equal, parts(edges), parts(fresh)))
