"""A layer's edges, grouped and weighted with no wait for the GPU, and in few launches."""

from typing import Any

import torch
from torch import Tensor

from ...._core.native import Call, native_op
from ...._errors import raise_if_out_of_memory
from ...._ops.edges import Edges


def _direct(name: str) -> Call:
    """An operator that has no gradient, and serves ordinary tensors only."""
    op = native_op(name)
    run = getattr(op, "_op", op)

    def call(*args: Any) -> Any:
        try:
            return run(*args)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    return call


_layer_edges = _direct("_layer_edges")
_degree_weights = _direct("_degree_weights")
_spoil_hopeless = _direct("_spoil_hopeless_")


def layer_edges(
    sources: Tensor,
    targets: Tensor,
    num_sources: int,
    num_targets: int,
    loops: bool = False,
    both_ways: bool = False,
    strict: bool = True,
) -> Edges:
    """With ``loops``, the given self-loops are skipped, and one for each node follows the rest."""
    tensors = _layer_edges(sources, targets, num_sources, num_targets, loops, both_ways, strict)
    return tuple.__new__(Edges, (*tensors, num_sources, num_targets))


def offsets_of(edges: Edges) -> Tensor:
    """Each target's first place among the grouped edges, and the end of the last."""
    return edges.by_target.narrow(0, 3 * edges.targets.shape[0], edges.num_targets + 1)


def degree_weights(
    sources: Tensor, targets: Tensor, offsets: Tensor, symmetric: bool, dtype: torch.dtype
) -> Tensor:
    """For each edge, one over its target's degree, or over the root of both ends' product."""
    return _degree_weights(sources, targets, offsets, symmetric, dtype)


def spoil_hopeless(scores: Tensor, edges: Edges) -> None:
    """Put NaN among a target's scores if all are -inf, since PyTorch Geometric then gives NaN."""
    _spoil_hopeless(scores.detach(), edges.by_target, edges.num_targets)
