"""The seven plans, and the descriptors of their problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from ._core.arguments import Number, checked_size, split_scalar
from ._core.shapes import resized, wrap_dim
from ._errors import invalid
from ._ops.fill import fill_
from ._plan import Operand, Plan


@dataclass(frozen=True)
class MsortDescriptor:
    """``batch`` rows of ``row_len`` keys to sort."""

    batch: int
    row_len: int
    descending: bool
    dtype: torch.dtype


class MsortPlan(Plan[MsortDescriptor]):
    """:func:`msort` of the rows of a matrix."""

    _CATEGORY, _OP, _DESCRIPTOR = "sort", "msort", MsortDescriptor

    def can_implement(self, input: Tensor, values: Tensor, indices: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((input, values, indices))

    def run(
        self, input: Tensor, values: Tensor, indices: Tensor, workspace: Tensor | None = None
    ) -> None:
        """Sort ``input`` into ``values`` and ``indices``, which may be int32 or int64."""
        self._run((input, values, indices), workspace)

    def _sizes(self) -> list[int]:
        return self._checked_fields("batch", "row_len")

    def _operands(self) -> tuple[Operand, ...]:
        shape, dtype = tuple(self._sizes()), self.descriptor.dtype
        return (
            Operand("input", shape, dtype),
            Operand("values", shape, dtype, written=True),
            Operand("indices", shape, None, written=True),
        )

    def _options(self) -> tuple[Any, ...]:
        return (bool(self.descriptor.descending),)


@dataclass(frozen=True)
class MsortBackwardDescriptor:
    """``batch`` rows of ``row_len`` gradients to put back in their order before a sort."""

    batch: int
    row_len: int
    dtype: torch.dtype


class MsortBackwardPlan(Plan[MsortBackwardDescriptor]):
    """:func:`msort_backward` of the rows of a matrix."""

    _CATEGORY, _OP, _DESCRIPTOR = "sort", "msort_backward", MsortBackwardDescriptor

    def can_implement(self, dy: Tensor, indices: Tensor, dx: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((dy, indices, dx))

    def run(self, dy: Tensor, indices: Tensor, dx: Tensor, workspace: Tensor | None = None) -> None:
        """Set ``dx[indices[i]] = dy[i]`` in each row."""
        self._run((dy, indices, dx), workspace)

    def _sizes(self) -> list[int]:
        return self._checked_fields("batch", "row_len")

    def _operands(self) -> tuple[Operand, ...]:
        shape, dtype = tuple(self._sizes()), self.descriptor.dtype
        return (
            Operand("dy", shape, dtype),
            Operand("indices", shape, None),
            Operand("dx", shape, dtype, written=True),
        )


@dataclass(frozen=True)
class IndexAddDescriptor:
    """A ``src`` to add along ``add_dim`` into a ``dst`` that has ``dst_dim_size`` there."""

    src_shape: Sequence[int]
    add_dim: int
    dst_dim_size: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        if isinstance(self.src_shape, Sequence):  # A list could change after ``select``.
            object.__setattr__(self, "src_shape", tuple(self.src_shape))


class IndexAddPlan(Plan[IndexAddDescriptor]):
    """:func:`index_add_` with ``alpha=1``."""

    _CATEGORY, _OP, _DESCRIPTOR = "index", "index_add", IndexAddDescriptor

    def can_implement(self, src: Tensor, idx: Tensor, dst: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((src, idx, dst))

    def run(self, src: Tensor, idx: Tensor, dst: Tensor, workspace: Tensor | None = None) -> None:
        """Accumulate: ``dst[idx[i]] += src[i]`` along ``add_dim``."""
        self._run((src, idx, dst), workspace)

    def _sizes(self) -> list[int]:
        shape, dim = self.descriptor.src_shape, self.descriptor.add_dim
        if not isinstance(shape, tuple) or not shape:
            raise invalid(self._OP, "src_shape must list at least one size", repr(shape))
        if not isinstance(dim, int):
            raise invalid(self._OP, "add_dim must be an integer", repr(dim))
        shape = [checked_size(self._OP, "each size in src_shape", size) for size in shape]
        dim = wrap_dim(self._OP, shape, dim)
        parts = prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :])
        sizes = [checked_size(self._OP, "the product of src_shape", part) for part in parts]
        return sizes + self._checked_fields("dst_dim_size")

    def _operands(self) -> tuple[Operand, ...]:
        shape, dim = tuple(self.descriptor.src_shape), self.descriptor.add_dim
        dst_shape = tuple(resized(self._OP, shape, dim, int(self.descriptor.dst_dim_size)))
        return (
            Operand("src", shape, self.descriptor.dtype),
            Operand("idx", (shape[dim],), None),
            Operand("dst", dst_shape, self.descriptor.dtype, written=True),
        )

    def _options(self) -> tuple[Any, ...]:
        return (self.descriptor.add_dim,)


@dataclass(frozen=True)
class UnsortedSegmentMeanDescriptor:
    """``num_inputs`` rows of ``embedding_dim`` values to average into ``num_segments``."""

    num_inputs: int
    embedding_dim: int
    num_segments: int
    dtype: torch.dtype


class UnsortedSegmentMeanPlan(Plan[UnsortedSegmentMeanDescriptor]):
    """:func:`segment_mean` of the rows of a matrix."""

    _CATEGORY, _OP, _DESCRIPTOR = "segment", "segment_mean", UnsortedSegmentMeanDescriptor

    def can_implement(self, input: Tensor, segment_ids: Tensor, output: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((input, segment_ids, output))

    def run(
        self, input: Tensor, segment_ids: Tensor, output: Tensor, workspace: Tensor | None = None
    ) -> None:
        """Overwrite each row of ``output`` with its segment's mean, or 0 if that is empty."""
        self._run((input, segment_ids, output), workspace)

    def _sizes(self) -> list[int]:
        return self._checked_fields("num_inputs", "embedding_dim", "num_segments")

    def _operands(self) -> tuple[Operand, ...]:
        rows, width, segments = self._sizes()
        dtype = self.descriptor.dtype
        return (
            Operand("input", (rows, width), dtype),
            Operand("segment_ids", (rows,), None),
            Operand("output", (segments, width), dtype, written=True),
        )


@dataclass(frozen=True)
class SegmentMeanBackwardDescriptor:
    """The gradient of the mean that an ``UnsortedSegmentMeanDescriptor`` describes."""

    num_inputs: int
    embedding_dim: int
    num_segments: int
    dtype: torch.dtype


class SegmentMeanBackwardPlan(Plan[SegmentMeanBackwardDescriptor]):
    """:func:`segment_mean_backward` of the rows of a matrix."""

    _CATEGORY, _OP, _DESCRIPTOR = "segment", "segment_mean_backward", SegmentMeanBackwardDescriptor

    def can_implement(self, dy: Tensor, segment_ids: Tensor, dx: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((dy, segment_ids, dx))

    def run(
        self, dy: Tensor, segment_ids: Tensor, dx: Tensor, workspace: Tensor | None = None
    ) -> None:
        """Set ``dx[i] = dy[id[i]] / count[id[i]]``."""
        self._run((dy, segment_ids, dx), workspace)

    def _sizes(self) -> list[int]:
        return self._checked_fields("num_inputs", "embedding_dim", "num_segments")

    def _operands(self) -> tuple[Operand, ...]:
        rows, width, segments = self._sizes()
        dtype = self.descriptor.dtype
        return (
            Operand("dy", (segments, width), dtype),
            Operand("segment_ids", (rows,), None),
            Operand("dx", (rows, width), dtype, written=True),
        )


@dataclass(frozen=True)
class TraceDescriptor:
    """An ``n`` by ``n`` matrix whose diagonal is to be summed."""

    n: int
    dtype: torch.dtype


class TracePlan(Plan[TraceDescriptor]):
    """:func:`trace` of one square matrix."""

    _CATEGORY, _OP, _DESCRIPTOR = "trace", "trace", TraceDescriptor

    def can_implement(self, x: Tensor, y: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((x, y))

    def run(self, x: Tensor, y: Tensor, workspace: Tensor | None = None) -> None:
        """Write the trace of ``x`` to the 0-dim ``y``, which is int64 for integers."""
        self._run((x, y), workspace)

    def _sizes(self) -> list[int]:
        return self._checked_fields("n")

    def _operands(self) -> tuple[Operand, ...]:
        n, dtype = self.descriptor.n, self.descriptor.dtype
        return (
            Operand("x", (n, n), dtype),
            Operand("y", (), dtype if dtype.is_floating_point else torch.int64, written=True),
        )


@dataclass(frozen=True)
class FillDescriptor:
    """``numel`` elements to set to ``value``."""

    numel: int
    value: Number
    dtype: torch.dtype


class FillPlan(Plan[FillDescriptor]):
    """:func:`fill_` of a tensor of any shape."""

    _CATEGORY, _OP, _DESCRIPTOR = "fill", "fill", FillDescriptor

    def can_implement(self, output: Tensor) -> None:
        """Raise the error that ``run`` would raise for these tensors, if any."""
        self._check((output,))

    def run(self, output: Tensor, workspace: Tensor | None = None) -> None:
        """Set every element of ``output`` to the descriptor's value."""
        self._run((output,), workspace)

    def _sizes(self) -> list[int]:
        # Filling one element refuses, already at ``select``, a value that the dtype cannot hold.
        fill_(torch.empty(1, dtype=self.descriptor.dtype, device="cpu"), self.descriptor.value)
        return self._checked_fields("numel")

    def _operands(self) -> tuple[Operand, ...]:
        return (Operand("output", None, self.descriptor.dtype, written=True),)

    def _options(self) -> tuple[Any, ...]:
        return split_scalar(self._OP, "value", self.descriptor.value)

    def _check_operands(self, tensors: Sequence[Tensor]) -> None:
        super()._check_operands(tensors)
        if tensors[0].numel() != self.descriptor.numel:
            rule = f"output must have {self.descriptor.numel} elements"
            raise invalid(self._OP, rule, tensors[0].numel())
