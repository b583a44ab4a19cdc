"""The best nodes of each graph in a batch, by one sort inside segments in place of two of all."""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from ... import segment_sort
from ..._core.checks import FLOATS
from ..._core.native import Call
from ..._messages.tracing.tracer import definition_of
from .. import report, semantics, settings, thresholds
from . import conditions, recomputation, wrappers


def wrapper_of(stock: FunctionType) -> Call | None:
    if definition_of(stock) != ("torch_geometric.nn.pool.select.topk", "topk"):
        return None

    def attempt(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outcome: Any = "arguments by name" if kwargs or len(args) < 3 else _why_not(*args)
        if outcome is None:
            # PyTorch Geometric's sort saves a tensor for a backward pass that never comes.
            outcome = (
                "activation checkpointing" if recomputation.checkpoint_hooks() else _top(*args[:3])
            )
        is_fused = isinstance(outcome, Tensor)
        if settings.enabled:
            verdict = ("fused", "segment_sort") if is_fused else ("declined", outcome)
            report.count("torch_geometric topk", *verdict)
        return outcome if is_fused else wrappers.DECLINED

    return wrappers.in_front_of(stock, attempt)


def _why_not(x: Any, ratio: Any, batch: Any, min_score: Any = None, *_: Any) -> str | None:
    if not settings.enabled or type(x) is not Tensor or type(batch) is not Tensor:
        return "a tensor subclass"
    if reason := conditions.why_observed() or thresholds.too_small(
        "pooling", x.device.type, x.numel(), 1
    ):
        return reason
    if min_score is not None or type(ratio) not in (int, float):
        return "chosen by min_score"
    fits = x.dim() == 1 and batch.shape == x.shape and batch.device == x.device and x.numel()
    if not fits or x.dtype not in FLOATS or batch.dtype != torch.int64:
        return "not one float for each node"
    return None


def _top(x: Tensor, ratio: float, batch: Tensor) -> Tensor | str:
    size = int(batch.max()) + 1
    if semantics.known_to_be_bad(batch, size):
        return "an id out of range"
    segments = semantics.strict_segments(batch, size)
    values, order = segment_sort(x.detach(), segments, descending=True)
    graphs = batch[order]
    # On a GPU PyTorch's order of ties is ours.
    if x.is_cpu and bool((~(values[:-1] > values[1:]) & (graphs[:-1] == graphs[1:])).any()):
        return "ties, which PyTorch orders in its own way"
    kept = int(ratio) if ratio >= 1 else (float(ratio) * segments.counts.to(x.dtype)).ceil().long()
    ends = segments.offsets[:-1] + kept
    return order[torch.arange(len(order), device=x.device) < ends[graphs]]
