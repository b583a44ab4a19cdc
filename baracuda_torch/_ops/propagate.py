"""``propagate``: any message along a graph's edges."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, Literal

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.torch_private import is_jit_tracing
from .._errors import invalid
from .._messages.cache import Plans
from .edges import Edges
from .graph import Graph, edges_for
from .propagate_arguments import bind_arguments
from .propagate_compiled import run_compiled
from .propagate_plans import call_message, refusal, run_planned
from .propagate_rows import OP, REDUCES, SOURCE, on_real_rows


def propagate(
    message: Callable[..., Tensor],
    graph: Graph,
    *,
    reduce: Literal["sum", "mean", "max", "min"] | None = "sum",
    must_fuse: bool = False,
    **tensors: Any,
) -> Tensor:
    """Gather rows for each edge, call ``message`` on them, and reduce the results at the targets.

    Pointwise steps, views, slices and sums within a row are fused, forward and backward, and make
    no tensor of edges x features. Any other step runs as ordinary PyTorch on real rows. A target
    without edges is 0, and a skipped edge adds nothing. Always deterministic.

    Args:
        message: a function or a module without side effects. Its parameter ``x_j`` gets the rows
            of the keyword ``x`` at each edge's source, and ``x_i`` those at its target. Any other
            parameter gets the keyword of its own name.
        reduce: in ``"max"`` and ``"min"`` NaN wins, and tied edges share the gradient equally.
            None returns the messages, in the order of the edges.
        must_fuse: raise :class:`UnsupportedError` for a step that would run on real rows.
        tensors: ``x`` may be a pair, for the sources and for the targets.

    Example:
        >>> graph = Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 1]]), 3)
        >>> x, e = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([-5.0, 1.0, 2.0])
        >>> propagate(lambda x_j, e: (x_j + e).relu(), graph, x=x, e=e)
        tensor([0., 6., 3.])
    """
    edges = edges_for(OP, graph)
    if not (reduce is None or isinstance(reduce, str)) or reduce not in REDUCES:
        raise invalid(OP, "reduce must be 'sum', 'mean', 'max', 'min' or None", repr(reduce))
    code, arguments = bind_arguments(message, tensors, edges)
    names = tuple(arguments)

    def both_ways() -> Edges:
        return graph._edges(any(name.endswith(SOURCE) for name in names))

    def unplanned() -> Tensor:
        return on_real_rows(message, arguments, edges, both_ways, reduce)

    def call() -> Tensor:
        if is_dynamo_compiling():
            return unplanned()
        if is_jit_tracing():  # Its sizes are tensors, which a plan would freeze.
            if must_fuse:
                raise refusal("torch.jit.trace")
            return unplanned()
        return run_planned(
            partial(_plans, code, names),
            partial(call_message, names),
            (message, *arguments.values()),
            edges,
            reduce,
            must_fuse,
            both_ways=both_ways,
            unplanned=unplanned,
        )

    return run_compiled(call, reduce, must_fuse) if is_dynamo_compiling() else call()


@lru_cache(maxsize=1024)
def _plans(*key: Hashable) -> Plans:
    return Plans()
