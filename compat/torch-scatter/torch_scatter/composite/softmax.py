"""The softmax within segments."""

from baracuda_torch.scatter import scatter_log_softmax, scatter_softmax

__all__ = ["scatter_log_softmax", "scatter_softmax"]
