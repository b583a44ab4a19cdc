"""Calls an operator so that ``torch.compile`` and ``torch.jit.trace`` record the right numbers.

Each shows a number as something else. Under ``torch.compile`` a NumPy scalar is an array. Under
``torch.jit.trace`` a size is a 0-dim tensor, whose value a direct call would freeze.
"""

import linecache
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._errors import invalid, raise_if_out_of_memory, unsupported
from .native import library, public_name
from .torch_private import is_jit_tracing, jit_script, jit_trace_so_far, schema_of


def dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    """``op(*args, **kwargs)`` in any mode. ``op`` is an overload, as ``ops.NAME.default`` is."""
    # Not only while compiling: after a graph break the numbers come back here as arrays.
    args = tuple([plain_number(value) for value in args])
    kwargs = {name: plain_number(value) for name, value in kwargs.items()}
    if is_dynamo_compiling():
        return op(*args, **kwargs)
    try:
        return _call_in_trace(op, args, kwargs) if is_jit_tracing() else op(*args, **kwargs)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def plain_number(value: Any) -> Any:
    """A NumPy scalar as a Python number, in a way that compiles. Anything else is left alone."""
    if type(value).__module__ != "numpy" or getattr(value, "ndim", None) != 0:
        return value
    if not is_dynamo_compiling():
        return value.item()
    x = torch.as_tensor(value)
    if x.is_complex():
        return value
    return float(x) if x.is_floating_point() else bool(x) if x.dtype == torch.bool else int(x)


def is_traced_size(size: Any) -> bool:
    """Whether ``size`` is the integer tensor that stands for a size under ``torch.jit.trace``."""
    return isinstance(size, Tensor) and torch.jit.is_tracing() and not size.is_floating_point()


def check_same_size(op: str, rule: str, size: Any, expected: Any) -> None:
    """Raise unless the sizes are equal, in every replay of a ``torch.jit.trace`` too.

    ``rule`` has ``{}`` in the place of the expected size.
    """
    if is_traced_size(size) or is_traced_size(expected):
        error = f"RuntimeError({str(invalid(op, rule, '{}'))!r}.format(int(b), int(a)))"
        check = _scripted(f"def call(a, b):\n  if int(a) != int(b):\n    raise {error}\n  return a")
        check(*(x if isinstance(x, Tensor) else torch.full((), x) for x in (size, expected)))
    elif size != expected:
        raise invalid(op, rule.format(expected), size)


def refuse_frozen_sizes(op: Any) -> None:
    """Have a direct call of ``op`` raise where ``torch.jit.trace`` may have frozen a size."""

    def record(*args: Any, **kwargs: Any) -> Any:
        # The sizes are plain integers by now. They were constants if nothing traced could be one.
        graph = jit_trace_so_far()
        if graph is None or _could_be_frozen(graph, [*args, *kwargs.values()]):
            rule = "torch.jit.trace follows sizes only through the functions of baracuda_torch"
            raise unsupported(public_name(op), rule, "a call through torch.ops")
        return _call_in_trace(op, args, kwargs)

    if "SymInt" in str(schema_of(op)):
        library.impl(op, record, "Tracer")


def _could_be_frozen(graph: Any, arguments: list[Any]) -> bool:
    """Whether the trace has computed, from its inputs, an integer that may be among these."""
    numbers = [n for x in arguments for n in (x if isinstance(x, list) else [x]) if type(n) is int]
    varying = {value.unique(): value for value in graph.inputs()}
    for node in graph.nodes():
        if node.kind() != "prim::TracedAttr" and any(x.unique() in varying for x in node.inputs()):
            varying.update((value.unique(), value) for value in node.outputs())
    return any(_could_be_among(value, numbers) for value in varying.values())


def _could_be_among(value: Any, numbers: list[int]) -> bool:
    kind, maker = value.type(), value.node()
    if kind.kind() != "TensorType" or kind.scalarType() not in ("Long", "Int"):
        return False
    if maker.kind() == "prim::NumToTensor" and maker.input().node().kind() == "aten::size":
        measured, dim = maker.input().node().inputs()
        if measured.isCompleteTensor() and dim.toIValue() is not None:
            return measured.type().sizes()[dim.toIValue()] in numbers
    return all(size == 1 for size in kind.sizes() or ())


def _call_in_trace(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A scripted function is recorded whole, so it turns tensors into sizes at every replay."""
    parameters: list[str] = []
    inputs: list[Any] = []

    def spell(value: Any, kind: str) -> str:
        if value is None:
            return "None"
        if isinstance(value, (list, tuple)):
            return f"torch.jit.annotate(list[int], [{', '.join(spell(v, 'int') for v in value)}])"
        name = f"x{len(inputs)}"
        is_tensor, kind = isinstance(value, Tensor), kind.removeprefix("Optional[").rstrip("]")
        if kind == "number":
            kind = "float" if is_tensor else type(value).__name__
        parameters.append(f"{name}: {'Tensor' if is_tensor else kind}")
        inputs.append(value)
        return f"{kind}({name})" if is_tensor and kind != "Tensor" else name

    kinds = {argument.name: str(argument.type) for argument in schema_of(op).arguments}
    given = {**dict(zip(kinds, args)), **kwargs}
    spelt = ", ".join(f"{name}={spell(value, kinds[name])}" for name, value in given.items())
    call = f"torch.ops.{op.name().replace('::', '.')}({spelt})"
    returns = bool(schema_of(op).returns)
    body = f"return {call}" if returns else f"{call}\n  return x0"  # A trace cannot hold None.
    result = _scripted(f"def call({', '.join(parameters)}):\n  {body}\n")(*inputs)
    return result if returns else None


@cache
def _scripted(source: str) -> Any:
    """The TorchScript function ``call`` that ``source`` defines. It is saved with a trace."""
    filename = f"<baracuda_torch {hash(source)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    names = {"__name__": __name__, "torch": torch, "Tensor": Tensor}
    exec(compile(source, filename, "exec"), names)
    return jit_script(names["call"])
