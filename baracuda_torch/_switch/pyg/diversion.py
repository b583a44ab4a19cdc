"""Steps in front of another library's function, wherever that has been imported to."""

from contextlib import ExitStack
from functools import lru_cache, update_wrapper
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from ..._core.native import Call
from .. import report


def _diverted_body(*args: Any, **kwargs: Any) -> Any:
    return _baracuda_diversion(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


@lru_cache
def _body_named(name: str) -> CodeType:
    """The same object each time, since compiled code is guarded on it."""
    return _diverted_body.__code__.replace(co_name=name)


def divert(function: Any, name: str, route: Call, undo: ExitStack) -> None:
    """Give ``route`` the first try at each call of ``function``, the only such one in its module.

    Modules hold their own references to the function, so its body is replaced, not its name.
    A route returns a tensor, or else a reason to report, or None. TorchScript and Dynamo get the
    function as it was.
    """
    code, defaults = function.__code__, function.__defaults__
    stock = update_wrapper(FunctionType(code, function.__globals__, None, defaults), function)
    del stock.__wrapped__

    def diversion(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            result = route(*args, **kwargs)
            if isinstance(result, Tensor):
                return result
            if result:
                report.count(name, "declined", result)
        return stock(*args, **kwargs)

    def restore() -> None:
        function.__code__, function.__defaults__ = code, defaults
        del function.__wrapped__, function.__prepare_scriptable__
        del function.__globals__["_baracuda_diversion"]

    function.__globals__["_baracuda_diversion"] = diversion
    function.__wrapped__, function.__prepare_scriptable__ = stock, lambda: stock
    function.__code__ = _body_named(function.__name__)
    function.__defaults__ = None
    undo.callback(restore)
