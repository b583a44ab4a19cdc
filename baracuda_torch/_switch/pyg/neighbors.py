"""Stands in for pyg-lib's searches where it is not installed, under the rules of its GPU kernels.

PyTorch Geometric calls them as ``torch.ops.pyg``, once its flags say that they exist. The flags
follow the switch. The operators stay, since a layer that was built under the switch calls them.
"""

import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..._core.tracing import dispatch
from ..._errors import invalid
from ..._ops.grouping import ids_from_offsets_op
from ..._ops.neighbor_ops import radius_lowest_op
from ..._ops.neighbors import farthest_points, nearest_neighbors
from .. import report, settings

# Never WITH_PYG_LIB, which also promises samplers.
_FLAGS = ("WITH_RADIUS", "WITH_KNN", "WITH_FPS", "WITH_NEAREST", "WITH_GRID_CLUSTER")
_PAIR = "Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None"

_undo = ExitStack()


def follow() -> None:
    from torch_geometric import typing as flags

    _undo.close()
    # Releases that lack the flags call torch-cluster instead.
    if settings.enabled and all(hasattr(flags, name) for name in _FLAGS) and _operators():
        for name in _FLAGS:
            _undo.callback(setattr, flags, name, getattr(flags, name))
            setattr(flags, name, True)


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    points, queries, batch, query_batch = _pair("knn", x, y, ptr_x, ptr_y)
    found = nearest_neighbors(
        points,
        min(k, len(points)),
        queries=queries,
        batch=batch,
        query_batch=query_batch,
        loop=True,
        metric="cosine" if cosine else "euclidean",
    )
    edges = found.edge_index.flip(0)
    return edges if int(found.count) == edges.shape[1] else edges[:, edges[0] >= 0]


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    points, *others = _pair("radius", x, y, ptr_x, ptr_y)
    limits = ignore_same_index, max_num_neighbors
    return dispatch(radius_lowest_op, points, r, *others, *limits).flip(0)


def _nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    points, queries, batch, query_batch = _pair("nearest", y, x, ptr_y, ptr_x)
    found = nearest_neighbors(
        points, 1, queries=queries, batch=batch, query_batch=query_batch, loop=True
    )
    return found.edge_index[0].clone()


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    if not 0 < ratio <= 1:
        raise invalid("fps", "ratio must be above 0 and at most 1", ratio)
    sizes = ptr.diff().float()  # pyg-lib rounds the counts in float32.
    counts, start = (sizes * ratio).ceil().long(), None
    if random_start:
        start = ptr[:-1] + (torch.rand_like(sizes, dtype=src.dtype) * sizes).long()
    most = int(counts.max()) if len(counts) else 0
    samples = farthest_points(
        _rows(src), most, batch=_batch(ptr, src), num_examples=len(counts), start=start
    )
    wanted = torch.arange(most, device=src.device) < counts.unsqueeze(1)
    return samples[wanted & (samples >= 0)]


def _grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """Each point's voxel, numbered with the first dim running fastest."""
    pos = _rows(pos.detach())
    if not len(pos):
        return pos.new_empty(0, dtype=torch.int64)
    start = pos.amin(0) if start is None else start
    end = pos.amax(0) if end is None else end
    voxels = ((end - start) / size).long() + 1
    strides = torch.cat([voxels.new_ones(1), voxels[:-1].cumprod(0)])
    return (((pos - start) / size).long() * strides).sum(1)


def _rows(x: Tensor) -> Tensor:
    return x.unsqueeze(1) if x.dim() == 1 else x.flatten(1)


def _batch(ptr: Tensor | None, x: Tensor) -> Tensor:
    if ptr is None:
        return x.new_zeros(len(x), dtype=torch.int64)
    return dispatch(ids_from_offsets_op, ptr, len(x))


def _pair(
    op: str, x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Points, queries and their batches. Queries that are the points need no sort of their own."""
    if ptr_x is None and ptr_y is None:
        return _rows(x), None if x is y else _rows(y), None, None
    examples = [1 if ptr is None else len(ptr) - 1 for ptr in (ptr_x, ptr_y)]
    if examples[0] != examples[1]:
        raise invalid(op, "x and y must have the same number of examples", examples)
    both = ptr_x is not None and ptr_y is not None
    if x is y and both and (ptr_x is ptr_y or torch.equal(ptr_x, ptr_y)):  # type: ignore[arg-type]
        return _rows(x), None, _batch(ptr_x, x), None
    return _rows(x), _rows(y), _batch(ptr_x, x), _batch(ptr_y, y)


# Each operator's kernel, its arguments, and the shape of its result, with None for a size that
# depends on the data and "rows" for that of its first argument.
_OPERATORS: dict[str, tuple[Callable[..., Tensor], str, tuple[Any, ...]]] = {
    "knn": (_knn, f"{_PAIR}, int k=1, bool cosine=False, int num_workers=1", (2, None)),
    "radius": (
        _radius,
        f"{_PAIR}, float r=1.0, int max_num_neighbors=32, int num_workers=1, "
        "bool ignore_same_index=False",
        (2, None),
    ),
    "nearest": (_nearest, _PAIR, ("rows",)),
    "fps": (_fps, "Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True", (None,)),
    "grid_cluster": (
        _grid_cluster,
        "Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None",
        ("rows",),
    ),
}


@cache
def _operators() -> torch.library.Library | None:
    """Defines the operators, unless pyg-lib could or something else did."""
    if importlib.util.find_spec("pyg_lib") or any(hasattr(torch.ops.pyg, n) for n in _OPERATORS):
        return None
    library = torch.library.Library("pyg", "FRAGMENT")
    for name, definition in _OPERATORS.items():
        _define(library, name, *definition)
    return library


def _define(
    library: torch.library.Library,
    name: str,
    kernel: Callable[..., Tensor],
    arguments: str,
    shape: tuple[Any, ...],
) -> None:
    def counted(*args: Any) -> Tensor:
        if settings.enabled:
            report.count(f"torch_geometric {name}", "routed")
        return kernel(*args)

    def fake(x: Tensor, *_: Any) -> Tensor:
        unknown = torch.library.get_ctx().new_dynamic_size
        sizes = [unknown() if n is None else x.shape[0] if n == "rows" else n for n in shape]
        return x.new_empty(sizes, dtype=torch.int64)

    tags = (torch.Tag.nondeterministic_seeded,) if name == "fps" else ()
    library.define(f"{name}({arguments}) -> Tensor", tags=tags)
    library.impl(name, counted, "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # The results are integers.
    torch.library.register_fake(f"pyg::{name}", fake, lib=library)
