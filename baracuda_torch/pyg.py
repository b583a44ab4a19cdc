"""Aggregations for the ``aggr=`` argument of any PyTorch Geometric layer.

Each is PyTorch Geometric's class of the same name, run on this package's kernels.

Example:
    >>> from torch_geometric.nn import SAGEConv
    >>> layer = SAGEConv(16, 32, aggr=MeanAggregation())
"""

from torch import Tensor

from ._core.shapes import wrap_dim
from ._errors import invalid
from .scatter import scatter, segment_csr

try:
    from torch_geometric.nn import aggr as _aggr
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "baracuda_torch.pyg needs PyTorch Geometric: pip install torch-geometric", name=error.name
    ) from error

__all__ = ["MaxAggregation", "MeanAggregation", "MinAggregation", "SumAggregation"]


class _OurKernels(_aggr.Aggregation):
    def reduce(
        self,
        x: Tensor,
        index: Tensor | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        reduce: str = "sum",
    ) -> Tensor:
        if index is not None:
            return scatter(x, index, dim, dim_size=dim_size, reduce=reduce)
        name = type(self).__name__
        if ptr is None:
            raise invalid(name, "index or ptr must be given", "neither")
        # segment_csr reduces along the last dim of its offsets.
        return segment_csr(x, ptr.reshape(*[1] * wrap_dim(name, x.shape, dim), -1), reduce=reduce)


class SumAggregation(_OurKernels, _aggr.SumAggregation):
    """The sum of each group. 16-bit floats are added in float32."""


class MeanAggregation(_OurKernels, _aggr.MeanAggregation):
    """The mean of each group; 0 for an empty one."""


class MaxAggregation(_OurKernels, _aggr.MaxAggregation):
    """Each feature's maximum; 0 for an empty group. The first of tied rows takes the gradient."""


class MinAggregation(_OurKernels, _aggr.MinAggregation):
    """Each feature's minimum; 0 for an empty group. The first of tied rows takes the gradient."""
