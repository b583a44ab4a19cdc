"""Shape rules for fake kernels and batching rules. A 0-dim tensor counts as one row."""

from collections.abc import Sequence

from torch import Tensor

from .._errors import invalid
from .torch_private import require
from .tracing import plain_number

Shape = Sequence[int]


def wrap_dim(op: str, shape: Shape, dim: int, name: str = "a tensor") -> int:
    """``dim`` counted from the front."""
    rank, dim = max(len(shape), 1), dim if type(dim) is int else plain_number(dim)
    if not -rank <= dim < rank:
        rule = f"dim must be in [{-rank}, {rank - 1}] for {name} of shape {list(shape)}"
        raise invalid(op, rule, dim)
    return dim % rank


def size_along(op: str, shape: Shape, dim: int) -> int:
    dim = wrap_dim(op, shape, dim)
    return shape[dim] if len(shape) else 1


def resized(op: str, shape: Shape, dim: int, size: int) -> Shape:
    """``shape`` with ``size`` along ``dim``."""
    dim = wrap_dim(op, shape, dim)
    require(size >= 0, lambda: f"baracuda.{op}: a size must not be negative, got {size}")
    return (*shape[:dim], size, *shape[dim + 1 :])


def id_count(op: str, ids_shape: Shape, name: str = "ids") -> int:
    if len(ids_shape) > 1:
        raise invalid(op, f"{name} must be 1-D", f"shape {list(ids_shape)}")
    return size_along(op, ids_shape, 0)


def check_id_count(op: str, dim: int, **pair: Shape) -> None:
    """The second shape, of 1-D ids, has one for each row of the first along ``dim``."""
    (name, shape), (ids_name, ids_shape) = pair.items()
    dim = wrap_dim(op, shape, dim, name)
    rows, ids = size_along(op, shape, dim), id_count(op, ids_shape, ids_name)

    def message() -> str:
        rule = f"{ids_name} must have one id for each of the {rows} rows of {name} along dim {dim}"
        return str(invalid(op, rule, ids))

    require(rows == ids, message)


def reduced(op: str, shape: Shape, dim: int, ids_shape: Shape, num_segments: int) -> Shape:
    """The shape of a segment reduction's result."""
    check_id_count(op, dim, data=shape, segment_ids=ids_shape)
    return resized(op, shape, dim, num_segments)


def same_shape(op: str, shape: Shape, dim: int, ids_shape: Shape, num_segments: int) -> Shape:
    """The shape of a segment operator's result that has a row for each row of its input."""
    reduced(op, shape, dim, ids_shape, num_segments)  # For its checks.
    return shape


def selected(op: str, shape: Shape, dim: int, ids_shape: Shape) -> Shape:
    """The shape of one row for each id. As in PyTorch, one row of a 0-dim tensor is 0-dim."""
    rows = id_count(op, ids_shape)
    result = resized(op, shape, dim, rows)
    return shape if len(shape) == 0 and rows == 1 else result


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Undo the promotion of a 0-dim tensor to one row, or redo it."""
    return x if x.dim() == rank else x.reshape((1,) * rank)
