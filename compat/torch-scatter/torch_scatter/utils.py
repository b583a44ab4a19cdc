"""The helper that expands an index."""

from baracuda_torch.scatter.utils import broadcast

__all__ = ["broadcast"]
