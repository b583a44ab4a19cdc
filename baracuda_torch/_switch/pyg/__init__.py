"""The hook on PyTorch Geometric: wrappers that get the first try at a layer's message passing.

No code but ours sees anything other than ordinary tensors. A wrapper runs a plan that was traced
apart from the program, or else calls the function that it wraps.
"""

from collections.abc import Iterator
from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch_geometric.nn import MessagePassing

from .. import semantics
from . import known, neighbors, pooling, recomputation, traced, wrappers

NEEDS = (
    "torch_geometric.nn:MessagePassing._set_jittable_templates",
    "torch_geometric.nn.pool.select.topk:topk",
    "torch._dynamo.convert_frame:compile_lock",
    *recomputation.NEEDS,
    *semantics.NEEDS,
    *traced.NEEDS,
    *wrappers.NEEDS,
)


def follow() -> None:
    _install()
    neighbors.follow()


@cache
def _install() -> None:
    """Once, since a compilation fails if a function changes under it. The wrappers then stay."""
    with import_module("torch._dynamo.convert_frame").compile_lock:
        wrappers.put(MessagePassing, "_set_jittable_templates", _wrapping_new_methods)
        pooling_module = import_module("torch_geometric.nn.pool.select.topk")
        wrappers.put(pooling_module, "topk", pooling.wrapper_of)
        for layer_type in _family(MessagePassing):
            _wrap(layer_type)
        known.install()


def _family(layer_type: Any) -> Iterator[type]:
    yield layer_type
    for child in layer_type.__subclasses__():
        yield from _family(child)


def _wrap(layer_type: type) -> None:
    for method in traced.METHODS:
        # A layer takes one of the other two when it starts or stops being explained.
        for name in (method, f"_orig_{method}", f"_jinja_{method}"):
            wrappers.put(layer_type, name, traced.wrapper_of)


def _wrapping_new_methods(stock: Any) -> Any:
    """The first layer of each class generates a ``propagate`` for that class."""

    @wraps(stock)
    def set_templates(layer: MessagePassing, *args: Any, **kwargs: Any) -> None:
        stock(layer, *args, **kwargs)
        _wrap(type(layer))

    return set_templates
