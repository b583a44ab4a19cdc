"""Building blocks for dense formulas: the operators in plain PyTorch, for small inputs."""

import torch


def membership(ids, size):
    """[size, rows]: whether a row belongs to a segment."""
    return torch.arange(size, device=ids.device).unsqueeze(1) == ids.reshape(-1)


def mix(weights, x, dim):
    return torch.tensordot(weights.to(x.dtype), torch.atleast_1d(x), ([1], [dim])).movedim(0, dim)


def shares(ids, size):
    member = membership(ids, size).double()
    return member / member.sum(1, keepdim=True).clamp(min=1)


def by_segment(data, ids, size, dim, filler):
    """[..., size, rows]: each segment's rows, with ``filler`` for the others; and the mask."""
    member = membership(ids, size)
    return torch.where(
        member, torch.atleast_1d(data).movedim(dim, -1).unsqueeze(-2), filler
    ), member
