"""The hook on ``torch.compile``: it gives Inductor our pass, and Dynamo a guard on the switch.

It is one wrapper, around the step of Inductor at which the user's options are in force. It stays
once the switch has been on, so turning that on and off changes nothing under a running thread.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import torch
from torch._dynamo import convert_frame, eval_frame, guards, source
from torch._guards import CompileContext, TracingContext
from torch._inductor import compile_fx, config
from torch._inductor.virtualized import V

from .. import settings
from .fusion import FusionPass

NEEDS = (
    "torch._dynamo.convert_frame:input_codes.seen",
    "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "torch._dynamo.guards:DeletedGuardManagerWrapper",
    "torch._dynamo.source:GlobalStateSource",
    "torch._inductor.compile_fx:_compile_fx_main",
    "torch:_C._dynamo.guards.RootGuardManager.add_lambda_guard",
)

_retired_guards: list[object] = []  # Another thread may be in the middle of checking one.


def follow() -> None:
    _wrap_inductor()
    _retire_unguarded_code()


@cache
def _wrap_inductor() -> None:
    stock = compile_fx._compile_fx_main

    @wraps(stock)
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        with our_pass():
            return stock(*args, **kwargs)

    compile_fx._compile_fx_main = compile_graph


@contextmanager
def our_pass() -> Iterator[None]:
    """Around the compilation of one graph. The switch counts as it stands at the start."""
    state = enabled, deterministic = settings.enabled, settings.deterministic
    context = TracingContext.try_get()
    # A function compiled ahead of time has no guards here, and could not compile again if one
    # failed. It is saved, so it uses our operators only if it has to repeat its sums.
    dynamo_guards = context.guards_context.dynamo_guards if context else None
    if dynamo_guards:
        dynamo_guards.add(source.GlobalStateSource().make_guard(partial(_guard_on_switch, state)))
    # A package of AOTInductor has to run without Python.
    if not (enabled and (dynamo_guards or deterministic)) or V.aot_compilation:
        yield
        return
    repeats = deterministic or torch.are_deterministic_algorithms_enabled()
    fusion = FusionPass(config.joint_custom_pre_pass, repeats, may_guard=bool(dynamo_guards))
    with config.patch(joint_custom_pre_pass=fusion):
        yield


def _guard_on_switch(state: tuple[bool, bool], builder: Any, guard: Any) -> None:
    # Dynamo insists that a new guard holds, but the switch may have moved during the compilation.
    compilation = CompileContext.try_get() or object()
    builder.guard_manager.root.add_lambda_guard(
        lambda _: (
            (settings.enabled, settings.deterministic) == state
            or CompileContext.try_get() is compilation
        ),
        [f"baracuda_torch's (enabled, deterministic) == {state}"],
        None,
    )


@cache
def _retire_unguarded_code() -> None:
    """Have what was compiled so far compile again, as it would if a guarded object had died.

    Resetting Dynamo would free code that another thread is looking up, and forget dynamic sizes.
    """
    if not convert_frame.input_codes.seen:
        return
    with convert_frame.compile_lock:
        codes = filter(None, [reference() for reference in convert_frame.input_codes.seen])
        for entry in [x for code in codes for x in eval_frame._debug_get_cache_entry_list(code)]:
            manager = entry.guard_manager
            retired = guards.DeletedGuardManagerWrapper("baracuda_torch's switch went on")
            _retired_guards.append(manager)
            if invalidate := getattr(guards, "_invalidate_cache_entry", None):  # as in 2.16
                invalidate(manager, retired)
            elif manager.extra_state is not None:
                manager.extra_state.invalidate(entry, retired)
