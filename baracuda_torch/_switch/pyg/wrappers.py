"""Puts functions in front of another library's by plain assignment."""

from collections.abc import Callable
from functools import update_wrapper
from types import FunctionType
from typing import Any

import torch

from ..._core.native import Call

NEEDS = (
    "torch:_C._dynamo.eval_frame.get_eval_frame_callback",
    "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
)

DECLINED: Any = object()  # What an attempt returns to have the wrapped function called.

_wrappers: dict[FunctionType, Call | None] = {}
_stock: dict[Call, FunctionType] = {}


def put(owner: Any, name: str, wrapper_of: Callable[[FunctionType], Call | None]) -> None:
    """Wrap the function that ``owner`` itself holds, unless ``wrapper_of`` does not know it."""
    function = vars(owner).get(name)
    if type(function) is not FunctionType or function in _stock:
        return
    if function not in _wrappers:
        _wrappers[function] = wrapper_of(function)
    if wrapper := _wrappers[function]:
        _stock[wrapper] = function
        setattr(owner, name, wrapper)


def unwrapped(function: Any) -> Any:
    return _stock.get(function, function) if type(function) is FunctionType else function


def in_front_of(stock: FunctionType, attempt: Call) -> Call:
    """A function that gives ``attempt`` the first try, with the arguments as a tuple and a dict.

    It has the name, source and globals of ``stock``, which is what TorchScript then compiles. It
    reads no global, and Dynamo sees only its last line.
    """
    is_compiling, declined = torch.compiler.is_compiling, DECLINED
    is_in_compiled_code = torch._C._dynamo.eval_frame.get_eval_frame_callback

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and not is_in_compiled_code():
            result = attempt(args, kwargs)
            if result is not declined:
                return result
        return stock(*args, **kwargs)

    code = wrapper.__code__.replace(co_name=stock.__name__)
    # After a graph break Dynamo would compile this as a frame of its own, with guards to check.
    frames = torch._C._dynamo.eval_frame
    only_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(code, only_callees)
    return update_wrapper(FunctionType(code, stock.__globals__, closure=wrapper.__closure__), stock)
