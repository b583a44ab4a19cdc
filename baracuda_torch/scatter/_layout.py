"""Restates torch-scatter's broadcast, batched and element-wise indices as 1-D ids."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._core.arguments import check_id_dtype
from .._core.dtensor import is_distributed
from .._core.shapes import Shape, wrap_dim
from .._core.torch_private import is_exporting
from .._errors import blame, invalid
from .._ops.direct_sums import element_sum, offset_sum
from .._ops.element_ids import element_ids
from .._ops.segment import index_select, segment_mean, segment_sum
from .._ops.segment_arguments import resolve_num_segments
from .._ops.segments import Segments, skipping_segments

_Function = TypeVar("_Function", bound=Callable[..., Any])


def names_the_caller(function: _Function) -> _Function:
    """For a function of a layout that calls operators: their errors name the layout's ``op``."""

    @wraps(function)
    def run(layout: "Layout", *args: Any, **options: Any) -> Any:
        try:
            return function(layout, *args, **options)
        except RuntimeError as error:
            blame(layout.op, error)
            raise

    return cast(_Function, run)


class Layout:
    """How ``num_rows`` rows along ``dim`` pair with a table of ``size`` rows.

    Where the index varies along other dims too, those next to ``dim`` are merged with it: the sizes
    ``outer`` before it and ``inner`` after it. An id is then a place in the table's merged dim.
    Merging is free for a contiguous tensor, so the data is not moved.
    """

    def __init__(
        self,
        op: str,
        index: Any,
        dim: int,
        num_rows: int,
        size: int,
        outer: Sequence[int] = (),
        inner: Sequence[int] = (),
        *,
        are_offsets: bool = False,
    ) -> None:
        """``index`` is ids, ``Segments``, offsets, or ``[outer, num_rows, inner]`` ids."""
        self.op, self.dim, self.num_rows, self.size = op, dim, num_rows, size
        self.outer, self.inner = outer, inner
        self._index, self._are_offsets = index, are_offsets
        self._ids = None if are_offsets or self.is_merged else index

    @property
    def ids(self) -> Any:
        """A 1-D tensor, or ``Segments``. It is made on first use, since a sum can do without."""
        if self._ids is None and self._are_offsets:
            self._ids = Segments.from_offsets(self._index, self.num_rows)
        elif self._ids is None:
            self._ids = element_ids(self._index, self.size)
        return self._ids

    @names_the_caller
    def group(self, make: Callable[[Tensor, int], Segments]) -> None:
        """Replace the ids by the ``Segments`` that ``make`` gives, unless they are such."""
        if not (self._are_offsets or isinstance(self.ids, Segments)):
            self._ids = make(self.ids, self.merged_length(self.size))

    @property
    def is_merged(self) -> bool:
        return len(self.outer) + len(self.inner) > 0

    @property
    def merged_dim(self) -> int:
        return self.dim - len(self.outer)

    def merged_length(self, length: int) -> int:
        return math.prod([*self.outer, length, *self.inner])

    def merge(self, x: Tensor) -> Tensor:
        return x.flatten(self.merged_dim, self.dim + len(self.inner)) if self.is_merged else x

    def split(self, x: Tensor, length: int) -> Tensor:
        """Undo ``merge`` for a tensor that then has ``length`` along ``dim``."""
        if not self.is_merged:
            return x
        return x.unflatten(self.merged_dim, (*self.outer, length, *self.inner))

    @names_the_caller
    def call(self, function: Callable[..., Any], rows: Tensor, **options: Any) -> Any:
        """The result of a segment function, still merged."""
        num_segments = self.merged_length(self.size)
        return function(self.merge(rows), self.ids, num_segments, dim=self.merged_dim, **options)

    def reduce(self, function: Callable[..., Any], rows: Tensor, **options: Any) -> Tensor:
        return self.split(self.call(function, rows, **options), self.size)

    @names_the_caller
    def sum(self, rows: Tensor, *, mean: bool = False) -> Tensor:
        # Only a list of ids can be sharded with the rows.
        is_local = not (is_distributed(rows) or is_distributed(self._index))
        if is_local and self._are_offsets:
            return offset_sum(rows, self._index, self.dim, mean)
        needs_ids = mean or torch.are_deterministic_algorithms_enabled()
        if is_local and self._ids is None and not needs_ids:
            sums = element_sum(self.merge(rows), self._index, self.size, self.merged_dim)
            return self.split(sums, self.size)
        return self.reduce(segment_mean if mean else segment_sum, rows)

    @names_the_caller
    def gather(self, table: Tensor) -> Tensor:
        return self.split(index_select(self.merge(table), self.merged_dim, self.ids), self.num_rows)

    def counts(self, like: Tensor) -> Tensor:
        """How many rows each segment has, in a shape that broadcasts to the table's."""
        return self.sum(self._ones(like, self.num_rows))

    def kept(self, like: Tensor) -> Tensor:
        """Which rows are not skipped, in a shape that broadcasts to theirs."""
        return self.gather(self._ones(like, self.size)).bool()

    def _ones(self, like: Tensor, length: int) -> Tensor:
        before, after = self.merged_dim, like.dim() - self.dim - len(self.inner) - 1
        shape = (*[1] * before, *self.outer, length, *self.inner, *[1] * after)
        return torch.ones(shape, dtype=torch.int64, device=like.device)


def scatter_layout(
    op: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    *,
    larger_out: bool = False,
) -> Layout:
    """For reducing ``src`` along ``dim``. ``larger_out`` lets ``out`` exceed it in other dims."""
    check_id_dtype(op, index, "index")
    if src.dim() == 0:
        raise invalid(op, "src must have at least one dim", "a 0-dim tensor")
    dim = wrap_dim(op, src.shape, dim)
    index = _without_expansion(op, index, src.shape, dim)
    if out is None:
        size = resolve_num_segments(op, index, size)
    else:
        size = _length_of_out(op, leading_part(out, src, dim) if larger_out else out, src, dim)
    return _from_index(op, index, src.shape, dim, size)


def segments_layout(op: str, src: Tensor, segments: Segments, dim: int, size: int | None) -> Layout:
    dim = wrap_dim(op, src.shape, dim)
    return Layout(op, segments, dim, src.shape[dim], resolve_num_segments(op, segments, size))


def leading_part(out: Tensor, src: Tensor, dim: int) -> Tensor:
    """The part of ``out`` that ``src`` reaches: no larger than it, except along ``dim``."""
    for other, (length, reached) in enumerate(zip(out.shape, src.shape)):
        # A trace would keep this choice for other sizes.
        if other != dim and (torch.jit.is_tracing() or length > reached):
            out = out.narrow(other, 0, reached)
    return out


def gather_layout(op: str, table: Tensor, index: Tensor, out: Tensor | None) -> Layout:
    """For reading ``table`` along the last dim of ``index``."""
    dim = last_dim(op, table, index, "index")
    shape = _with_length(table.shape, dim, index.shape[dim])
    if out is not None:
        _length_of_out(op, out, table, dim, shape[dim])
    return _from_index(op, _without_expansion(op, index, shape, dim), shape, dim, table.shape[dim])


def csr_layout(op: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> Layout:
    """For reducing ``src`` along the last dim of ``indptr``."""
    dim = last_dim(op, src, indptr, "indptr")
    if out is not None:
        _length_of_out(op, out, src, dim, max(indptr.shape[dim] - 1, 0))
    return _from_offsets(op, indptr, src.shape, dim)


def csr_gather_layout(op: str, table: Tensor, indptr: Tensor, out: Tensor | None) -> Layout:
    """For repeating the rows of ``table`` along the last dim of ``indptr``."""
    dim = last_dim(op, table, indptr, "indptr")
    if table.shape[dim] != max(indptr.shape[dim] - 1, 0):
        rule = f"indptr must be one longer than dim {dim} of src, which is {table.shape[dim]}"
        raise invalid(op, rule, indptr.shape[dim])
    if out is not None:
        num_rows = _length_of_out(op, out, table, dim)
    else:
        num_rows = resolve_num_segments(op, indptr - 1, None)  # The largest offset.
    return _from_offsets(op, indptr, _with_length(table.shape, dim, num_rows), dim)


def last_dim(op: str, src: Tensor, index: Tensor, name: str) -> int:
    """The dim that the COO and CSR functions work along."""
    check_id_dtype(op, index, name)
    if not 1 <= index.dim() <= src.dim():
        raise invalid(op, f"{name} must have from 1 to src's {src.dim()} dims", index.dim())
    return index.dim() - 1


def _with_length(shape: Shape, dim: int, length: int) -> Shape:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _length_of_out(op: str, out: Tensor, src: Tensor, dim: int, length: int | None = None) -> int:
    """The size of ``out`` along ``dim``, once it is known to fit."""
    if out.dtype != src.dtype or out.device != src.device:
        rule = f"out must be {src.dtype} on {src.device}, as src is"
        raise invalid(op, rule, f"{out.dtype} on {out.device}")
    if out.dim() != src.dim():
        raise invalid(op, f"out must have src's {src.dim()} dims", out.dim())
    shape = _with_length(src.shape, dim, out.shape[dim] if length is None else length)
    if out.shape != shape:
        raise invalid(op, f"out must have shape {list(shape)}", list(out.shape))
    return out.shape[dim]


def aligned(index_shape: Shape, rank: int, dim: int) -> Shape:
    """An index's shape, padded to ``rank``. A 1-D index lies along ``dim``; any other leads."""
    leading = dim if len(index_shape) == 1 else 0
    return [*[1] * leading, *index_shape, *[1] * (rank - leading - len(index_shape))]


def _without_expansion(op: str, index: Tensor, shape: Shape, dim: int) -> Tensor:
    """``index`` as 1-D if it varies along ``dim`` alone, else with size 1 where it is constant."""
    if index.dim() == 1 and index.shape[0] == shape[dim]:
        return index
    sizes = aligned(index.shape, len(shape), dim)
    if len(sizes) > len(shape) or any(a != 1 and a != b for a, b in zip(sizes, shape)):
        raise invalid(op, f"the index must broadcast to {list(shape)}", list(index.shape))
    index = index.reshape(sizes)
    # An exported or traced program does not check its inputs' strides, so they prove nothing there.
    if not (is_exporting() or torch.jit.is_tracing()):
        for other in range(len(shape)):
            if other != dim and index.shape[other] > 1 and index.stride(other) == 0:
                index = index.narrow(other, 0, 1)
    if all(other == dim or size == 1 for other, size in enumerate(index.shape)):
        return index.flatten().expand(shape[dim])
    return index


def _from_index(op: str, index: Tensor, shape: Shape, dim: int, size: int) -> Layout:
    """``index`` comes from ``_without_expansion``; ``shape`` is that of the rows."""
    if index.dim() == 1:
        return Layout(op, index, dim, shape[dim], size)
    varying = [other for other, length in enumerate(index.shape) if other == dim or length != 1]
    outer, inner = shape[varying[0] : dim], shape[dim + 1 : varying[-1] + 1]
    before, after = math.prod(outer), math.prod(inner)
    is_eager = not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if is_eager and before * size * after >= 2**63:
        raise invalid(op, "the result must have fewer than 2**63 elements", f"size {size}")
    span = (*outer, shape[dim], *inner)
    index = index.reshape(index.shape[varying[0] : varying[-1] + 1]).expand(span)
    return Layout(op, index.reshape(before, shape[dim], after), dim, shape[dim], size, outer, inner)


def _from_offsets(op: str, indptr: Tensor, shape: Shape, dim: int) -> Layout:
    """Its ids are ``Segments``, since torch-scatter's CSR functions are deterministic."""
    if indptr.shape[dim] == 0:
        indptr = indptr.new_zeros(_with_length(indptr.shape, dim, 1))
    num_rows, size = shape[dim], indptr.shape[dim] - 1
    indptr = _without_expansion(op, indptr, (*shape[:dim], size + 1), dim)
    if indptr.dim() == 1:
        return Layout(op, indptr, dim, num_rows, size, are_offsets=True)
    rows = torch.arange(num_rows, device=indptr.device).repeat(*indptr.shape[:dim], 1)
    index = torch.searchsorted(indptr.contiguous(), rows, right=True) - 1
    layout = _from_index(op, index, shape, dim, size)
    layout.group(skipping_segments)
    return layout
