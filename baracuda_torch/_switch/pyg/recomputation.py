"""Makes activation checkpointing recompute a layer in the way that the forward pass ran it.

It counts the tensors that autograd saves, so a fused layer cannot be recomputed unfused, nor the
other way round, whatever has become of modes, hooks or the switch in between.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch

NEEDS = ("torch:_C._autograd._top_saved_tensors_default_hooks",)

# For each checkpoint, the decisions of each wrapped function, in order.
_decisions: WeakKeyDictionary[Any, defaultdict[Any, list[Any]]] = WeakKeyDictionary()
# For each recomputation, those that are still to be repeated.
_remaining: WeakKeyDictionary[Any, dict[Any, Iterator[Any]]] = WeakKeyDictionary()


def checkpoint_hooks() -> Any:
    """Nothing, unless this thread is in a checkpoint's forward pass or in its recomputation."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and getattr(hooks[1], "__module__", None) == "torch.utils.checkpoint" and hooks


def decided(function: Any, decide: Callable[[], Any]) -> tuple[Any, bool]:
    """``decide()`` for a call of ``function``, and whether that is an earlier call's, repeated.

    A decision is a string, which says why the call runs as it is, or any other object.
    """
    if not (hooks := checkpoint_hooks()):
        return decide(), False
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or ()))
    if "frame" in cells:
        decision = decide()
        made = _decisions.setdefault(cells["frame"].cell_contents, defaultdict(list))
        made[function].append(decision)
        return decision, False
    if "target_frame_ref" not in cells:
        return "this release's activation checkpointing", False
    if pack not in _remaining:
        made = _decisions.get(cells["target_frame_ref"].cell_contents(), defaultdict(list))
        _remaining[pack] = {key: iter(decisions) for key, decisions in made.items()}
    return next(_remaining[pack].get(function, iter(())), "as in the forward pass"), True
