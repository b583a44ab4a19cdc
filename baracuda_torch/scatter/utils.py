"""The helper that programs import from ``torch_scatter.utils``."""

from torch import Tensor

from .._core.shapes import wrap_dim
from ._layout import aligned

__all__ = ["broadcast"]


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """``src`` expanded to the shape of ``other``, as :func:`scatter` expands its index."""
    dim = wrap_dim("broadcast", other.shape, dim)
    return src.reshape(aligned(src.shape, other.dim(), dim)).expand(other.shape)
