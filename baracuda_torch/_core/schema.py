"""Reads what an operator takes from its schema."""

from typing import Any

from .torch_private import schema_of


class Arguments:
    """An operator's positional arguments.

    Attributes:
        names, defaults: one for each.
        tensors: the positions of the tensors, optional ones included.
    """

    def __init__(self, op: Any) -> None:
        arguments = schema_of(op).arguments
        for argument in arguments:
            kind = str(argument.type)
            if "Tensor" in kind and (argument.kwarg_only or "List" in kind):
                raise TypeError(
                    f"{op}: autograd sees only single, positional tensors, got {argument.name}"
                )
        positional = [argument for argument in arguments if not argument.kwarg_only]
        self.names = tuple(argument.name for argument in positional)
        self.defaults = tuple(argument.default_value for argument in positional)
        self.tensors = tuple(n for n, a in enumerate(positional) if "Tensor" in str(a.type))
