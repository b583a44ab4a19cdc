"""What every plan has in common. The native planner makes each choice; nothing here repeats it."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from ._core.arguments import checked_size
from ._core.in_place import write_untracked
from ._core.native import native_op
from ._errors import (
    BaracudaError,
    InvalidProblemError,
    UnsupportedError,
    WorkspaceTooSmallError,
    invalid,
    raise_if_out_of_memory,
)

_VARIANTS: list[str] = native_op("_variant_names")().split(",")
_ACCUMULATORS = (None, torch.float32, torch.int64)  # None: the data's own dtype.


@dataclass(frozen=True)
class PlanPreference:
    """Limits on the kernel that a plan may choose. ``select`` refuses those it cannot meet.

    Attributes:
        deterministic: True allows only kernels that give the same bits on every run. None follows
            ``torch.are_deterministic_algorithms_enabled()`` at ``select``.
        max_workspace_bytes: the most workspace that the kernel may need.
        variant: the name of the kernel variant to use, as in ``plan.sku.variant``.
    """

    deterministic: bool | None = None
    max_workspace_bytes: int | None = None
    variant: str | None = None


@dataclass(frozen=True)
class Sku:
    """The kernel that a plan runs.

    Attributes:
        category: the operator's family, such as "sort".
        op: the operator, such as "msort".
        dtype: the data's dtype.
        arch: the processor, such as "sm_90" or "x86_64".
        backend: "cuda" or "cpu".
        variant: the algorithm, such as "radix".
    """

    category: str
    op: str
    dtype: torch.dtype
    arch: str
    backend: str
    variant: str


@dataclass(frozen=True)
class PrecisionGuarantee:
    """What a plan's kernel promises about its arithmetic.

    Attributes:
        accumulator: the dtype that sums are kept in; the data's own if nothing is added.
        deterministic: the order of the additions does not depend on timing or thread count.
        bit_stable_on_same_hardware: the same inputs, build and device give the same bits.
        exact: a float sum is found without error and only then rounded, so it does not depend on
            the order of the rows, nor on the other segments.
    """

    accumulator: torch.dtype
    deterministic: bool
    bit_stable_on_same_hardware: bool
    exact: bool = False


@dataclass(frozen=True)
class Operand:
    """What a descriptor requires of one argument of ``run``. The kernel checks what is None."""

    name: str
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    written: bool = False


_Descriptor = TypeVar("_Descriptor")
_Self = TypeVar("_Self", bound="Plan[Any]")


class Plan(Generic[_Descriptor]):
    """One problem, and the kernel chosen for it. Make one with ``select``."""

    _CATEGORY: ClassVar[str]
    _OP: ClassVar[str]
    _DESCRIPTOR: ClassVar[type]

    def __init__(
        self,
        descriptor: _Descriptor,
        device: torch.device | str | int | None = None,
        preference: PlanPreference | None = None,
    ) -> None:
        if not isinstance(descriptor, self._DESCRIPTOR):
            rule = f"the descriptor must be a {self._DESCRIPTOR.__name__}"
            raise invalid(self._OP, rule, type(descriptor).__name__)
        self._descriptor = descriptor
        self._device = self._find_device(device)
        dtype = descriptor.dtype  # type: ignore[attr-defined]
        if not isinstance(dtype, torch.dtype):
            raise invalid(self._OP, "dtype must be a torch.dtype", repr(dtype))
        limits = self._limits(PlanPreference() if preference is None else preference)
        ordinal = self._device.index if self._device.type == "cuda" else -1
        try:
            sizes = self._sizes()
            choice = native_op(f"_{self._OP}_plan")(sizes, dtype, ordinal, *limits)
        except RuntimeError as error:
            raise _classified(error) from None
        self._variant, self._workspace_size, deterministic, accumulator = choice
        self._sku = Sku(
            self._CATEGORY,
            self._OP,
            dtype,
            _architecture(self._device),
            self._device.type,
            _VARIANTS[self._variant],
        )
        self._precision_guarantee = PrecisionGuarantee(
            _ACCUMULATORS[accumulator] or dtype,
            bool(deterministic),
            bool(deterministic),
            exact=self._sku.variant == "exact",
        )
        self._kernel = native_op(f"_{self._OP}_run")
        self._expected, self._extra_arguments = self._operands(), self._options()

    @classmethod
    def select(
        cls: type[_Self],
        descriptor: _Descriptor,
        device: torch.device | str | int | None = None,
        preference: PlanPreference | None = None,
    ) -> _Self:
        """Choose the fastest kernel that meets ``preference``. None is PyTorch's default device.

        Raises:
            InvalidProblemError: the descriptor or the preference is malformed.
            UnsupportedError: no kernel serves the dtype, the device or the preference.
        """
        return cls(descriptor, device, preference)

    @property
    def descriptor(self) -> _Descriptor:
        return self._descriptor

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def workspace_size(self) -> int:
        """The bytes of workspace that ``run`` needs."""
        return self._workspace_size

    @property
    def sku(self) -> Sku:
        return self._sku

    @property
    def precision_guarantee(self) -> PrecisionGuarantee:
        return self._precision_guarantee

    def __reduce__(self) -> tuple[Any, ...]:
        preference = PlanPreference(self.precision_guarantee.deterministic, None, self.sku.variant)
        return type(self), (self.descriptor, self.device, preference)

    def __repr__(self) -> str:
        guarantee = self.precision_guarantee
        return (
            f"{type(self).__name__}({self.descriptor}, device='{self.device}', "
            f"variant='{self.sku.variant}', workspace_size={self.workspace_size}, "
            f"accumulator={guarantee.accumulator}, deterministic={guarantee.deterministic})"
        )

    def _sizes(self) -> list[int]:
        """The descriptor's sizes as the native planner takes them."""
        raise NotImplementedError

    def _operands(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    def _options(self) -> tuple[Any, ...]:
        """The native operator's arguments between the tensors and the workspace."""
        return ()

    def _checked_fields(self, *names: str) -> list[int]:
        return [checked_size(self._OP, name, getattr(self.descriptor, name)) for name in names]

    def _find_device(self, wanted: torch.device | str | int | None) -> torch.device:
        try:
            device = torch.get_default_device() if wanted is None else torch.device(wanted)
        except (RuntimeError, TypeError):
            raise invalid(self._OP, "device must name a device", repr(wanted)) from None
        if device.type == "cpu":
            return torch.device("cpu")
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        if (device.index or 0) >= gpus:
            raise UnsupportedError(
                f"baracuda.{self._OP}: unsupported: the device must be the CPU or a CUDA device "
                f"that this PyTorch can use, got {device}"
            )
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.device("cuda", index)

    def _limits(self, preference: PlanPreference) -> tuple[bool, int | None, int | None]:
        if not isinstance(preference, PlanPreference):
            raise invalid(self._OP, "preference must be a PlanPreference", repr(preference))
        deterministic, max_bytes = preference.deterministic, preference.max_workspace_bytes
        if deterministic is None:
            deterministic = torch.are_deterministic_algorithms_enabled()
        if max_bytes is not None:
            max_bytes = checked_size(self._OP, "max_workspace_bytes", max_bytes)
        if preference.variant is None:
            return bool(deterministic), max_bytes, None
        if preference.variant not in _VARIANTS:
            rule = f"variant must be one of {', '.join(_VARIANTS)}"
            raise UnsupportedError(
                f"baracuda.{self._OP}: unsupported: {rule}, got {preference.variant!r}"
            )
        return bool(deterministic), max_bytes, _VARIANTS.index(preference.variant)

    def _check_tensor(self, operand: Operand, x: Tensor) -> None:
        name = operand.name
        if not isinstance(x, Tensor):
            raise invalid(self._OP, f"{name} must be a tensor", type(x).__name__)
        if x.device != self._device:
            raise invalid(self._OP, f"{name} must be on {self._device}", x.device)
        if operand.shape is not None and x.shape != operand.shape:
            raise invalid(self._OP, f"{name} must have shape {list(operand.shape)}", list(x.shape))
        if operand.dtype is not None and x.dtype != operand.dtype:
            raise invalid(self._OP, f"{name} must be {operand.dtype}", x.dtype)
        if x.is_neg():
            raise invalid(self._OP, f"{name} must hold its own values", "a lazily negated view")
        if operand.written and x.requires_grad and torch.is_grad_enabled():
            rule = f"autograd does not see a plan's writes, so {name} must not require grad"
            raise invalid(self._OP, rule, "requires_grad=True")

    def _check(self, tensors: Sequence[Tensor]) -> None:
        self._check_operands(tensors)
        self._call(tensors, (), None, launch=False)

    def _run(self, tensors: Sequence[Tensor], workspace: Tensor | None) -> None:
        self._check_operands(tensors)
        if workspace is not None:
            self._check_tensor(_WORKSPACE, workspace)
        available = 0 if workspace is None else workspace.numel()
        if available < self._workspace_size:
            raise WorkspaceTooSmallError(self._workspace_size, available, self._OP)
        outputs = tuple(x for operand, x in zip(self._expected, tensors) if operand.written)
        self._call(tensors, outputs, workspace, launch=True)

    def _check_operands(self, tensors: Sequence[Tensor]) -> None:
        for operand, x in zip(self._expected, tensors):
            self._check_tensor(operand, x)

    def _call(
        self,
        tensors: Sequence[Tensor],
        outputs: tuple[Tensor, ...],
        workspace: Tensor | None,
        launch: bool,
    ) -> None:
        arguments = (*tensors, *self._extra_arguments, workspace, self._variant, launch)
        try:
            write_untracked(self._kernel, outputs, *arguments)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise _classified(error) from None


_WORKSPACE = Operand("workspace", None, torch.uint8)


def _architecture(device: torch.device) -> str:
    if device.type == "cpu":
        return platform.machine()
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}"


def _classified(error: RuntimeError) -> BaracudaError:
    """A native error as one of the package's types. Only its message crosses the stable ABI."""
    message = str(error)
    if ": unsupported: " in message or isinstance(error, NotImplementedError):
        return UnsupportedError(message)
    return InvalidProblemError(message)
