"""The hook on PyTorch Geometric: lazy gathers, and our aggregation, softmax and pooling."""

import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
import torch_geometric
from torch import Tensor

from ... import segment_softmax, segment_sort, segment_sum
from .. import report, semantics, settings, thresholds
from ..semantics import (
    FLOATS,
    ID_DTYPES,
    PLAIN_TYPES,
    autocast_sum_dtype,
    known_to_be_bad,
    strict_segments,
)
from . import layers, lazy
from .diversion import divert
from .recipe import Recipe, Step

NEEDS = (
    "torch_geometric.nn:MessagePassing._index_select_safe",
    "torch_geometric.nn.pool.select.topk:topk",
    "torch_geometric:Index.as_tensor",
    *layers.NEEDS,
    *lazy.NEEDS,
    *semantics.NEEDS,
)

_TYPICAL_HEADS = 4
_REDUCTIONS = {"sum": "sum", "add": "sum", "mean": "mean"}
_EXTREMA = {"max": "max", "amax": "max", "min": "min", "amin": "min"}


_undo = ExitStack()


def follow() -> None:
    _undo.close()
    if settings.enabled:
        install(_undo)


def install(undo: ExitStack) -> None:
    from torch_geometric import nn, utils
    from torch_geometric.nn.pool.select.topk import topk

    stock_gather = nn.MessagePassing._index_select_safe

    # TorchScript and Dynamo never enter this method.
    def gather(layer: Any, table: Tensor, index: Tensor) -> Tensor:
        rows = _gather(layer, table, index, sys._getframe(1))
        if not isinstance(rows, str):
            return rows
        report.count("MessagePassing.propagate", "declined", rows)
        return stock_gather(layer, table, index)

    nn.MessagePassing._index_select_safe = gather
    undo.callback(setattr, nn.MessagePassing, "_index_select_safe", stock_gather)
    for function, route in ((utils.scatter, _scatter), (utils.softmax, _softmax), (topk, _topk)):
        divert(function, f"torch_geometric {function.__name__}", route, undo)


def _plain_ids(index: Any, rows: Tensor) -> Tensor | None:
    if type(index) is torch_geometric.Index:
        index = index.as_tensor()
    if type(index) is not Tensor or index.dim() != 1 or index.dtype not in ID_DTYPES:
        return None
    return index if index.device == rows.device else None


def _gather(layer: Any, table: Tensor, index: Tensor, caller: FrameType) -> Tensor | str:
    if type(table) not in PLAIN_TYPES or not semantics.in_plain_eager_mode():
        return "a tensor subclass, transform or tracer"
    if not (table.dim() and table.numel()):
        return "too small"
    row = table.numel() // table.shape[0]
    # A message with a second argument, such as weights, would move the rows at least twice.
    moved = index.numel() * row * min(len(vars(layer).get("_user_args", ())) or 1, 2)
    small = thresholds.too_small("layer", "cuda" if table.is_cuda else "cpu", moved, row)
    # Even a small gather of attention scores tells the softmax which graph the layer will need.
    if small and not vars(layer).get("_edge_user_args"):
        return small
    if table.layout != torch.strided or not (table.is_cuda or table.is_cpu):
        return "sparse, or on another device"
    if layer.node_dim not in (0, -table.dim()):
        return "nodes not along dim 0"
    ids = _plain_ids(index, table)
    if ids is None or table.dtype not in FLOATS:
        return "dtype"
    scope = layers.scope_of(caller)
    scope.note_gather(ids, table.shape[0])
    if small:
        return small
    if layers.is_watched(layer):
        return "hooks on the layer"
    if not scope.sealed and layers.needs_real_rows(layer):
        return "the layer's own gradients, Functions or compiled code"
    if not ids.numel() or known_to_be_bad(ids, table.shape[0]):
        return "no ids, or one out of range"
    return lazy.put_off(Recipe(Step.ROWS, scope, table.dtype, scope.keep(ids), scope.keep(table)))


def _scatter(
    src: Any, index: Any, dim: int = 0, dim_size: Any = None, reduce: str = "sum"
) -> Tensor | str | None:
    if (recipe := lazy.recipe_of(src)) is None:
        return None  # PyTorch Geometric's own code leads to the eager routes.
    ids = _plain_ids(index, recipe.table)
    if ids is None or dim not in (0, -len(recipe.shape)) or type(dim_size) is not int:
        return "not whole rows by one list of ids"
    if reduce in _EXTREMA and src.requires_grad:
        return "tied maxima share their gradient"
    if (reduction := (_REDUCTIONS | _EXTREMA).get(reduce)) is None:
        return "another reduction"
    result = recipe.aggregated(ids, dim_size, reduction)
    if not isinstance(result, str):
        report.count("torch_geometric scatter", "fused", "aggregate")
        lazy.mark_bypassed(result, src)
    return result


def _softmax(
    src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
) -> Tensor | str | None:
    if type(src) not in (*PLAIN_TYPES, lazy.LazyRows) or not semantics.in_plain_eager_mode():
        return "a tensor subclass, transform or tracer"
    # Between here and the layer's method lie the diversion and the body that calls it.
    scope, elements = layers.scope_of(sys._getframe(3)), src.numel()
    # The length of the rows decides whether a grouping pays, unless one is made anyway.
    grouped_anyway = scope.sealed or settings.sums_must_repeat() or not elements or not src.dim()
    row = _TYPICAL_HEADS if grouped_anyway else elements // len(src)
    if reason := thresholds.too_small("softmax", src.device.type, elements, row):
        return reason
    if ptr is not None:
        return "grouped by ptr"
    ids = _plain_ids(index, src)
    if ids is None or not src.numel() or dim not in (0, -src.dim()) or ids.shape != src.shape[:1]:
        return "not whole rows by one list of ids"
    size = int(ids.max()) + 1 if num_nodes is None else num_nodes
    if src.dtype not in FLOATS or type(size) is not int:
        return "dtype"
    if not src.is_contiguous():
        return "not contiguous"  # PyTorch Geometric's result would follow its strides.
    if known_to_be_bad(ids, size):
        return "an id out of range"
    graph = scope.graph_into(ids, size)
    segments = strict_segments(ids, size) if graph is None else graph.by_target
    shares = segment_softmax(src.to(autocast_sum_dtype(src, src.dtype)), segments)
    # Scores that are all -inf give 0 in our softmax, and NaN in PyTorch Geometric's.
    totals = segment_sum(shares.detach(), segments)
    shares.data.add_((0 / totals).index_select(0, ids))
    report.count("torch_geometric softmax", "fused", "segment_softmax")
    # Backward keeps our result, and a caller that we do not know may edit its own.
    return shares.clone() if graph is None else shares


def _topk(
    x: Any, ratio: Any, batch: Any, min_score: Any = None, tol: float = 1e-7
) -> Tensor | str | None:
    """The best nodes of each graph, by one sort inside segments in place of two of all nodes."""
    if type(x) not in PLAIN_TYPES or not semantics.in_plain_eager_mode():
        return "a tensor subclass, transform or tracer"
    if min_score is not None or ratio is None:
        return "chosen by min_score"
    if reason := thresholds.too_small("pooling", x.device.type, x.numel(), 1):
        return reason
    ids = _plain_ids(batch, x)
    if ids is None or ids.shape != x.shape or not x.numel() or x.dtype not in FLOATS:
        return "not one float for each node"
    size = int(ids.max()) + 1
    if known_to_be_bad(ids, size):
        return "an id out of range"
    segments = strict_segments(ids, size)
    order = segment_sort(x.detach(), segments, descending=True).indices
    counts = segments.counts
    kept = int(ratio) if ratio >= 1 else (float(ratio) * counts.to(x.dtype)).ceil().long()
    ends = segments.offsets[:-1] + kept
    report.count("torch_geometric topk", "fused", "segment_sort")
    return order[torch.arange(len(order), device=x.device) < ends[ids[order]]]
