"""The pass for torch.compile on any pointwise message: its results, and when it takes one."""

import random

import pytest
import torch
from switch.both_ways import calls, with_gradients
from switch.compiling import N, PassOnly, check
from torch.nn.functional import leaky_relu, silu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import GATv2Conv

import baracuda_torch as bt
from baracuda_torch._switch import thresholds
from baracuda_torch._switch.inductor.matching import is_float_sum

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

EDGES, TARGETS, HEADS, WIDTH = 500, 7, 2, 20


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def arguments(device, edges=EDGES, width=WIDTH, dtype=torch.float64):
    """Ids, two tables at the sources and one at the targets, rows, weights and a parameter."""
    ids = torch.stack([torch.randint(N, (edges,)), torch.randint(TARGETS, (edges,))])
    shapes = [(count, HEADS, width) for count in (N, N, TARGETS, edges)]
    shapes += [(edges, HEADS, 1), (width,)]
    return ids.to(device), *(torch.randn(x).to(device, dtype).requires_grad_() for x in shapes)


def summing(message):
    def program(ids, q, v, k, e, w, p):
        rows = message(q[ids[0]], v.index_select(0, ids[0]), k[ids[1]], e, w, p)
        return rows.new_zeros(len(k), *rows.shape[1:]).index_add(0, ids[1], rows)

    return program


def compare(program, compiled, given, deterministic=True, **tolerances):
    expected = with_gradients(program(*given), given[1:])
    with bt.enable(deterministic=deterministic):
        actual = with_gradients(compiled(*given), given[1:])
    assert_close(actual, expected, **tolerances)


def gated(q, v, k, *_):
    return (q + k).sigmoid() * v


def saved_bytes(backend):
    return sum(x.nbytes for x in backend.saved if isinstance(x, torch.Tensor))


STEPS = [
    lambda a, b: a + b,
    lambda a, b: (1 - a) * b,
    lambda a, b: a / (b.square() + 1),
    lambda a, b: (a - b).relu(),
    lambda a, b: leaky_relu(a + b, 0.2),
    lambda a, b: a.tanh() * b.sigmoid(),
    lambda a, b: silu(a) - b.abs(),
    lambda a, b: (a * b).clamp(-0.5, 1),
    lambda a, b: torch.where(a > 0.1, a.sin(), b),
    lambda a, b: (a.abs() + 1).rsqrt() * b.cos().exp(),
    lambda a, b: torch.maximum(a, b),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_messages(seed, device):
    choose = random.Random(seed)
    chain = [(choose.choice(STEPS), choose.randrange(6), choose.random() < 0.5) for _ in range(3)]

    def message(*leaves):
        rows = leaves[0]
        for step, position, swaps in chain:
            rows = step(leaves[position], rows) if swaps else step(rows, leaves[position])
        return rows

    program, backend = summing(message), PassOnly()
    compiled = torch.compile(program, backend=backend, dynamic=seed % 3 == 0, fullgraph=True)
    compare(program, compiled, arguments(device))
    assert calls("fused", "a formula")
    assert not any(map(is_float_sum, backend.nodes))


# The walks that are formulas, forward and backward, where sums must repeat and where they need not.
MESSAGES = {
    "gated": (gated, 3, 3),
    "with trained weights and a parameter": (lambda q, v, k, e, w, p: (q * p + k).tanh() * w, 3, 3),
    "leaky": (lambda q, v, k, e, w, p: leaky_relu(q + k) * p, 3, 3),
    "viewed": (lambda q, v, k, e, w, p: ((q + k) * w).flatten(1).sin(), 3, 3),
    "rows that get a gradient": (lambda q, v, k, e, w, p: (q + e).relu(), 1, 0),
    "stored rows alone": (lambda q, v, k, e, w, p: e * 2 + 1, 1, 0),
    "integer factor": (lambda q, v, k, e, w, p: (q + k) * (w * 3).long(), 3, 3),
    "a step that is Inductor's": (lambda q, v, k, e, w, p: (q + k).erf() * v, 2, 0),
    "too long": (lambda q, v, k, *_: sum((q * n + k).sin() for n in range(2, 7)), 3, 0),
}


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", MESSAGES)
def test_which_messages_are_formulas(name, deterministic, device):
    message, *walks = MESSAGES[name]
    program, backend = summing(message), PassOnly()
    compare(program, torch.compile(program, backend=backend), arguments(device), deterministic)
    assert calls("fused", "a formula") == walks[not deterministic]
    assert backend.count("_valid_edges") <= 1


@pytest.mark.parametrize("recomputed", [False, True])
def test_gradients_at_one_end_share_a_walk_and_no_rows_are_saved(recomputed, device):
    def program(*given):
        layer = summing(gated)
        return checkpoint(layer, *given, use_reentrant=False) if recomputed else layer(*given)

    backend, given = PassOnly(), arguments(device)
    compare(program, torch.compile(program, backend=backend), given, deterministic=False)
    assert (backend.count("switch.formula"), backend.count("switch.formula2")) == (3, 1)
    assert saved_bytes(backend) < given[4].nbytes / 4


def test_gatv2s_three_gradients_take_two_walks(device):
    layer = GATv2Conv(WIDTH, WIDTH, HEADS, add_self_loops=False).to(device, torch.float64)
    (ids, x, *_), backend = arguments(device), PassOnly()
    check(layer, torch.compile(layer, backend=backend), x[:, 0].detach().requires_grad_(), ids)
    assert (calls("fused", "a formula"), backend.count("_adjacency")) == (2, 2)
    assert max(x.numel() for x in backend.saved) < EDGES * WIDTH


def test_a_mask_is_not_traded_for_the_rows_that_it_came_from(device):
    def program(ids, q, v, k, e, w, p):
        return k.index_add(0, ids[1], (q[ids[0]] + e.detach()).relu())

    stock, ours, given = PassOnly(), PassOnly(), arguments(device)
    torch.compile(program, backend=stock)(*given)
    compare(program, torch.compile(program, backend=ours), given, deterministic=False)
    assert calls("declined", "Inductor fuses it") == 2
    assert saved_bytes(ours) == saved_bytes(stock)


@pytest.mark.parametrize(
    ("edges", "width", "fused"),
    [(400, WIDTH, 1), (399, WIDTH, 0), (900, WIDTH - 1, 0), (900, WIDTH + 1, 0)],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_formula_needs_many_full_rows(edges, width, fused, dynamic, device, monkeypatch):
    least = [thresholds.Least(400 * HEADS * WIDTH, HEADS * WIDTH)]
    monkeypatch.setitem(thresholds.THRESHOLDS, "compiled formula", {device: least})
    with bt.enable(), torch.no_grad():
        compiled = torch.compile(summing(gated), backend=PassOnly(), dynamic=dynamic)
        compiled(*arguments(device, edges, width))
    assert calls("fused") == fused


def test_tables_must_be_small_beside_the_edges(device):
    program = summing(gated)
    compare(program, torch.compile(program, backend=PassOnly()), arguments(device, 40), False)
    assert not calls("fused")


def test_new_counts_and_widths_need_no_new_compilation(device):
    program, backend = summing(MESSAGES["with trained weights and a parameter"][0]), PassOnly()
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for edges, width in [(EDGES, WIDTH), (33, 5)]:
        compare(program, compiled, arguments(device, edges, width))
        assert calls("fused", "a formula") == 3
    assert backend.compilations == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_step_between_casts_is_rounded(dtype, device):
    program = summing(lambda q, v, k, *_: (q.float() * k.float()).to(dtype).float() - v)
    given = arguments(device, dtype=dtype)
    with bt.enable(), torch.no_grad():
        assert_close(torch.compile(program, backend=PassOnly())(*given), program(*given))
    assert calls("fused", "a formula") == 1


def test_a_maximum_finds_its_ties(device):
    def program(ids, q, v, k, e, w, p):
        rows = (q[ids[0]] * w + k[ids[1]]).tanh()
        return k.scatter_reduce(0, ids[1, :, None, None].expand_as(rows), rows, "amax")

    given = arguments(device, dtype=torch.float32)
    compare(program, torch.compile(program, backend=PassOnly()), given, atol=1e-4, rtol=1e-4)


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_the_backward_pass_reads_a_table_as_it_was(device):
    def program(ids, q, state):
        sums = torch.zeros_like(state).index_add(0, ids[1], (q[ids[0]] + state[ids[1]]).relu())
        state.mul_(2)
        return sums

    ids, q, _, state, *_ = arguments(device, edges=20)  # So few that PyTorch saves a mask.
    expected = with_gradients(program(ids, q, state.detach().clone()), [q])
    with bt.enable(deterministic=True):
        actual = with_gradients(torch.compile(program)(ids, q, state.detach().clone()), [q])
    assert calls("fused", "a formula") == 1
    assert_close(actual, expected)


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_inductor_runs_formulas_and_their_bits_repeat(device):
    program = summing(lambda q, v, k, e, w, p: (gated(q, v, k) * w).flatten(1))
    compiled, given = torch.compile(program), arguments(device, 5000, dtype=torch.float32)
    compare(program, compiled, given, atol=1e-3, rtol=1e-4)
    with bt.enable(deterministic=True):
        first, second = (with_gradients(compiled(*given), given[1:]) for _ in range(2))
    assert calls("fused", "a formula") == 6
    assert_close(first, second, rtol=0, atol=0)
