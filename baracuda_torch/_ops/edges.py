"""What the operators on a graph share: its arguments, their checks, and their batching."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import checks
from .._core.batching import sample_shape
from .._core.checks import FLOATS, HALVES, check
from .._core.dtensor import is_distributed
from .._core.ids import IdRule, needs_int64
from .._core.native import native_op, public_name
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.schema import Arguments
from .._core.shapes import Shape
from .._core.tracing import dispatch
from .._errors import invalid
from .segments import Segments, skipping_segments

_valid_edges = native_op("_valid_edges")
_adjacency = native_op("_adjacency")


class Edges(NamedTuple):
    """A graph as the native operators take it.

    Both ends of a skipped edge are -1. ``by_target`` is laid out by ``csrc/graph/adjacency.h``.
    ``by_source`` is that of the reversed edges; only derivatives read it, and it may be absent.
    """

    sources: Tensor
    targets: Tensor
    by_target: Tensor
    by_source: Tensor | None
    num_sources: int
    num_targets: int

    def group_by_source(self) -> Tensor:
        if self.by_source is not None:
            return self.by_source
        return dispatch(_adjacency, self.targets, self.sources, self.num_sources)

    def reversed(self) -> Edges:
        groupings = self.group_by_source(), self.by_target
        return Edges(self.targets, self.sources, *groupings, self.num_targets, self.num_sources)

    def segments(self) -> Segments:
        """The edges as segments of their targets. A grouping is the start of ``by_target``."""
        if is_distributed(self.targets):  # A DTensor's ranks each grouped their own edges.
            return skipping_segments(self.targets, self.num_targets)
        count = self.targets.shape[0]
        grouping = self.by_target.narrow(0, 0, 2 * count).view(2, count)
        return Segments(self.targets, grouping, self.num_targets)

    def degrees(self) -> Tensor:
        """How many edges each target has."""
        return self.by_target.narrow(0, 3 * self.targets.shape[0], self.num_targets + 1).diff()

    def save(self, ctx: Any, *tensors: Tensor | None, needed: tuple[bool, ...] = ()) -> None:
        """Keep the edges and ``tensors``. Backward gets None for those that are not ``needed``."""
        kept, ctx.graph_size = [*self[:4], *tensors], self[4:]
        ctx.save_for_forward(*kept)
        for position, is_needed in enumerate(needed, 4):
            if not is_needed:
                kept[position] = None
        ctx.save_for_backward(*kept)


def restore(ctx: Any) -> tuple[Any, ...]:
    """The edges, then the tensors, that ``Edges.save`` kept."""
    saved = ctx.saved_tensors
    return Edges(*saved[:4], *ctx.graph_size), *saved[4:]


def group_edges(
    sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, *id_rules: IdRule
) -> Edges:
    """Copy the edges and group them by target. ``id_rules`` are for sources, then targets."""
    count = sources.numel()
    wide = needs_int64(count, num_sources) or needs_int64(count, num_targets)
    codes = [rule.value for rule in id_rules]
    ends = dispatch(_valid_edges, sources, targets, num_sources, num_targets, wide, *codes)
    by_target = dispatch(_adjacency, *ends, num_targets)
    return Edges(ends[0], ends[1], by_target, None, num_sources, num_targets)


def adjacency_size(num_edges: int, num_targets: int) -> int:
    return 3 * num_edges + 2 * num_targets + 3


def row_count(op: str, name: str, x: Tensor) -> int:
    if x.dim() == 0:
        raise invalid(op, f"{name} must have a row for each node", "shape []")
    return x.shape[0]


def check_rows(op: str, name: str, x: Tensor, count: int, kind: str) -> None:
    """``x`` holds floats, with a row for each of the graph's sources, targets or edges."""
    checks.check_dtype(op, name, x.dtype, FLOATS)
    rule = f"{name} must have a row for each of the graph's {count} {kind}"
    check(x.dim() > 0 and x.shape[0] == count, op, rule, f"shape {list(x.shape)}")


def check_both_ends(op: str, a: Tensor, b: Tensor, edges: Edges) -> None:
    check_rows(op, "a", a, edges.num_sources, "sources")
    check_rows(op, "b", b, edges.num_targets, "targets")
    checks.check_same_dtype(op, a=a, b=b)
    checks.check_same_columns(op, 0, a=a.shape, b=b.shape)


def check_messages(
    op: str, x: Tensor, weight: Tensor | None, edges: Edges, name: str = "weight"
) -> None:
    check_rows(op, "x", x, edges.num_sources, "sources")
    if weight is None:
        return
    check_rows(op, name, weight, edges.sources.shape[0], "edges")
    if weight.dtype not in (x.dtype, accumulator_of(x.dtype)):
        rule = f"{name} must have the dtype of x, or be float32 beside 16 bits"
        found = f"{checks.dtype_name(weight.dtype)} and {checks.dtype_name(x.dtype)}"
        raise invalid(op, rule, found)
    rule = (
        f"after dim 0, the shape of {name} must begin the shape of x, {list(x.shape)}, "
        "and may go on in ones"
    )
    heads = weight.shape[1 : head_dims_of(weight.shape) + 1]
    for holds in (weight.dim() <= x.dim(), *(m == n for m, n in zip(heads, x.shape[1:]))):
        check(holds, op, rule, list(weight.shape))


def head_dims_of(weight_shape: Shape) -> int:
    """How many dims of a row a weight has. Last dims of size 1 broadcast, as absent ones do."""
    dims = len(weight_shape) - 1
    while dims > 0 and isinstance(weight_shape[dims], int) and weight_shape[dims] == 1:
        dims -= 1
    return dims


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def with_trailing_dims(x: Tensor, like: Tensor) -> Tensor:
    """A 1-D ``x``, shaped to broadcast over the rows of ``like``."""
    return x.reshape(x.shape[0], *[1] * (like.dim() - 1))


def sum_of(first: Tensor | None, second: Tensor | None) -> Any:
    """The sum of those that are there."""
    return second if first is None else first if second is None else first + second


def edge_shape(x: Tensor, edges: Edges, kept_dims: int) -> Shape:
    return (edges.sources.shape[0], *x.shape[1 : kept_dims + 1])


def register_batching(op: Any) -> None:
    """Batch ``op(*tensors, *edges, *options)``, whose tensors all have nodes or edges on dim 0.

    On one graph, the batch becomes dim 1 of every tensor, and so joins the heads.
    """
    names = Arguments(op).names
    count = names.index("sources")

    def with_batch(info: Any, name: str, x: Tensor | None, batch_dim: int | None) -> Any:
        if x is None:
            return None
        if not sample_shape(x, batch_dim):
            raise invalid(public_name(op), f"{name} must have at least 1 dim", "shape []")
        if batch_dim is not None:
            return x.movedim(batch_dim, 1)
        if name == "weight" and x.dim() == 1:  # One for each edge already serves every head.
            return x
        return x.unsqueeze(1).expand(x.shape[0], info.batch_size, *x.shape[1:])

    @vmap_rule(op)
    def _(info: Any, in_dims: Any, *args: Any) -> Any:
        if any(dim is not None for dim in in_dims[count:]):
            return sample_by_sample(op, info, in_dims, args)
        tensors = (with_batch(info, *given) for given in zip(names[:count], args, in_dims))
        options = (x + 1 if name == "kept_dims" else x for name, x in [*zip(names, args)][count:])
        results = op(*tensors, *options)
        return results, (1,) * len(results) if isinstance(results, tuple) else 1


def sample_by_sample(op: Any, info: Any, in_dims: Any, args: tuple[Any, ...]) -> Any:
    """Batch calls that each have a graph of their own."""

    def sample(x: Any, batch_dim: int | None, index: int) -> Any:
        if batch_dim is None:
            return x
        # An empty batch has no sample, so one of zeros gives the shapes.
        return x.select(batch_dim, index) if info.batch_size else x.sum(batch_dim, dtype=x.dtype)

    indices = range(max(info.batch_size, 1))
    results = [
        op(*(sample(x, dim, i) for x, dim in zip(args, in_dims)), *args[len(in_dims) :])
        for i in indices
    ]
    if not isinstance(results[0], tuple):
        return torch.stack(results)[: info.batch_size], 0
    stacked = tuple(torch.stack(parts)[: info.batch_size] for parts in zip(*results))
    return stacked, (0,) * len(stacked)


def _check_pairs(sources: Tensor, targets: Tensor) -> int:
    checks.check_id_list("Graph", "sources", sources)
    checks.check_id_list("Graph", "targets", targets)
    lengths = sources.numel(), targets.numel()
    rule = "sources and targets must have the same length"
    check(lengths[0] == lengths[1], "Graph", rule, f"{lengths[0]} and {lengths[1]}")
    return lengths[0]


@fake(_valid_edges, "Graph")
def _valid_edges_fake(
    sources: Tensor, targets: Tensor, num_sources: int, num_targets: int, wide: bool, *_: int
) -> tuple[Tensor, Tensor]:
    count, dtype = _check_pairs(sources, targets), torch.int64 if wide else torch.int32
    checks.check_not_negative("Graph", "num_sources", num_sources)
    checks.check_not_negative("Graph", "num_targets", num_targets)
    return sources.new_empty(count, dtype=dtype), sources.new_empty(count, dtype=dtype)


@fake(_adjacency)
def _adjacency_fake(sources: Tensor, targets: Tensor, num_targets: int) -> Tensor:
    return sources.new_empty(adjacency_size(_check_pairs(sources, targets), num_targets))


for _op in (_valid_edges, _adjacency):
    vmap_rule(_op)(lambda info, in_dims, *args, op=_op: sample_by_sample(op, info, in_dims, args))

sharding_rule(_valid_edges, "edges_copied")
sharding_rule(_adjacency, "edges_grouped")
