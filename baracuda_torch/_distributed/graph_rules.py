"""How the operators on a graph run on DTensors: ranks share out the edges, and hold all nodes.

Each rank groups its own edges, so a grouping is a plain tensor, with a size of its own on each.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._core.checks import HALVES, check
from .._core.native import native_op, public_name
from .._core.schema import Arguments
from .._messages.program import Place, read_program
from .._ops.edges import Edges, accumulator_of, with_trailing_dims
from .placements import Placements, local_piece, placements_of, replicas, sharded_dim, whole, wrap

_PER_EDGE = ("weight", "scales", "sources", "targets")


def _edge_placements(like: DTensor, *tensors: Any) -> Placements:
    """The edges are split over each mesh dim that splits the rows of one of ``tensors``."""
    split = [x.placements for x in tensors if isinstance(x, DTensor)]
    return [
        Shard(0) if any(sharded_dim(p[dim]) == 0 for p in split) else Replicate()
        for dim in range(like.device_mesh.ndim)
    ]


class _LocalCall:
    """This rank's arguments for ``op(*tensors, *edges, *options)``.

    Attributes:
        edges: the placements of a tensor with a row for each edge.
        partial: those of local sums over the edges.
    """

    def __init__(
        self, op: Any, args: tuple[Any, ...], split: bool = True, by_edge: Sequence[str] = ()
    ) -> None:
        given = dict(zip(Arguments(op).names, args))
        self.like = next(x for x in args if x is not None)
        self.num_edges = given["sources"].shape[0]
        placements_of(op, self.like)
        names = (*_PER_EDGE, *by_edge)
        per_edge = {name: given[name] for name in names if given.get(name) is not None}
        for name, x in per_edge.items():  # On every rank, though only some pieces may differ.
            rule = f"{name} must have a row for each of the graph's {self.num_edges} edges"
            holds = x.dim() > 0 and x.shape[0] == self.num_edges
            check(holds, public_name(op), rule, f"shape {list(x.shape)}")
        self.edges = _edge_placements(self.like, *(per_edge.values() if split else ()))
        self.partial = [Partial() if p.is_shard() else p for p in self.edges]
        self.args: dict[str, Any] = dict(given, by_source=None)
        for name, x in given.items():
            if isinstance(x, Tensor) and not name.startswith("by_"):
                placements = self.edges if name in per_edge else replicas(self.like)
                self.args[name] = local_piece(x, placements, self.like)
        if self.edges != _edge_placements(self.like, given["sources"]):
            ends = self.args["sources"], self.args["targets"]
            self.args["by_target"] = native_op("_adjacency")(*ends, given["num_targets"])
        self._op = op

    def run(self, **changes: Any) -> Any:
        return self._op(*{**self.args, **changes}.values())

    def summed(self, local: Tensor) -> DTensor:
        return wrap(local, self.partial, local.shape, self.like)

    def by_edge(self, local: Tensor) -> DTensor:
        return wrap(local, self.edges, (self.num_edges, *local.shape[1:]), self.like)

    def replicated(self, local: Tensor) -> DTensor:
        return wrap(local, replicas(self.like), local.shape, self.like)


def edges_copied(op: Any, sources: Tensor, targets: Tensor, *rest: Any) -> Any:
    like = sources if isinstance(sources, DTensor) else targets
    lengths = sources.numel(), targets.numel()
    rule = "sources and targets must have the same length"
    check(lengths[0] == lengths[1], "Graph", rule, f"{lengths[0]} and {lengths[1]}")
    placements = _edge_placements(like, sources, targets)  # type: ignore[arg-type]
    ends = op(*(local_piece(x, placements, like) for x in (sources, targets)), *rest)
    return tuple(wrap(x, placements, lengths[:1], like) for x in ends)


def edges_grouped(op: Any, sources: DTensor, targets: DTensor, num_targets: int) -> Tensor:
    return op(sources.to_local(), targets.to_local(), num_targets)


def for_each_edge(op: Any, *args: Any) -> DTensor:
    """The result has a row for each edge, and is sharded as they are."""
    call = _LocalCall(op, args)
    return call.by_edge(call.run())


def summed_over_edges(op: Any, *args: Any) -> DTensor:
    """The result is a partial sum on each rank, for DTensor to add up when it is needed."""
    call = _LocalCall(op, args)
    if "mean" not in call.args or call.edges == replicas(call.like):
        return call.summed(call.run())
    x, weight = call.args["x"], call.args["weight"]
    if x.dtype in HALVES:
        x, weight = x.float(), None if weight is None else weight.float()
    local = call.run(x=x, weight=weight, mean=False)
    if call.args["mean"]:
        local = local / with_trailing_dims(_degrees(call).to(x.dtype), local)
    if local.dtype == call.like.dtype:
        return call.summed(local)
    # 16-bit partial sums would each be rounded, so they are added up now, in float32.
    return call.replicated(whole(call.summed(local), call.like).to(call.like.dtype))


def on_all_edges(op: Any, *args: Any) -> Any:
    """Every rank gathers the edges, and computes the whole result."""
    call = _LocalCall(op, args, split=False)
    results = call.run()
    return (
        tuple(map(call.replicated, results))
        if isinstance(results, tuple)
        else call.replicated(results)
    )


def formula_on_edges(op: Any, *args: Any) -> Any:
    """Sums are partial, as in ``summed_over_edges``. An extremum has the edges gathered."""
    program = read_program(args[-1])
    by_edge = [f"x{i}" for i, place in enumerate(program.places) if place is Place.EDGE]
    call = _LocalCall(op, args, not any(r.is_extremum for r in program.results), by_edge)
    is_split = call.edges != replicas(call.like)
    sums = tuple(
        r._replace(reduce="sum", dtype=accumulator_of(r.dtype))
        if is_split and r.into is not Place.EDGE
        else r
        for r in program.results
    )
    made = call.run(program=program._replace(results=sums).text())
    outputs = []
    for result, summed, local in zip(program.results, sums, made if len(sums) > 1 else [made]):
        if result.reduce != summed.reduce:
            local = local / with_trailing_dims(_degrees(call).to(local.dtype), local)
        if result.into is Place.EDGE:
            outputs.append(call.by_edge(local))
        elif local.dtype == result.dtype:
            outputs.append(call.summed(local))
        else:
            outputs.append(call.replicated(whole(call.summed(local), call.like).to(result.dtype)))
    return tuple(outputs) if len(sums) > 1 else outputs[0]


def _degrees(call: _LocalCall) -> Tensor:
    """Each target's edges on all ranks together, at least 1."""
    edges = Edges(*(call.args[name] for name in Edges._fields))
    ones = edges.sources.new_ones(edges.num_sources, dtype=torch.float64)
    local = native_op("_aggregate")(ones, None, *edges, False)
    return whole(call.summed(local), call.like).clamp(min=1)
