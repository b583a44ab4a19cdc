"""Runs the operators on DTensors. The rules load when DTensor does, which takes about a second."""

from typing import Any

from .._core.after_import import after_import


def sharding_rule(op: Any, kind: str, **options: Any) -> None:
    """Have ``op`` run on DTensors by the function ``kind`` of ``rules``, given ``options``."""

    def register() -> None:
        from . import rules

        rules.register(op, getattr(rules, kind), options)

    after_import("torch.distributed.tensor", register)
