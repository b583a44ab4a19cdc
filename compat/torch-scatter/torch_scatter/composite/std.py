"""The standard deviation within segments."""

from baracuda_torch.scatter import scatter_std

__all__ = ["scatter_std"]
