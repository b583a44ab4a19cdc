"""The log of a sum of exponentials within segments."""

from baracuda_torch.scatter import scatter_logsumexp

__all__ = ["scatter_logsumexp"]
