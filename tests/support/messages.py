"""`propagate` in plain PyTorch, and a look at the tensors that a call makes."""

import inspect
import math

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import baracuda_torch as bt
from support.graphs import kept_edges, with_spare

REDUCES = ("sum", "mean", "max", "min", None)


def reduced(messages, sources, targets, sizes, reduce):
    """Tied edges share an extremum's gradient equally."""
    kept, _, targets = kept_edges(sources, targets, *sizes)
    along = (-1, *[1] * (messages.dim() - 1))
    messages = messages.where(kept.view(along), 0)
    if reduce is None:
        return messages

    def summed(rows):
        return rows.new_zeros(sizes[1] + 1, *rows.shape[1:]).index_add(0, targets, rows)

    counted = torch.ones_like(messages)
    if reduce in ("max", "min"):
        keys = messages.detach() * (1 if reduce == "max" else -1)
        table = keys.new_full((sizes[1] + 1, *keys.shape[1:]), -math.inf)
        best = table.scatter_reduce(0, targets.view(along).expand_as(keys), keys, "amax")
        wins = keys == best[targets]
        messages, counted = messages.where(wins, 0), wins.to(keys.dtype)
    sums = summed(messages)
    return (sums if reduce == "sum" else sums / summed(counted).clamp(min=1))[:-1]


def dense(message, edge_index, sizes, *, reduce="sum", **tensors):
    sizes = sizes if isinstance(sizes, tuple) else (sizes, sizes)
    _, *ends = kept_edges(*edge_index, *sizes)
    arguments = {}
    for name in inspect.signature(getattr(message, "forward", message)).parameters:
        if name.endswith(("_j", "_i")):
            end, x = int(name[-1] == "i"), tensors[name[:-2]]
            arguments[name] = with_spare(x[end] if isinstance(x, tuple) else x)[ends[end]]
        elif name in tensors:
            arguments[name] = tensors[name]
    return reduced(message(**arguments), *edge_index, sizes, reduce)


def random_edges(device, nodes=11, edges=67, skipped=True):
    """The last node has no edges."""
    edge_index = torch.randint(nodes - 1, (2, edges))
    if skipped:
        edge_index[:, 1:3] = torch.tensor([[-1, 0], [1, nodes]])
    return edge_index.to(device)


def leaf(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).to(device).requires_grad_()


def used_by(message, tensors):
    names = inspect.signature(getattr(message, "forward", message)).parameters
    return {x: tensors[x] for x in tensors if names.keys() & {x, f"{x}_i", f"{x}_j"}}


def derivatives(out, leaves, order=2):
    """`out`, a loss's gradients, then those of a loss of these."""
    found = [[out]]
    for _ in range(order):
        flat = torch.cat([x.flatten() for x in (*found[-1], *(x * 0 for x in leaves))])
        loss = (flat + torch.arange(len(flat), device=flat.device)).sin().sum()
        found.append([*torch.autograd.grad(loss, leaves, create_graph=True)])
    return found


def check_message(message, edge_index, sizes, tensors, others=(), order=2, **options):
    """Compare with `dense`, to the derivative of this order by `tensors` and `others`."""
    tensors = used_by(message, tensors)
    leaves = [x for x in tree_leaves([tensors, others]) if getattr(x, "requires_grad", False)]
    out = bt.propagate(message, bt.Graph.from_edges(edge_index, sizes), **tensors, **options)
    expected = dense(message, edge_index, sizes, reduce=options.get("reduce", "sum"), **tensors)
    assert_close(derivatives(out, leaves, order), derivatives(expected, leaves, order))


class WidestEdgeRow(TorchDispatchMode):
    """`size` is the most floats for each edge that any call has allocated."""

    def __init__(self, num_edges):
        super().__init__()
        self.num_edges, self.size = num_edges, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in () if function.is_view else tree_leaves(result):
            if torch.is_tensor(x) and x.is_floating_point() and x.shape[:1] == (self.num_edges,):
                self.size = max(self.size, math.prod(x.shape[1:]))
        return result
