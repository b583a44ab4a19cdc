"""For PyTorch Geometric: ``pad_batch``, and aggregations for the ``aggr=`` of any layer.

Each aggregation is PyTorch Geometric's class of the same name, run on this package's kernels.
Called directly, each also takes a ``Segments`` as its ``index``.

Example:
    >>> from torch_geometric.nn import SAGEConv
    >>> layer = SAGEConv(16, 32, aggr=MeanAggregation())
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from ._core.shapes import wrap_dim
from ._errors import invalid
from ._ops.segment_arguments import resolve_num_segments
from ._ops.segment_sort import segment_median, segment_quantile
from ._ops.segments import Segments
from .scatter._layout import Layout, csr_layout, scatter_layout, segments_layout
from .scatter._reductions import SEGMENT_REDUCTIONS, total

try:
    from torch_geometric.nn import aggr as _aggr
    from torch_geometric.nn.aggr.fused import FusedAggregation as _Fused
    from torch_geometric.nn.resolver import aggregation_resolver as _resolve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "baracuda_torch.pyg needs PyTorch Geometric: pip install torch-geometric", name=error.name
    ) from error
except AttributeError as error:
    if error.obj is not torch.jit:
        raise
    raise ImportError(
        f"baracuda_torch.pyg: PyTorch Geometric needs torch.jit.{error.name}, which PyTorch "
        f"{torch.__version__} lacks: pip install 'torch<2.16'"
    ) from error

from ._padding import pad_batch

__all__ = [
    "MaxAggregation",
    "MeanAggregation",
    "MedianAggregation",
    "MinAggregation",
    "QuantileAggregation",
    "SumAggregation",
    "pad_batch",
]


class _OurKernels(_aggr.Aggregation):
    def __call__(
        self,
        x: Tensor,
        index: Tensor | Segments | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        **options: Any,
    ) -> Tensor:
        if isinstance(index, Segments):  # The base class's checks need a tensor.
            options |= {"index": index, "ptr": ptr, "dim_size": dim_size, "dim": dim}
            return torch.nn.Module.__call__(self, x, **options)
        if torch.jit.is_tracing() and index is not None and ptr is None:
            # The base class would freeze the number of groups, and we would skip later ones.
            dim_size = resolve_num_segments(type(self).__name__, index, dim_size)
        return super().__call__(x, index, ptr, dim_size, dim, **options)

    def layout(
        self,
        x: Tensor,
        index: Tensor | Segments | None,
        ptr: Tensor | None,
        dim_size: int | None,
        dim: int,
    ) -> Layout:
        name = type(self).__name__
        if isinstance(index, Segments):
            return segments_layout(name, x, index, dim, dim_size)
        if index is not None:
            return scatter_layout(name, x, index, dim, None, dim_size)
        if ptr is None:
            raise invalid(name, "index or ptr must be given", "neither")
        # Offsets lie along their last dim.
        return csr_layout(name, x, ptr.reshape(*[1] * wrap_dim(name, x.shape, dim), -1), None)

    def reduce(
        self,
        x: Tensor,
        index: Tensor | Segments | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
        reduce: str = "sum",
    ) -> Tensor:
        layout = self.layout(x, index, ptr, dim_size, dim)
        if reduce == "mean" and not (x.is_floating_point() or x.is_complex()):
            return total(layout, x.long(), None) / layout.counts(x).clamp(min=1)
        return SEGMENT_REDUCTIONS[reduce](layout, x, None)


class SumAggregation(_OurKernels, _aggr.SumAggregation):
    """The sum of each group. 16-bit floats are added in float32."""


class MeanAggregation(_OurKernels, _aggr.MeanAggregation):
    """The mean of each group; 0 for an empty one. Integers give floats."""


class MaxAggregation(_OurKernels, _aggr.MaxAggregation):
    """Each feature's maximum; 0 for an empty group. The first of tied rows takes the gradient."""


class MinAggregation(_OurKernels, _aggr.MinAggregation):
    """Each feature's minimum; 0 for an empty group. The first of tied rows takes the gradient."""


class _OurOrder(_OurKernels):
    """Aggregations that read each group in sorted order. A group that holds NaN gives NaN."""

    def statistics(self) -> list[Callable[..., Tensor]]:
        """A segment function for each quantile."""
        raise NotImplementedError

    def forward(
        self,
        x: Tensor,
        index: Tensor | Segments | None = None,
        ptr: Tensor | None = None,
        dim_size: int | None = None,
        dim: int = -2,
    ) -> Tensor:
        layout, statistics = self.layout(x, index, ptr, dim_size, dim), self.statistics()
        if len(statistics) > 1:
            layout.group(Segments.from_ids)
        results = [layout.reduce(statistic, x) for statistic in statistics]
        if self.fill_value != 0:
            is_empty = layout.counts(x) == 0
            results = [result.masked_fill(is_empty, self.fill_value) for result in results]
        if len(results) == 1:
            return results[0]
        # The quantiles lie side by side in the dim after the groups.
        after = layout.dim + 1
        return torch.cat(results, after) if after < x.dim() else torch.stack(results, after)


class QuantileAggregation(_OurOrder, _aggr.QuantileAggregation):
    """Each feature's quantiles, by :func:`baracuda_torch.segment_quantile`."""

    def statistics(self) -> list[Callable[..., Tensor]]:
        qs = self._q if isinstance(self._q, (list, tuple)) else [self._q]
        return [partial(segment_quantile, q=q, interpolation=self.interpolation) for q in qs]


class MedianAggregation(_OurOrder, _aggr.MedianAggregation):
    """Each feature's lower middle value, by :func:`baracuda_torch.segment_median`."""

    def statistics(self) -> list[Callable[..., Tensor]]:
        return [segment_median]


class _OneByOne(_Fused):
    """What a ``FusedAggregation`` becomes when it is given one of ours."""

    def __init__(self, aggrs: list[_aggr.Aggregation]) -> None:
        _aggr.Aggregation.__init__(self)
        self.aggrs = torch.nn.ModuleList(aggrs)

    def forward(self, x: Tensor, *groups: Any, **options: Any) -> list[Tensor]:
        return [aggregation(x, *groups, **options) for aggregation in self.aggrs]


def _let_fused_aggregation_take_ours() -> None:
    """Listing ours as fusable would not do: it, and ``aggr=[...]``, would then skip our kernels."""
    fuse = _Fused.__init__

    @wraps(fuse)
    def initialise(self: Any, aggrs: Any) -> None:
        if isinstance(aggrs, (list, tuple)) and any(isinstance(a, _OurKernels) for a in aggrs):
            self.__class__ = _OneByOne
            self.__init__([_resolve(each) for each in aggrs])
        else:
            fuse(self, aggrs)

    _Fused.__init__ = initialise


_let_fused_aggregation_take_ours()
