"""The records of the graph operators. test_variants.py has the paths through their kernels."""

import torch
from support import graphs
from support.generators import small_integers
from support.records import Bad, Record
from support.segment_problems import four_ids
from torch import zeros

import baracuda_torch as bt


def aggregate(x, sources, targets, num_targets, weight=None, **options):
    graph = bt.Graph.from_edges((sources, targets), (x.shape[0], num_targets))
    return bt.aggregate(x, graph, weight, **options)


def edge_dot(a, b, sources, targets):
    return bt.edge_dot(a, b, bt.Graph.from_edges((sources, targets), (a.shape[0], b.shape[0])))


def gatv2_score(a, b, att, sources, targets, **options):
    graph = bt.Graph.from_edges((sources, targets), (a.shape[0], b.shape[0]))
    return bt.gatv2_score(a, b, att, graph, **options)


def graph_attention(x, sources, targets, num_targets, scores):
    graph = bt.Graph.from_edges((sources, targets), (x.shape[0], num_targets))
    return bt.graph_attention(x, graph, scores)


def record(prepared, **fields):
    name, dense = prepared.__name__, getattr(graphs, prepared.__name__)

    def reference(*args, **options):
        floats = (torch.is_tensor(x) and x.is_floating_point() for x in args)
        return dense(*(x.double() if wide else x for x, wide in zip(args, floats)), **options)

    ways = {"prepared": prepared, "op": getattr(torch.ops.baracuda, name)}
    return Record(name, dense=dense, reference=reference, ways=ways, **fields)


def ends(ids):
    """Edges from `ids`, of which some repeat, loop, or have a skipped end."""
    return ids, torch.cat([ids[2:], ids[:2]])


def some_edges():
    """140 of them, from 6 sources to 3 targets."""
    return graphs.edges_of_degrees([3, 0, 131], 6)


def values(*shape):
    return small_integers(shape, torch.float32)


def pair():
    return four_ids(), four_ids()


def bad_edges(call):
    """What `call(f, sources, targets)` must refuse. `Graph` names itself."""

    def bad(rule, value, ids):
        return Bad(rule, value, lambda f: call(f, ids(), four_ids()), name="Graph")

    return [
        bad("same length", "3 and 4", lambda: four_ids()[:3]),
        bad("1-D", "[2, 2]", lambda: four_ids().view(2, 2)),
        bad("int32 or int64", "float32", lambda: zeros(4)),
    ]


RECORDS = [
    record(
        aggregate,
        samples={
            "mean": lambda f, x, t, i: f(t, *ends(i), t.shape[0] + 1, x[:, 0], reduce="mean"),
            "by column": lambda f, x, t, i: f(t, *ends(i), t.shape[0], x),
            "column of weights": lambda f, x, t, i: f(t, *ends(i), t.shape[0], x[:, :1]),
            "max": lambda f, x, t, i: f(t, *ends(i), t.shape[0], x[:, :1], reduce="max"),
        },
        problems={"heads": lambda f: f(values(6, 2, 5), *some_edges(), 3, values(140, 2))},
        bad_calls=[
            *bad_edges(lambda f, *ids: f(zeros(3), *ids, 3)),
            Bad("negative", -1, lambda f: f(zeros(3), *pair(), -1), name="Graph"),
            Bad("dtype", "int64", lambda f: f(four_ids(), *pair(), 3)),
            Bad("reduce", "prod", lambda f: f(zeros(3), *pair(), 3, reduce="prod")),
            Bad("4 edges", "[5]", lambda f: f(zeros(3), *pair(), 3, zeros(5))),
            Bad("begin", "[4, 5]", lambda f: f(zeros(3, 2, 5), *pair(), 3, zeros(4, 5))),
            Bad("begin", "[4, 1, 5]", lambda f: f(zeros(3, 2, 5), *pair(), 3, zeros(4, 1, 5))),
            Bad("begin", "[4, 1]", lambda f: f(zeros(3), *pair(), 3, zeros(4, 1), reduce="max")),
            Bad("dtype of x", "float16", lambda f: f(zeros(3), *pair(), 3, zeros(4).half())),
        ],
    ),
    record(
        edge_dot,
        samples={"bipartite": lambda f, x, t, i: f(x, t, *ends(i))},
        problems={"heads": lambda f: f(values(6, 2, 5), values(3, 2, 5), *some_edges())},
        bad_calls=[
            Bad("same shape", "[3, 4]", lambda f: f(zeros(3, 2), zeros(3, 4), *pair())),
            Bad("same dtype", "float64", lambda f: f(zeros(3), zeros(3).double(), *pair())),
        ],
    ),
    record(
        gatv2_score,
        samples={
            "bipartite": lambda f, x, t, i: f(x, t, x[0] * t[1], *ends(i), negative_slope=0.3)
        },
        problems={
            "heads": lambda f: f(
                values(6, 2, 5), values(3, 2, 5), values(2, 5), *some_edges(), negative_slope=0.5
            )
        },
        bad_calls=[
            Bad("shape [2]", "[1, 2]", lambda f: f(zeros(3, 2), zeros(3, 2), zeros(1, 2), *pair())),
            Bad(
                "same dtype", "float16", lambda f: f(zeros(3), zeros(3), zeros(()).half(), *pair())
            ),
        ],
    ),
    record(
        graph_attention,
        samples={"one head": lambda f, x, t, i: f(t, *ends(i), t.shape[0], x[:, 0])},
        problems={"heads": lambda f: f(values(6, 2, 5).abs(), *some_edges(), 3, values(140, 2))},
        ulps=16,
        bad_calls=[
            Bad("4 edges", "[5]", lambda f: f(zeros(3), *pair(), 3, zeros(5))),
            Bad("begin", "[4, 3]", lambda f: f(zeros(3, 2), *pair(), 3, zeros(4, 3))),
        ],
    ),
]

# For the switch's known layers, below autograd.
RAW_OPERATORS = [
    "_layer_edges",
    "_normalised_edges",
    "_hop",
    "_add_own_",
    "_rectified_hop",
    "_rectified_hop_backward",
    "_attention_shares",
    "_attention_shares_backward",
    "_spoil_hopeless_",
    "_gated_dot",  # And one that only old exports hold.
]
