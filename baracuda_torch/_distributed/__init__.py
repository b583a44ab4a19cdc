"""Runs the operators on DTensors. The rules load when DTensor does, which takes about a second."""

from .._core.after_import import after_import
from .._core.register import sharding_rules


def register_rules() -> None:
    """To be called once every operator is defined, since the rules use some of them."""

    def register() -> None:
        from . import rules

        for op, kind, options in sharding_rules:
            rules.register(op, getattr(rules, kind), options)

    after_import("torch.distributed.tensor", register)
