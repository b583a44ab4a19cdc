"""Offers a layer's calls to our code, counts those declined, and backs off if they all are.

Even the quickest full decision costs a step that waits for the host several percent. Declining is
always right, so a call like the last few that were declined is declined unread. Our code gets
another try after about as many calls again, or after ``_MOST_SKIPS``.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..._core.native import Call
from .. import report, settings
from . import recomputation
from .wrappers import DECLINED

Outcome = tuple[Any] | str  # What the method returns, or why the call is declined.
# It gives None for a call that is none of its business.
Attempt = Callable[[tuple[Any, ...], dict[str, Any]], Outcome | None]

_PATIENCE, _MOST_SKIPS = 4, 64


@dataclass(slots=True)
class _Streak:
    """A layer's latest calls, all declined for one reason. Sizes count the ids of the edges."""

    layer: object  # A weak reference, which removes this when the layer dies.
    tally: dict[str, int]
    reason: str
    is_cuda: bool
    training: bool
    fewest: int
    most: int
    calls: int = 0
    next_try: int = 0


def offering(attempt: Attempt, edges_at: int, label: str = "{}") -> Call:
    """For ``wrappers.in_front_of``. ``label`` makes the report's name from that of the class."""
    streaks: dict[int, _Streak] = {}  # By id, since a weak dictionary is slow.
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks
    is_capturing = torch.cuda.is_current_stream_capturing

    def offer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A checkpoint that was fused has to be recomputed so, even with the switch off by then.
        if not args or not (settings.enabled or recomputation.checkpoint_hooks()):
            return DECLINED
        layer, edges = args[0], args[edges_at] if len(args) > edges_at else kwargs.get("edge_index")
        streak = streaks.get(id(layer))
        if (
            streak
            and streak.calls < streak.next_try
            and type(edges) is Tensor
            and type(size := edges.numel()) is int  # Under torch.jit.trace it is a tensor.
            and streak.fewest <= size <= streak.most
            and streak.is_cuda is edges.is_cuda
            and streak.training is layer.training
            # A checkpoint's two passes must agree, and so must two calls whose sums repeat.
            and not (has_hooks(True) or settings.deterministic)
            # Some layers can be captured only in our form, which is then taken whatever it costs.
            and not (streak.is_cuda and streak.reason != "too small" and is_capturing())
        ):
            streak.calls += 1
            streak.tally[streak.reason] += 1
            return DECLINED
        outcome = attempt(args, kwargs)
        if type(outcome) is tuple:
            if streak:
                streaks.pop(id(layer), None)
            return outcome[0]
        if type(outcome) is str and settings.enabled:
            tally = report.tally(label.format(type(layer).__name__), "declined")
            tally[outcome] += 1
            _extend_streak(streaks, layer, edges, outcome, tally)
        return DECLINED

    return offer


def _extend_streak(
    streaks: dict[int, _Streak], layer: Any, edges: Any, reason: str, tally: dict[str, int]
) -> None:
    is_plain = type(edges) is Tensor and isinstance(layer, Module)
    if not is_plain or type(size := edges.numel()) is not int:
        return
    key, case = id(layer), (reason, edges.is_cuda, layer.training)
    streak = streaks.get(key)
    if not streak or case != (streak.reason, streak.is_cuda, streak.training):
        reference = weakref.ref(layer, lambda _: streaks.pop(key, None))
        streak = streaks[key] = _Streak(reference, tally, *case, size, size)
    streak.fewest, streak.most = min(streak.fewest, size), max(streak.most, size)
    streak.calls += 1
    if not settings.sums_must_repeat():
        streak.next_try = streak.calls + min(streak.calls - _PATIENCE, _MOST_SKIPS)
