"""The hook on ``torch.compile``: it gives Inductor our pass, and Dynamo a guard on the switch."""

import importlib
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch

from .. import report, settings

NEEDS = (
    "torch._dynamo:reset_code_caches",
    "torch._dynamo.convert_frame:output_codes.seen",
    "torch._dynamo.output_graph:OutputGraph.init_ambient_guards",
    "torch._dynamo.source:GlobalStateSource",
    "torch:_C._dynamo.guards.RootGuardManager.add_lambda_guard",
)

# The newest compiled code when the switch last went off. Any that is newer has no guard.
_last_guarded: Sequence[object] = []


_undo = ExitStack()


def follow() -> None:
    _undo.close()
    if settings.enabled:
        install(_undo)


def install(undo: ExitStack) -> None:
    from torch._dynamo import convert_frame, output_graph, source

    compiled_code = convert_frame.output_codes
    if compiled_code.seen and [id(x) for x in _last_guarded] != [id(compiled_code.seen[-1])]:
        torch._dynamo.reset_code_caches()
    stock = output_graph.OutputGraph.init_ambient_guards

    fusion: Any = None

    # Runs as each compilation begins, on its thread: Inductor's settings are thread-local. Any
    # earlier, Inductor itself may be in the middle of being imported.
    def begin(output: Any) -> None:
        nonlocal fusion
        stock(output)
        if not output.export:
            output.guards.add(source.GlobalStateSource().make_guard(_guard_on_switch))
            with report.noting_missing_names("compiled"):
                module = importlib.import_module(".fusion", __package__)
                module.add_pass()
                fusion = module

    def restore() -> None:
        global _last_guarded
        _last_guarded = compiled_code.seen[-1:]
        output_graph.OutputGraph.init_ambient_guards = stock  # type: ignore[method-assign]
        if fusion:
            fusion.remove_pass()

    output_graph.OutputGraph.init_ambient_guards = begin  # type: ignore[method-assign, assignment]
    undo.callback(restore)


def _state() -> tuple[bool, bool]:
    return settings.enabled, settings.deterministic


def _guard_on_switch(builder: Any, guard: Any) -> None:
    state = _state()
    reason = [f"baracuda_torch's (enabled, deterministic) == {state}"]
    builder.guard_manager.root.add_lambda_guard(lambda _: _state() == state, reason, None)
