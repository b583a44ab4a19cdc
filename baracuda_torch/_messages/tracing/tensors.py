"""Tensors in a trace: what may be asked of them, and how a call on them is recorded."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core.checks import FLOATS
from ..._core.native import Call
from . import calls
from .guards import Slot
from .stand_ins import (
    ContainerStandIn,
    NumberStandIn,
    TensorStandIn,
    kind_of,
    refuse,
    subject_of,
)
from .trace import INPUT, Abandon, Value, map_values, varies

if TYPE_CHECKING:
    from .tracer import Tracer

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device, type(...))
_PLAIN_FACTS = {"dtype", "device", "ndim", "is_cuda", "is_cpu", "is_sparse"}
_PLAIN_QUESTIONS = {"dim", "ndimension", "is_floating_point", "is_complex", "element_size"}


class Tensors:
    def __init__(self, tracer: Tracer, is_transformed: bool) -> None:
        self._is_transformed = is_transformed
        self._tracer, self._trace = tracer, tracer.trace
        self._used: set[Value] = set()
        self._records_gradients = self._grad_mode = torch.is_grad_enabled()
        self.known_rows: dict[Value, list[Value]] = {}  # The ids that make up an edge_index.

    def read(self, slot: Slot, is_table: bool = False) -> Value | None:
        if (found := self._tracer.numbers.signature(slot, is_table)) is None:
            return None
        shape, dtype, device, requires_grad, order = found
        if isinstance(order, str):
            fake = self._trace.empty(shape, dtype, device, order == "contiguous")
        else:  # Pointwise results take on its order of dims.
            dims = sorted(range(len(shape)), key=order.__getitem__, reverse=True)
            fake = self._trace.empty([shape[dim] for dim in dims], dtype, device)
            fake = fake.permute([dims.index(dim) for dim in range(len(dims))])
        # A tensor that `torch.func` has wrapped knows of its own level only.
        requires_grad = requires_grad or (self._is_transformed and dtype.is_floating_point)
        return self._trace.input(slot, fake, requires_grad and self._grad_mode)

    def stand_in(self, value: Value, kind: type = Tensor) -> TensorStandIn:
        return TensorStandIn(self._tracer, value, kind)

    def values_of(self, tree: Any) -> Any:
        """Traced code's arguments, as the trace holds them."""
        kind = type(tree)
        if kind is TensorStandIn or kind is NumberStandIn:
            return subject_of(tree)
        if kind is tuple or (kind in (list, ContainerStandIn) and kind_of(tree) is list):
            return kind_of(tree)([self.values_of(x) for x in tree])
        if kind is dict:
            return {key: self.values_of(x) for key, x in tree.items()}
        if kind is slice:
            return slice(*self.values_of((tree.start, tree.stop, tree.step)))
        if kind not in CONSTANTS:
            refuse(tree, " as an argument")
        return tree

    def attribute(self, x: TensorStandIn, name: str) -> Any:
        fake, size = subject_of(x).fake, self._tracer.numbers.size
        if name in _PLAIN_FACTS:
            return getattr(fake, name)
        if name in _PLAIN_QUESTIONS:
            return lambda: getattr(fake, name)()
        if name == "shape":
            return tuple(map(size, fake.shape))
        if name == "size":
            return lambda dim=None: x.shape if dim is None else size(fake.shape[dim])
        if name == "numel":
            return lambda: size(prod(fake.shape))
        if name in ("T", "mT") and (fake.dim() == 2 or name == "mT"):
            return x.transpose(-2, -1)
        if name == "data":
            return self.call("detach", operator.attrgetter("data"), (x,), {})
        if name == "type":
            return lambda dtype=None: (
                x.to(dtype) if type(dtype) is torch.dtype else refuse(x, ".type")
            )
        if name == "masked_fill_":
            return lambda mask, value: (
                self.fill(x, mask, value)
                if subject_of(x) in self._used or subject_of(x).name not in calls.OVERWRITABLE
                else self.call("masked_fill", Tensor.masked_fill_, (x, mask, value), {}, True)
            )
        if name == "where":
            return lambda condition, other: self.call(name, torch.where, (condition, x, other), {})
        if (known := calls.known_method(name)) is None:
            refuse(x, f".{name}")
        method = getattr(Tensor, name)
        return lambda *args, **kwargs: self.call(known[0], method, (x, *args), kwargs, known[1])

    def call(
        self, name: str, function: Call, args: Any, kwargs: dict[str, Any], in_place: bool = False
    ) -> Any:
        """Record a call of PyTorch's, and return the stand-in for its result."""
        if name in calls.SHAPE_ONLY:
            return self._without_its_model(name, *args, **kwargs)
        if name == "to" and len(args) == 2 and type(args[1]) is TensorStandIn:
            args = args[0], args[1].device, args[1].dtype
        if "out" in kwargs or kwargs.get("requires_grad"):
            raise Abandon(f"{name} with out or requires_grad")
        if (first := "condition" if name == "where" else "input") in kwargs and not args:
            kwargs = dict(kwargs)
            args = (kwargs.pop(first),)
        if name in ("sum", "mean"):
            kwargs = {calls.NUMPY_KEYWORDS.get(key, key): x for key, x in kwargs.items()}
            if kwargs.get("dtype") in FLOATS:
                dtype = kwargs.pop("dtype")  # Without it, autocast may widen the result.
                return self.call(name, function, (args[0].to(dtype), *args[1:]), kwargs).to(dtype)
        if name in ("max", "min") and type((*args, kwargs.get("other"))[1]) is TensorStandIn:
            name += "imum"
        values, options = self.values_of(tuple(args)), self.values_of(kwargs)
        if name == "getitem" and values[0] in self.known_rows and type(values[1]) is int:
            return self.stand_in(self.known_rows[values[0]][values[1]])
        flag = calls.INPLACE_FLAG.get(name, len(values))
        in_place = bool(in_place or options.get("inplace") or any(values[flag : flag + 1]))
        value = self._trace.value(name, function, values, options, None)
        is_factory = name in calls.FACTORIES | calls.OTHER_FACTORIES
        if not (is_factory or any(x.is_tensor for x in value.inputs)):
            raise Abandon(f"a call of {name}")
        versions = [x.fake._version for x in value.inputs if x.is_tensor]
        fake = self._trace.result_of(function, values, options)
        if versions[in_place:] != [x.fake._version for x in value.inputs if x.is_tensor][in_place:]:
            raise Abandon(f"{name} in place")
        if not isinstance(fake, (Tensor, tuple, list)):
            raise Abandon(f"a call of {name}")
        value = self._trace.value(name, function, values, options, fake)
        # Such as a cast to the same dtype, or dropout in evaluation.
        is_idle = (
            value.inputs and fake is value.inputs[0].fake and name != "detach" and not in_place
        )
        if is_idle and all(map(self._is_fixed, value.inputs)):
            return args[0] if type(args[0]) is TensorStandIn else self.stand_in(value.inputs[0])
        value.has_effect = name not in calls.PURE
        if name in calls.CUTS:
            self._check_cut(value)
        elif value.has_effect:
            self._check_sizes_stay(value)
        if in_place:
            return self._overwrite(args[0], value)
        if not isinstance(fake, (tuple, list)):
            return self.stand_in(self.add(value))
        self.add(value)
        items = (self._trace.call("item", operator.getitem, value, i) for i in range(len(fake)))
        return type(fake)([self.stand_in(self.add(item)) for item in items])

    def _is_fixed(self, x: Value) -> bool:
        return x.is_tensor or (type(x.fake) is float and self._tracer.numbers.fixed(x) is not None)

    def add(self, value: Value) -> Value:
        if not self._records_gradients and value.requires_grad:
            if value.name in calls.ALIASES or value.name == "batch_norm":
                raise Abandon(f"{value.name} under no_grad")
            value = self._on_detached_inputs(value)
        self._used.update(value.inputs)
        self._trace.values.append(value)
        return value

    def _on_detached_inputs(self, value: Value) -> Value:
        def detached(x: Value) -> Value:
            return self.add(self._trace.call("detach", Tensor.detach, x)) if x.requires_grad else x

        args, kwargs = map_values(detached, (value.args, value.kwargs))
        assert value.function is not None
        detached_value = self._trace.value(value.name, value.function, args, kwargs, value.fake)
        detached_value.has_effect = value.has_effect
        return detached_value

    @contextmanager
    def no_grad(self) -> Iterator[None]:
        earlier, self._records_gradients = self._records_gradients, False
        yield
        self._records_gradients = earlier

    def _overwrite(self, x: Any, value: Value) -> Any:
        """A write to a tensor that nothing else has seen is the same as a new tensor."""
        old = subject_of(x)
        is_fresh = old.name in calls.OVERWRITABLE and old not in self._used
        if not (is_fresh and self._records_gradients == self._grad_mode):
            where = "an input" if old.name == INPUT else "a tensor that has other uses"
            raise Abandon(f"{value.name} in place, on {where}")
        if value.name in calls.ALIASES or value.inputs.count(old) > 1:
            raise Abandon(f"{value.name} in place")
        object.__setattr__(x, "subject", self.add(value))
        return x

    def fill(self, x: TensorStandIn, mask: Any, number: Any) -> TensorStandIn:
        """``x[mask] = number`` is the same as a new tensor if no other has the memory of ``x``."""
        old = subject_of(x)
        is_mask = type(mask) is TensorStandIn and mask.dtype == torch.bool
        if not (is_mask and subject_of(mask).shape == old.shape and type(number) in (int, float)):
            raise Abandon("an assignment to a part of a tensor")
        readers = [value for value in self._trace.values if old in value.inputs]
        savers = readers if old.name in calls.OVERWRITABLE else [old]
        may_be_saved = any(value.requires_grad for value in savers)
        is_alone = {value.name for value in (old, *readers)} <= calls.PURE - calls.ALIASES
        is_plain = old.fake.is_contiguous() and self._records_gradients == self._grad_mode
        if may_be_saved or not (is_alone and is_plain):
            raise Abandon("masked_fill in place, on an input or a tensor that has other uses")
        object.__setattr__(x, "subject", subject_of(x.masked_fill(mask, number)))
        return x

    def _check_cut(self, value: Value) -> None:
        """Whether ``x[:5]`` has 5 rows, and how many pieces a split has, depends on the size."""
        if not self._trace.has_symbols or sum(x.is_tensor for x in value.inputs) > 1:
            return
        whole = value.inputs[0]
        if value.name == "getitem":
            cuts = [*filter(varies, whole.shape)] != [*filter(varies, value.shape)]
        else:
            position = 2 if value.name in ("split", "chunk") else 1
            cuts = varies(whole.shape[value.argument(position, "dim", 0)])
        if cuts or len(value.inputs) > 1:
            raise Abandon("a part of the nodes or edges")

    def _check_sizes_stay(self, value: Value) -> None:
        """A call that we know nothing of may only turn a size that varies into the same again."""
        results = value.fake if isinstance(value.fake, (tuple, list)) else [value.fake]
        if not all(isinstance(x, Tensor) for x in results):
            raise Abandon(f"a call of {value.name}")
        before = {n for x in value.inputs if x.is_tensor for n in x.shape if varies(n)}
        if value.name in calls.OTHER_FACTORIES:
            before = {x.fake for x in value.inputs if type(x.fake) is int}
            if before and not all(before <= {*x.shape} for x in results):
                raise Abandon(f"{value.name} of the number of nodes or edges")
        for x in results:
            after = {*filter(varies, x.shape)}
            if self._trace.has_symbols and not (
                after <= before and (after or not before or not x.dim())
            ):
                raise Abandon(f"{value.name} across the nodes or edges")

    def _without_its_model(self, name: str, x: Any, *args: Any, **kwargs: Any) -> Any:
        """Respell ``a.expand_as(b)`` and its like, so that ``b`` need not be in memory."""
        if name == "type_as":
            return x.to(*args, **kwargs)
        if name.endswith("_as"):
            (other,) = *args, *kwargs.values()
            return getattr(x, name.removesuffix("_as"))(other.shape)
        factory = name.removeprefix("new_").removesuffix("_like")
        if name.endswith("_like"):
            if not subject_of(x).fake.is_contiguous():
                raise Abandon(f"{name} of a strided tensor")
            args = x.shape, *args
        given = {key: value for key, value in kwargs.items() if value is not None}
        options = {"dtype": x.dtype, "device": x.device, **given}
        return self.call(factory, getattr(torch, factory), args, options)
