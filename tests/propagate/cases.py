"""The record of `propagate`."""

import torch
from support import graphs, messages
from support.generators import small_integers
from support.records import Bad, Record
from support.segment_problems import four_ids
from torch import zeros
from torch.nn.functional import leaky_relu

import baracuda_torch as bt


def message_of(kind, w):
    """The sums name their dtype, since autocast on a GPU widens a message's as it does any."""
    if kind == "gated":
        return lambda x_j, y_i, e: (x_j * w + y_i).sigmoid() * e
    if kind == "scores":
        return lambda x_j, y_i, e: (leaky_relu(x_j + y_i * e, 0.25) * w).sum(-1, dtype=e.dtype)
    return lambda x_j, y_i, e: (x_j * w + e).cumsum(-1, dtype=e.dtype) * y_i


def prepared(x, y, e, w, sources, targets, *, kind, reduce):
    graph = bt.Graph.from_edges((sources, targets), (x.shape[0], y.shape[0]))
    must_fuse = kind != "partly" and not torch.jit.is_tracing()
    message = message_of(kind, w)
    return bt.propagate(message, graph, reduce=reduce, must_fuse=must_fuse, x=x, y=y, e=e)


def dense(x, y, e, w, sources, targets, *, kind, reduce):
    sizes = len(x), len(y)
    _, j, i = graphs.kept_edges(sources, targets, *sizes)
    rows = message_of(kind, w)(graphs.with_spare(x)[j], graphs.with_spare(y)[i], e)
    return messages.reduced(rows, sources, targets, sizes, reduce)


def reference(*args, **options):
    return dense(*(x.double() for x in args[:4]), *args[4:], **options)


def sample(kind, reduce):
    def call(f, x, t, i):
        return f(t, t.cos(), x, x[0], i, torch.cat([i[2:], i[:2]]), kind=kind, reduce=reduce)

    return call


def problem(reduce):
    shapes = (6, 5), (3, 5), (140, 1), (5,)
    return lambda f: f(
        *(small_integers(shape, torch.float32) for shape in shapes),
        *graphs.edges_of_degrees([3, 0, 131], 6),
        kind="scores",
        reduce=reduce,
    )


def bad_reduce(f):
    tensors = zeros(3, 2), zeros(3, 2), zeros(4, 2), zeros(2)
    return f(*tensors, four_ids(), four_ids(), kind="gated", reduce="prod")


RECORDS = [
    Record(
        "propagate",
        dense=dense,
        reference=reference,
        ways={"prepared": prepared},
        samples={
            "gated": sample("gated", "mean"),
            "scores": sample("scores", None),
            "partly": sample("partly", "max"),
        },
        problems={"each edge": problem(None), "sum": problem("sum")},
        ulps=1,
        bad_calls=[Bad("reduce must be", "'prod'", bad_reduce)],
    )
]
