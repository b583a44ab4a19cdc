"""Refuses code that could act, or learn something, without asking a stand-in."""

import dis
import sys
from functools import lru_cache
from types import CodeType

_NEWEST_PYTHON = (3, 15)  # A later one may have instructions that are not judged here.

# With the second, Python 3.14 tests whether the `all` of `all(x for ...)` may be inlined.
_LOADS_OF_CONSTANTS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT")

# By the start of an instruction's name.
_REFUSED = {
    "STORE_GLOBAL": "a store to a global",
    "DELETE_GLOBAL": "a store to a global",
    "IMPORT_": "an import",
    "LOAD_BUILD_CLASS": "a class statement",
    "MATCH_": "a match statement",
    "SETUP_FINALLY": "a try statement",
}


@lru_cache(maxsize=1024)
def objection(code: CodeType) -> str | None:
    """What in ``code``, run or not, forbids tracing it."""
    if sys.version_info[:2] > _NEWEST_PYTHON:
        return "this release of Python"
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps[:1] + steps, steps, steps[1:] + steps[-1:]):
        for start, reason in _REFUSED.items():
            if step.opname.startswith(start):
                return reason
        if step.opname == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START":
            return "a try statement"
        # None, True and False are real in a trace. Two stand-ins for one tensor are not one object.
        if step.opname == "IS_OP" and (
            before.opname not in _LOADS_OF_CONSTANTS or step.is_jump_target
        ):
            return "a test of identity"
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars:
            return "a store to a nonlocal"
    inner = (objection(x) for x in code.co_consts if isinstance(x, CodeType))
    return next(filter(None, inner), None)
