"""The calls of PyTorch that a trace may hold, by name."""

import operator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..steps import STEPS

# A step has the name of PyTorch's function. `planning/pointwise.py` spells the others as steps.
LOGICAL = {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "not")}
POINTWISE = STEPS.keys() - {"detach"} | {"clamp", "masked_fill", "rsub"} | LOGICAL
RESHAPES = {"view", "reshape", "unsqueeze", "squeeze", "flatten", "unflatten"}
CASTS = {"to", "float", "double", "half", "bfloat16", "long", "int", "bool"}
# These cut a dim, which must not be one whose size varies.
CUTS = {"getitem", "narrow", "select", "split", "chunk", "unbind"}
PERMUTES = {"transpose", "permute", "movedim"}
FACTORIES = {"tensor", "zeros", "ones", "full"}
# These need no tensor either, but are made in their turn.
OTHER_FACTORIES = {"rand", "randn", "randint", "arange", "eye"}
# The result may share memory with the first argument.
ALIASES = {
    *(RESHAPES | CASTS | CUTS | PERMUTES),
    *("expand", "t", "contiguous", "detach", "einsum", "item"),
}
# The planner may skip these, or make them later. Any other call might draw random numbers, so it
# is made as it was, and in its turn.
PURE = {
    *(POINTWISE | ALIASES | FACTORIES),
    *("sum", "mean", "clone", "cat", "stack", "repeat", "linear", "index_select", "index_add"),
    "scatter_add",
}
# Their backward passes do not read their results, so those may be overwritten.
OVERWRITABLE = {
    *("add", "sub", "mul", "div", "neg", "square", "clamp", "clone", "cat", "stack", "linear"),
    *("matmul", "sum", "mean", "index_select", "index_add", "scatter_add", "layer_norm"),
    *("batch_norm", "zeros", "ones", "full"),
}
# The place of `inplace` among the arguments of the function in torch.nn.functional.
INPLACE_FLAG = {
    **dict.fromkeys(("relu", "silu", "selu", "mish", "relu6"), 1),
    **dict.fromkeys(("leaky_relu", "elu", "celu"), 2),
    **dict.fromkeys(("dropout", "hardtanh"), 3),
}
# They read only the shape, dtype or device of one argument.
SHAPE_ONLY = {
    *("expand_as", "view_as", "reshape_as", "type_as"),
    *("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"),
}
# Python's operators, by the name of the special method.
OPERATORS = {
    **{x: x for x in ("add", "sub", "mul", "pow", "matmul", "neg", "abs", "getitem")},
    **{x: x for x in ("gt", "ge", "lt", "le", "eq", "ne")},
    **{"truediv": "div", "and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not"},
}
NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_SYNONYMS = {
    **{"multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div"},
    **{"negative": "neg", "absolute": "abs", "clip": "clamp", "concat": "cat", "expit": "sigmoid"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"broadcast_to": "expand", "swapaxes": "transpose", "swapdims": "transpose"},
    "split_with_sizes": "split",
}
# These do more than return a tensor, or do it for some arguments. `item` is also a trace's own
# name for one of several results.
_REFUSED = {
    *("item", "backward", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("record_stream", "pin_memory", "new", "type", "as_subclass", "from_file", "asarray"),
    *("embedding_bag", "instance_norm", "fused_moving_avg_obs_fake_quant", "module_load"),
}


def _name_of(spelling: str) -> str | None:
    name = _SYNONYMS.get(base := spelling.removesuffix("_"), base)
    if name in _REFUSED or name.startswith("_") or "batch_norm" in name:
        return None
    return name if base == spelling or name in PURE else None


_MODULES = {"torch._tensor", "torch.functional", "torch.nn.functional"}


def _is_pytorchs(function: Any) -> bool:
    """False for another library's replacement, which may do anything."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__") in _MODULES
    return type(function) in (type(torch.add), type(Tensor.add))


# The first holds the originals of `torch.NAME`, some of which PyTorch Geometric replaces.
_HOMES = torch._C._VariableFunctions, torch.functional, functional, torch.linalg, torch.special
_FUNCTIONS = {
    id(function): (name, spelling.endswith("_"), function)
    for home in _HOMES
    for spelling in dir(home)
    if (name := _name_of(spelling)) and _is_pytorchs(function := getattr(home, spelling))
    if name != "dropout" or home is functional  # torch.dropout takes other arguments.
}


def known_function(function: object) -> tuple[str, bool] | None:
    """The name of a function of PyTorch's, and whether it overwrites its first argument."""
    found = _FUNCTIONS.get(id(function))
    return found and found[:2]


def known_method(spelling: str) -> tuple[str, bool] | None:
    """The same for a method of tensors."""
    name = _name_of(spelling)
    known = name and _is_pytorchs(getattr(Tensor, spelling, None))
    return (name, spelling.endswith("_")) if name and known else None


def python_operator(special: str) -> Any:
    return getattr(operator, f"__{special}__")
