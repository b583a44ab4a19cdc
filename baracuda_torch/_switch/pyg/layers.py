"""Tells how far a layer of PyTorch Geometric can be trusted with lazy rows."""

import math
from functools import lru_cache
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
import torch_geometric

from .recipe import Scope

NEEDS = (
    "torch_geometric.nn.models.schnet:CFConv",
    "torch.nn.modules.module:_has_any_global_hook",
    "torch:nn.Module._compiled_call_impl",
)

_LAYER_HOOKS = (
    "_propagate_forward_pre_hooks",
    "_message_forward_pre_hooks",
    "_message_forward_hooks",
    "_aggregate_forward_pre_hooks",
    "_aggregate_forward_hooks",
    "_edge_update_forward_hooks",
)
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The methods that lie between a layer's forward and its gathers or its softmax.
_STEPS = {
    *("_index_select", "_lift", "_collect", "collect", "edge_collect"),
    *("propagate", "edge_updater", "message", "edge_update"),
}
# Names by which code asks for a tensor's gradient, or hands it to a kernel or compiler of its own.
_TELLTALES = {"grad", "backward", "register_hook", "retain_grad", "apply", "compile"}
_UNSEALED = Scope(sealed=False)


@lru_cache
def _sealed_layers() -> dict[object, type]:
    """Layers that change nothing between a gather and its sum, by the code of their forward.

    Nor does fusing them keep any tensor of the caller's for the backward pass that was not kept.
    """
    nn = torch_geometric.nn
    layers = nn.GCNConv, nn.SAGEConv, nn.GINConv, nn.GATConv, nn.GATv2Conv, nn.TransformerConv
    return {layer.forward.__code__: layer for layer in (*layers, nn.models.schnet.CFConv)}


def is_watched(layer: Any) -> bool:
    """Whether a hook could see the per-edge tensors, or ask for their gradients."""
    aggregation = layer.aggr_module
    return bool(
        layer.explain
        or any(getattr(layer, hooks, True) for hooks in _LAYER_HOOKS)
        or (aggregation is not None and any(getattr(aggregation, x) for x in _MODULE_HOOKS))
        or torch.nn.modules.module._has_any_global_hook()
    )


def needs_real_rows(layer: Any) -> bool:
    parts = (*layer.modules(), *vars(layer).values())
    return _has_telltales(layer.__class__) or any(map(_is_compiled, parts))


def _is_compiled(part: object) -> bool:
    """Whether this came from ``torch.compile``, or is an extension module."""
    names = vars(part) if isinstance(part, (FunctionType, ModuleType, torch.nn.Module)) else {}
    if isinstance(part, ModuleType):
        return str(names.get("__file__")).endswith(".so") and part is not math
    return (
        "_torchdynamo_orig_callable" in names
        or bool(names.get("_compiled_call_impl"))
        or "dynamo_ctx" in names
    )


@lru_cache
def _has_telltales(layer_type: type) -> bool:
    """Whether a method that the user wrote, and that may run in a call, has one of the names."""
    own = [
        x
        for x in layer_type.__mro__
        if x.__module__.split(".")[0] not in ("torch", "torch_geometric")
    ]
    for name, method in (item for owner in own for item in vars(owner).items()):
        if isinstance(method, FunctionType) and name not in ("__init__", "reset_parameters"):
            names = method.__code__.co_names
            used = method, *map(method.__globals__.get, names)
            if not _TELLTALES.isdisjoint(names) or any(map(_is_compiled, used)):
                return True
    return False


def scope_of(frame: FrameType | None) -> Scope:
    """The scope of the layer's forward that led to ``frame``.

    It is stored in that call's own frame, so no grouping can outlive the call, however it ends.
    """
    while frame is not None and frame.f_code.co_name in _STEPS:
        frame = frame.f_back
    if frame is None or frame.f_code not in _sealed_layers():
        return _UNSEALED
    names = frame.f_locals
    if "baracuda scope" not in names:
        names["baracuda scope"] = Scope(_is_sealed(names["self"], _sealed_layers()[frame.f_code]))
    return names["baracuda scope"]


def _is_sealed(layer: Any, known_type: type) -> bool:
    aggr = torch_geometric.nn.aggr
    plain = type(layer.aggr_module) in (aggr.SumAggregation, aggr.MeanAggregation)
    patched = {"message", "aggregate", "edge_update"} & vars(layer).keys()
    return plain and not patched and not is_watched(layer) and type(layer) is known_type
