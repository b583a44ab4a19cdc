"""Runs the operators on DTensors. The rules load when DTensor does, which takes about a second."""

from typing import Any

from torch import Tensor

from .._core.after_import import after_import

_declared: list[tuple[Any, str, dict[str, Any]]] = []


def sharding_rule(op: Any, kind: str, **options: Any) -> None:
    """Have ``op`` run on DTensors by the function ``kind`` of ``rules``, given ``options``."""
    _declared.append((op, kind, options))


def register_rules() -> None:
    """To be called once every operator is defined, since the rules use some of them."""

    def register() -> None:
        from . import rules

        for op, kind, options in _declared:
            rules.register(op, getattr(rules, kind), options)

    after_import("torch.distributed.tensor", register)


def is_distributed(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def flattened(x: Tensor) -> Tensor:
    """``x.flatten()``. A DTensor is gathered first, since it cannot flatten uneven shards."""
    if is_distributed(x):
        from torch.distributed.tensor import Replicate

        x = x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)  # type: ignore[attr-defined]
    return x.flatten()
