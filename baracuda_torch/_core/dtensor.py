"""Works with a DTensor without importing its package, which is slow."""

from typing import Any

from torch import Tensor


def is_distributed(x: Tensor | type[Tensor]) -> bool:
    """Whether ``x`` is a DTensor, or that class."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def flattened(x: Any, beside: Any = None) -> Tensor:
    """``x.flatten()``. A DTensor is gathered first, since it cannot flatten uneven shards.

    A plain ``x`` becomes a replicated DTensor if ``beside`` is a DTensor.
    """
    like = x if beside is None or is_distributed(x) else beside
    if not is_distributed(like):
        return x.reshape(x.numel())  # Batched gradients refuse flatten, and an empty batch -1.
    from torch.distributed.tensor import DTensor, Replicate

    replicas = [Replicate()] * like.device_mesh.ndim
    # Under PyTorch 2.11 a gathered DTensor can misstate its strides, so its own flatten would fail.
    whole = x.redistribute(placements=replicas).to_local() if like is x else x
    return DTensor.from_local(whole.flatten(), like.device_mesh, replicas)
