"""Steps, reductions and random formulas against PyTorch in float64."""

import itertools
import math
import random

import pytest
import torch
from support import formulas
from support.compare import assert_same_bits
from support.formulas import EDGE, SHARED, SOURCE, TARGET, Problem, gradients
from support.graphs import edges_of_degrees
from torch import float32, float64
from torch.autograd import forward_ad
from torch.testing import assert_close

import baracuda_torch as bt
from baracuda_torch._messages.program import Result
from baracuda_torch._messages.steps import STEPS, apply, rounded
from baracuda_torch._messages.terms import Term, number, operand
from baracuda_torch._ops.formula import Formula, Formulas

a, b, c = map(operand, range(3))
SETTINGS = {
    "pow": [(n,) for n in (0, 1, 2, 3, 5, 0.5, -0.5, -1, -2, 1.5, 11)],
    "leaky_relu": [(0.25,)],
    "leaky_relu_slope": [(0.25,)],
    "elu": [(1.5,)],
    "clamp_min": [(0.5,)],
    "clamp_max": [(0.5,)],
    "softplus_slope": [(1,)],
    "unit_softplus": [(1,)],
    "softplus": [(1, 20), (2, 1)],
}
NAMES = [name for name in STEPS if name != "either"]  # Which is only for `where`.
every_step = pytest.mark.parametrize(
    ("step", "settings"), [(s, x) for s in NAMES for x in SETTINGS.get(s, [()])], ids=str
)


@pytest.fixture
def problem(device):
    return Problem(edges_of_degrees([3, 0, 1, 9, 2], 4), 4, 5, device)


def both_ways(step, settings, columns, device):
    """A step on the columns of one edge, by us and by PyTorch: each side's outputs and leaves."""
    one_edge = Problem(torch.zeros(2, 1, dtype=torch.int64), 1, 1, device)
    term = apply(step, *(a, b, c)[: len(columns)], *settings)
    formula = Formulas([Result(term, EDGE, columns[0].dtype)], [EDGE] * len(columns))
    ours = [x[None].to(device).requires_grad_() for x in columns]
    wide = [x[None].double().requires_grad_() for x in columns]
    unchanged = Term(step, (*(a, b, c)[: len(columns)], *map(number, settings)))
    return formula(one_edge.edges, *ours), ours, [formulas.value_of(unchanged, wide)], wide


def operand_count(step):
    return STEPS[step].arity - len(SETTINGS.get(step, [()])[0])


def grid(step, values, dtype):
    count = operand_count(step)
    return torch.tensor(list(itertools.product(values, repeat=count)), dtype=dtype).unbind(1)


def compare(sides, orders, **tolerance):
    actual, ours, expected, wide = sides
    for _ in range(orders + 1):
        for got, exact in zip(actual, expected, strict=True):
            exact = exact.detach().to(got.dtype)
            assert_close(got.detach().cpu(), exact, equal_nan=True, **tolerance)
        grads = [torch.full_like(x, 0.75) for x in expected]
        actual = gradients(actual, ours, grads, True)
        expected = gradients(expected, wide, grads, True)


@every_step
@pytest.mark.parametrize("dtype", [float32, float64], ids=str)
def test_a_step_to_the_second_derivative_with_its_kinks(step, settings, dtype, device):
    values = [-2.5, -1, -0.3, 0.5, 1, 1.7, 30] + [0] * (step not in ("pow", "div"))
    tolerance = 2e-5 if dtype == float32 else 1e-12
    sides = both_ways(step, settings, grid(step, values, dtype), device)
    compare(sides, 2, rtol=tolerance, atol=tolerance / 10)


@every_step
def test_a_step_at_zero_nan_and_the_infinities(step, settings, device):
    values = [0.0, 2, math.nan, math.inf, -math.inf]
    if step.startswith("to_"):  # The reference's cast would subtract infinities.
        del values[3:]
    if settings == (-0.5,):  # This is rsqrt, whose value and gradient at -inf are both NaN.
        del values[4]
    compare(both_ways(step, settings, grid(step, values, float32), device), 1)


@pytest.mark.parametrize(
    ("step", "settings", "ulps"),
    [
        ("exp", (), 2),
        ("log", (), 3),
        ("sqrt", (), 2),
        ("rsqrt", (), 2),
        ("tanh", (), 4),
        ("elu", (1,), 4),
        ("softplus", (1, 20), 5),
        ("sigmoid", (), 64),  # Which is for the tail, at exp(-80).
    ],
)
def test_relative_accuracy_over_the_range_of_float32(step, settings, ulps, device):
    x = torch.cat([torch.logspace(-44, 38, 4000, dtype=float64), torch.linspace(0, 104, 4000)])
    sides = both_ways(step, settings, [torch.cat([x, -x]).float()], device)
    compare(sides, 0, rtol=ulps * 2**-23, atol=2**-126)


def test_quotients_over_the_range_of_float32(device):
    x = torch.logspace(-44, 38.5, 60, dtype=float64).float().tolist()
    compare(both_ways("div", (), grid("div", x, float32), device), 0, rtol=2**-23, atol=2**-148)
    whole, divisors = grid("div", range(-60, 60), float32)
    sides = both_ways("div", (), [whole * divisors, divisors], device)
    compare(sides, 0, rtol=0, atol=0)


@pytest.mark.parametrize(
    "message",
    [
        lambda x_j, e: x_j.clamp_min(e) + 2 * x_j.clamp_max(e),
        lambda x_j, e: x_j.clamp(e, e + 1),
        lambda x_j, e: (x_j + e).clamp(0, 1),
    ],
)
def test_a_clamp_has_this_pytorchs_gradient_at_its_bounds(message, device):
    ids = torch.arange(9, device=device)
    x, e = (part.double().requires_grad_() for part in (ids // 3 - 1, ids % 3 - 1))
    out = bt.propagate(message, bt.Graph.from_edges((ids, ids), 9), must_fuse=True, x=x, e=e)
    assert_close(*(torch.autograd.grad(y.sum(), (x, e)) for y in (out, message(x, e))))


def test_a_branch_not_taken_brings_no_nan(problem):
    safe = apply("where", apply("gt", a, 0), a, 1)
    term = apply("log", safe) + apply("sqrt", apply("relu", a)) + apply("elu", a * 500, 1)
    x = torch.tensor([-1.0, 0, 2, 3])
    problem.check_closely([Result(term, TARGET, float32)], [SOURCE], [x], 1e-6, orders=1)


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("zero_ties", [False, True])
@pytest.mark.parametrize("row", [None, (1,)])
def test_ties_share_the_gradient(problem, reduce, zero_ties, row):
    result = Result(apply("relu", a * b), TARGET, float64, reduce, row, zero_ties)
    tensors = [torch.randint(-1, 2, problem.shape(p, (3,))).double() for p in (SOURCE, EDGE)]
    problem.check_closely([result], [SOURCE, EDGE], tensors, 1e-14)


def test_nan_wins_and_takes_the_gradient_unless_pytorchs_rule_is_asked_for(device):
    problem = Problem(torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]), 1, 2, device)
    for zero_ties, expected in (False, [0.5, 0, 0.5, 1]), (True, [math.nan] * 3 + [1]):
        e = torch.tensor([math.nan, 5, math.nan, -math.inf], device=device, requires_grad=True)
        out = Formula(a, [EDGE], TARGET, "max", dtype=float32, zero_ties=zero_ties)(
            problem.edges, e
        )
        out.backward(torch.ones_like(out))
        assert_close(out.tolist(), [math.nan, -math.inf], equal_nan=True)
        assert_close(e.grad.tolist(), list(map(float, expected)), equal_nan=True)


def test_messages_that_round_to_a_16_bit_maximum_tie(device):
    problem = Problem(torch.zeros(2, 3, dtype=torch.int64), 1, 1, device)
    e = torch.tensor([1.001, 1.002, 0.5], device=device, requires_grad=True)
    Formula(a, [EDGE], TARGET, "max", dtype=torch.bfloat16)(problem.edges, e).sum().backward()
    assert e.grad.tolist() == [0.5, 0.5, 0]


def test_float64_operands_and_casts_set_the_precision(problem):
    x = torch.full((4,), 1e9, dtype=float64, device=problem.device)
    kept = (problem.edges.sources >= 0).float()
    assert torch.equal(Formula(a + 1 - a, [SOURCE], EDGE, dtype=float32)(problem.edges, x), kept)
    formula = Formula(rounded(a, float64) + 1 - a, [SOURCE], EDGE, dtype=float32)
    assert torch.equal(formula(problem.edges, x.float()), kept)


def random_term(rng, operands, steps):
    """Smooth enough, and bounded, for float32 to follow float64."""
    terms = [operand(i) for i in range(operands)]
    unused = list(terms)

    def pick():
        return unused.pop(rng.randrange(len(unused))) if unused else rng.choice(terms)

    for _ in range(steps):
        step = rng.choice(NAMES)
        first = pick()
        others = [
            pick() if rng.random() < 0.8 else rng.uniform(-2, 2)
            for _ in range(operand_count(step) - 1)
        ]
        if step in ("log", "sqrt", "rsqrt", "reciprocal", "pow"):
            first = apply("sigmoid", first) + 0.5
        elif step == "div":
            others = [apply("square", others[0]) + 1]
        elif step in ("exp", "square", "mul"):
            first = apply("sin", first)
        elif step in ("where", "if_true", "if_false"):
            first = apply("gt", first, 0.1)
        elif step.startswith("to_") or step in ("eq", "ne", "eq_or_nan", "frac"):
            step, others = "sub", [rng.choice(terms) * 0.7]  # These would magnify a rounding.
        terms.append(apply(step, first, *others, *rng.choice(SETTINGS.get(step, [()]))))
        unused += terms[-1:] * rng.choice([1, 1, 2])
    return sum(unused[1:], unused[0])


def random_case(seed, problem, dtype, operands, steps):
    rng = random.Random(seed)
    row = rng.choice([(), (3,), (8,), (2, 5), (3, 4), (2, 3, 2)])

    def part_of_row():
        return tuple(rng.choice([size, size, 1]) for size in row[rng.randrange(len(row) + 1) :])

    places = [rng.choice([SOURCE, SOURCE, TARGET, EDGE, SHARED]) for _ in range(operands)]
    rows = [row, *(rng.choice([row, part_of_row()]) for _ in places[1:])]
    tensors = [torch.randn(problem.shape(*x), dtype=dtype) for x in zip(places, rows)]
    results = []
    for _ in range(rng.choice([1, 1, 2, 5])):
        into = rng.choice([SOURCE, TARGET, TARGET, EDGE, SHARED])
        reduce = rng.choice(["sum", "mean", "max", "min"]) if into in (SOURCE, TARGET) else "sum"
        term = random_term(rng, operands, steps)
        results.append(Result(term, into, dtype, reduce, rng.choice([None, part_of_row()])))
    return results, places, tensors


@pytest.mark.parametrize("seed", range(60))
def test_random_formulas_to_the_second_derivative(problem, seed):
    torch.manual_seed(seed)
    dtype, tolerance = [(float64, 1e-11), (float32, 2e-5)][seed % 2]
    problem.check_closely(*random_case(seed, problem, dtype, 1 + seed % 5, 1 + seed % 9), tolerance)


@pytest.mark.parametrize("seed", range(20))
def test_random_formulas_in_forward_mode(problem, seed):
    torch.manual_seed(seed)
    results, places, tensors = random_case(seed, problem, float64, 1 + seed % 4, 5)
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, x.sin()) if i != 1 else x for i, x in enumerate(tensors)]
        actual = Formulas(results, places)(problem.edges, *(x.to(problem.device) for x in duals))
        expected = formulas.evaluate(results, places, problem.edge_index, problem.sizes, *duals)
        for got, exact in zip(actual, expected, strict=True):
            tangent = forward_ad.unpack_dual(exact).tangent
            tangent = torch.zeros_like(exact) if tangent is None else tangent
            assert_close(forward_ad.unpack_dual(got).tangent.cpu(), tangent)


@pytest.mark.parametrize("seed", range(12))
def test_random_formulas_under_vmap(problem, seed):
    results, places, tensors = random_case(seed, problem, float64, 3, 4)
    formula, (x, y, z) = Formulas(results, places), [x.to(problem.device) for x in tensors]
    xs, zs = torch.stack([x, x + 1]), torch.stack([z * 2, z], -1)
    actual = torch.vmap(lambda x, z: formula(problem.edges, x, y, z), (0, -1))(xs, zs)
    expected = zip(formula(problem.edges, x, y, z * 2), formula(problem.edges, x + 1, y, z))
    assert_close(actual, [torch.stack(pair) for pair in expected])


@pytest.mark.parametrize(("operands", "steps", "orders"), [(30, 30, 1), (3, 150, 1), (9, 25, 2)])
def test_a_formula_too_big_for_one_call_is_cut(problem, operands, steps, orders):
    for seed in 1, 2:
        problem.check_closely(*random_case(seed, problem, float64, operands, steps), 1e-10, orders)


def test_a_formula_that_holds_too_many_values_is_cut(problem):
    parts = [apply("sin", a * n) for n in range(1, 25)]
    total = sum(parts[1:], parts[0])
    for part in parts:
        total = total * 0.5 + part
    result = Result(total, TARGET, float32, "max")
    problem.check_closely([result], [EDGE], [torch.randn(problem.shape(EDGE, (2,)))], 1e-5, 1)


def test_backward_saves_only_what_it_reads(problem):
    def saved(term, reduce="sum"):
        x, e = (torch.randn(problem.shape(p, (2,)), device=problem.device) for p in (SOURCE, EDGE))
        formula = Formula(term, [SOURCE, EDGE], TARGET, reduce, dtype=float32)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            formula(problem.edges, x.requires_grad_(), e)
        return [len(x) for x in kept if x.is_floating_point()]

    count = problem.graph.num_edges
    assert saved(a + apply("exp", b), "mean") == []
    assert saved(a * b) == [count]
    assert saved(a + b, "max") == [4, count, 5]


@pytest.mark.parametrize("row", [(), (3,), (41,), (2, 64)], ids=str)
def test_a_targets_bits_depend_on_its_own_edges_alone(row, device):
    edge_index = edges_of_degrees([5, 300, 40, 700], 50, skipped=False)
    x, e = torch.randn(50, *row, device=device), torch.randn(1045, *row, device=device)
    term = apply("sigmoid", a) * b
    results = [
        Result(term, TARGET, float32),
        Result(term, TARGET, float32, "mean", row[:1] and (1,)),
    ]
    formula = Formulas(results, [SOURCE, EDGE])
    together = formula(Problem(edge_index, 50, 4, device).edges, x, e)
    for target in range(4):
        own = edge_index[1] == target
        alone = formula(Problem(edge_index[:, own], 50, 9, device).edges, x, e[own])
        for first, second in zip(together, alone):
            assert_same_bits(first[target], second[target])


@pytest.mark.parametrize("into", [TARGET, SHARED])
def test_a_long_sum_of_one_sign_stays_accurate(into, device):
    for edges, columns in (2**19, 1), (1, 2**21):
        problem = Problem(torch.zeros(2, edges, dtype=torch.int64), 1, 1, device)
        x = torch.full((1, columns), 0.1, device=device)
        out = Formula(a, [SOURCE], into, dtype=float32, row=())(problem.edges, x)
        assert out.item() == pytest.approx(0.1 * edges * columns, rel=1e-5)
