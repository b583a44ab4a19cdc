"""Sums that read torch-scatter's offsets, or its id for each element, as they are.

Restating those as an id for each row costs a pass, which these can mostly do without. Neither keeps
the caller's index for the backward pass, since the caller is free to overwrite it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._core import checks
from .._core.autograd import bind
from .._core.batching import batch_first, sample_shape
from .._core.native import native_op
from .._core.register import fake, sharding_rule, vmap_rule
from .._core.shapes import id_count, reduced, size_along, wrap_dim
from .._errors import invalid
from .element_ids import element_ids
from .segment import index_select, segment_mean_backward
from .segments import Segments

_offset_op = native_op("_offset_sum")
_element_op = native_op("_element_sum")


class OffsetSum(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        src, offsets, ctx.dim, ctx.mean = inputs
        ctx.shape = src.shape
        ctx.save_for_backward(offsets.clone() if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows = size_along("segment_csr", ctx.shape, ctx.dim)
        segments = Segments.from_offsets(ctx.saved_tensors[0], rows)
        if ctx.mean:
            return (segment_mean_backward(grad, segments, dim=ctx.dim).reshape(ctx.shape),)
        return (index_select(grad, ctx.dim, segments).reshape(ctx.shape),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return offset_sum(tangent, *ctx.saved_tensors, ctx.dim, ctx.mean)


class ElementSum(Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, index, ctx.size, ctx.dim = inputs
        ctx.save_for_backward(element_ids(index, ctx.size) if ctx.needs_input_grad[0] else None)
        ctx.save_for_forward(index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (index_select(grad, ctx.dim, ctx.saved_tensors[0]),)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        return element_sum(tangent, *ctx.saved_tensors, ctx.size, ctx.dim)


offset_sum = bind(_offset_op, OffsetSum)
element_sum = bind(_element_op, ElementSum)

sharding_rule(_offset_op, "replicated")
sharding_rule(_element_op, "replicated")


@fake(_offset_op)
def _offset_fake(src: Tensor, offsets: Tensor, dim: int, mean: bool) -> Tensor:
    op = "segment_csr"
    checks.check_dtype(op, "src", src.dtype, checks.FLOATS if mean else checks.NUMBERS)
    checks.check_id_list(op, "indptr", offsets)
    count = id_count(op, offsets.shape)
    if isinstance(count, int) and count == 0:
        raise invalid(op, "indptr must be one more than the segments", "none")
    wrap_dim(op, src.shape, dim, "src")
    return src.new_empty(reduced(op, src.shape, dim, [size_along(op, src.shape, dim)], count - 1))


@fake(_element_op)
def _element_fake(src: Tensor, index: Tensor, size: int, dim: int) -> Tensor:
    checks.check_dtype("scatter", "src", src.dtype, checks.NUMBERS)
    checks.check_dtype("scatter", "index", index.dtype, checks.INDICES)
    places = index.shape[0] * size * index.shape[2]
    return src.new_empty(reduced("scatter", src.shape, dim, [index.numel()], places))


@vmap_rule(_offset_op)
def _offset_vmap(info: Any, in_dims: Any, src: Tensor, offsets: Tensor, *args: Any) -> Any:
    dim, mean = wrap_dim("segment_csr", sample_shape(src, in_dims[0]), args[0]), args[1]
    src = batch_first(info, src, in_dims[0])
    if in_dims[1] is None:
        return _offset_op(src, offsets, dim + 1, mean), 0
    # The samples go end to end, each followed by a segment of the rows between it and the next.
    offsets, rows = batch_first(info, offsets, in_dims[1]).long(), src.shape[dim + 1]
    starts = torch.arange(info.batch_size, device=offsets.device).unsqueeze(1) * rows
    joined = (offsets.clamp(0, rows) + starts).flatten()
    joined = torch.cat([joined, joined.new_full((1,), info.batch_size * rows)])
    sums = _offset_op(src.movedim(0, dim).flatten(dim, dim + 1), joined, dim, mean)
    return sums.unflatten(dim, offsets.shape).narrow(dim + 1, 0, offsets.shape[1] - 1), dim


@vmap_rule(_element_op)
def _element_vmap(info: Any, in_dims: Any, src: Tensor, index: Tensor, size: int, dim: int) -> Any:
    dim = wrap_dim("scatter", sample_shape(src, in_dims[0]), dim)
    src, index = batch_first(info, src, in_dims[0]), batch_first(info, index, in_dims[1])
    sums = _element_op(src.movedim(0, dim).flatten(dim, dim + 1), index.flatten(0, 1), size, dim)
    return sums.unflatten(dim, (info.batch_size, index.shape[1] * size * index.shape[3])), dim
