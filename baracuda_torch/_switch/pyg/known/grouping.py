"""A layer's edges, grouped and weighted with no wait for the GPU."""

import torch
from torch import Tensor

from ...._ops.edges import Edges, group_edges
from ...._ops.segment import index_select, segment_sum
from ...semantics import STRICT

_SKIP = 3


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
    sizes, rule = (num_sources, num_targets), STRICT if strict else _SKIP
    if loops:
        is_loop = sources == targets
        if sources.is_cuda:
            group_edges(
                *(x.masked_fill(is_loop, 0) for x in (sources, targets)), *sizes, rule, rule
            )
        nodes, rule = torch.arange(min(sizes), device=sources.device), _SKIP
        sources, targets = (
            torch.cat([x.masked_fill(is_loop, -1), nodes]) for x in (sources, targets)
        )
    edges = group_edges(sources, targets, *sizes, rule, rule)
    return edges._replace(by_source=edges.group_by_source()) if both_ways else edges


def offsets_of(edges: Edges) -> Tensor:
    """Each target's first place among the grouped edges, and the end of the last."""
    return edges.by_target.narrow(0, 3 * edges.targets.shape[0], edges.num_targets + 1)


def degree_weights(
    sources: Tensor, targets: Tensor, offsets: Tensor, symmetric: bool, dtype: torch.dtype
) -> Tensor:
    """For each edge, one over its target's degree, or over the root of both ends' product."""
    degrees = offsets.diff().to(torch.promote_types(dtype, torch.float32))
    scales = (degrees.rsqrt() if symmetric else 1 / degrees).masked_fill(degrees == 0, 0)
    weights = scales[targets]
    return (weights * scales[sources] if symmetric else weights).to(dtype)


def spoil_hopeless(scores: Tensor, edges: Edges) -> None:
    """Put NaN among a target's scores if all are -inf, since PyTorch Geometric then gives NaN."""
    segments = edges.segments()
    hopes = segment_sum((scores.detach() != -torch.inf).to(scores.dtype), segments)
    scores.data.add_(index_select(0 / hopes, 0, segments))
