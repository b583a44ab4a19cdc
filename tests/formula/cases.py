"""The record of the formula operators. test_variants.py has the paths through their kernels."""

import torch
from support import graphs
from support.generators import small_integers
from support.records import Bad, Record
from support.segment_problems import four_ids
from torch import zeros

import baracuda_torch as bt
from baracuda_torch._messages.program import Place, Result
from baracuda_torch._messages.steps import apply
from baracuda_torch._messages.terms import operand
from baracuda_torch._ops.formula import Formulas
from baracuda_torch._ops.graph import edges_for

SOURCE, TARGET, EDGE, SHARED = Place
x_j, y_i, e, w = map(operand, range(4))


def results(kind, dtype):
    """Between them and their derivatives, these reach each of the four operators."""
    if kind == "gated":
        return [Result(apply("sigmoid", x_j * w + y_i) * e, TARGET, dtype, "mean")]
    if kind == "scores":
        return [Result(apply("leaky_relu", x_j + y_i * e, 0.25) * w, EDGE, dtype, row=(1,))]
    reductions = ("max", "min", "sum", "mean")
    return [Result((x_j - y_i) * w + e, TARGET, dtype, reduce) for reduce in reductions]


FORMULAS = {
    (kind, dtype): Formulas(results(kind, dtype), list(Place))
    for kind in ("gated", "scores", "four")
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)
}


def prepared(x, y, e, w, sources, targets, *, kind):
    graph = bt.Graph.from_edges((sources, targets), (x.shape[0], y.shape[0]))
    outputs = FORMULAS[kind, x.dtype](edges_for("propagate", graph), x, y, e, w)
    return outputs if kind == "four" else outputs[0]


def dense(x, y, e, w, sources, targets, *, kind):
    kept, sources, targets = graphs.kept_edges(sources, targets, len(x), len(y))
    x_j, y_i = graphs.with_spare(x)[sources], graphs.with_spare(y)[targets]

    def reduced(messages, reduce):
        numbers = torch.arange(len(sources), device=x.device)
        return graphs.aggregate(messages, numbers, targets, len(y), reduce=reduce)

    if kind == "gated":
        return reduced((x_j * w + y_i).sigmoid() * e, "mean")
    if kind == "scores":
        scores = torch.nn.functional.leaky_relu(x_j + y_i * e, 0.25) * w
        return scores.sum(-1, keepdim=True).where(kept[:, None], 0)
    return [reduced((x_j - y_i) * w + e, reduce) for reduce in ("max", "min", "sum", "mean")]


def reference(*args, kind):
    return dense(*(x.double() for x in args[:4]), *args[4:], kind=kind)


def sample(kind, edge_rows):
    def call(f, x, t, i):
        return f(t, t.cos(), edge_rows(x), x[0], i, torch.cat([i[2:], i[:2]]), kind=kind)

    return call


def problem(kind):
    shapes = (6, 5), (3, 5), (140, 1), (5,)
    return lambda f: f(
        *(small_integers(shape, torch.float32) for shape in shapes),
        *graphs.edges_of_degrees([3, 0, 131], 6),
        kind=kind,
    )


def bad(rule, value, e, w):
    def call(f):
        return f(zeros(3, 2), zeros(3, 2), e(), w(), four_ids(), four_ids(), kind="gated")

    return Bad(rule, value, call, name="propagate")


RAW_OPERATORS = ["_column_sums"]  # For routed calls, below autograd.
RECORDS = [
    Record(
        "formula",
        dense=dense,
        reference=reference,
        ways={"prepared": prepared},
        samples={
            "gated": sample("gated", lambda x: x),
            "scores": sample("scores", lambda x: x[:, :1]),
            "four": sample("four", lambda x: x),
        },
        problems={kind: problem(kind) for kind in ("scores", "four")},
        ulps=1,
        bad_calls=[
            bad("4 edges", "[5, 2]", lambda: zeros(5, 2), lambda: zeros(2)),
            bad("size 2 in dim -1", "[3]", lambda: zeros(4, 2), lambda: zeros(3)),
            bad("dtype of operand 3", "int64", lambda: zeros(4, 2), lambda: zeros(2).long()),
        ],
    )
]
