"""Every path through the formula kernels, on small integers, whose sums are exact."""

import pytest
import torch
from support.formulas import EDGE, SHARED, SOURCE, TARGET, Problem
from support.generators import LAYOUTS, hostile_ids, lay_out, small_integers
from support.graphs import edges_of_degrees
from torch import bfloat16, float16, float32, float64

from baracuda_torch._messages.program import Result
from baracuda_torch._messages.steps import apply
from baracuda_torch._messages.terms import number, operand
from baracuda_torch._ops.formula import Formulas

a, b, c, d = map(operand, range(4))
MESSAGE = apply("relu", a + b) * c - d
PLACES = SOURCE, TARGET, EDGE, SHARED
# On both sides of a lane's turn, a batch and an item.
DEGREES = [0, 1, 3, 4, 5, 8, 9, 0, 128, 129, 261, 2]


@pytest.fixture
def problem(device):
    return Problem(edges_of_degrees(DEGREES, 7), 7, len(DEGREES), device)


def into_every_place(dtype, row=None):
    return [Result(MESSAGE, into, dtype, row=row) for into in PLACES]


def operands(rows, dtypes):
    return list(zip(PLACES, rows, dtypes, strict=True))


@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 13, 16, 20, 41, 64, 75, 128, 300, 515])
@pytest.mark.parametrize("dtype", [float32, float64, bfloat16], ids=str)
def test_widths(problem, width, dtype):
    given = operands([(width,)] * 4, [dtype] * 4)
    problem.check_exactly(into_every_place(dtype), given)
    problem.check_exactly(into_every_place(dtype, (1,)), given)


@pytest.mark.parametrize("row", [(), (3,), (32,), (2, 21)], ids=str)
@pytest.mark.parametrize("into", [SOURCE, TARGET])
def test_reductions(problem, row, into):
    results = [Result(MESSAGE, into, float32, reduce) for reduce in ("sum", "mean", "max", "min")]
    problem.check_exactly(results, operands([row] * 4, [float32] * 4))


@pytest.mark.parametrize(
    "rows",
    [
        [(4, 32), (4, 32), (4, 1), (32,)],
        [(3, 8), (1, 8), (3, 1), ()],
        [(1, 5), (3, 1), (1, 5), (3, 5)],
        [(6, 3), (6, 1), (1,), (3,)],
        [(2, 2), (2, 1), (2,), (2, 1)],
        [(2, 1, 3, 4), (3, 1, 4), (2, 1, 3, 1), (3, 3, 1)],
        [(2, 260), (2, 1), (260,), (1, 1)],
        [(130, 1), (1, 2), (2,), (130, 2)],
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [float32, float64, float16], ids=str)
def test_broadcasting_and_the_sums_that_undo_it(problem, rows, dtype):
    wide = torch.promote_types(dtype, float32)
    for row in None, rows[2]:
        problem.check_exactly(into_every_place(wide, row), operands(rows, [dtype] * 4))


@pytest.mark.parametrize("width", [6, 8])
@pytest.mark.parametrize("turn", range(4))
def test_mixed_dtypes(problem, width, turn):
    for dtypes in [float16, bfloat16, float32, float16], [float16, bfloat16, float32, float64]:
        dtypes = dtypes[turn:] + dtypes[:turn]
        results = [Result(MESSAGE, into, x) for into, x in zip(PLACES, reversed(dtypes))]
        problem.check_exactly(results, operands([(width,)] * 4, dtypes))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [float32, float16], ids=str)
def test_layouts(problem, layout, dtype):
    for rows in [(8,)] * 4, [(2, 8)] * 4, [(2, 8), (2, 8), (2, 1), (8,)]:
        given = operands(rows, [dtype] * 4)
        problem.check_exactly(into_every_place(dtype), given, lambda x: lay_out(x, layout))


def test_results_that_take_no_step_or_share_their_steps(problem):
    terms = [number(2), a, a * c, a * c, (a * c) * (a * c) - a * c, apply("where", a - b, c, a - b)]
    results = [Result(term, [TARGET, EDGE][i % 2], float32) for i, term in enumerate(terms)]
    problem.check_exactly(results, operands([(8,)] * 4, [float32] * 4))


def test_a_walk_by_source_reads_what_the_walk_by_target_has_stored(problem):
    results = [Result(apply("square", a + b + c), TARGET, float32)]
    for row in (8,), (1,):
        problem.check_exactly(results, operands([row, (8,), row, (8,)], [float32] * 4))


def test_as_many_operands_and_held_values_as_a_call_takes(problem):
    parts = [operand(i) + operand(i + 4) for i in range(8)]
    total = sum(parts[1:], parts[0])
    for part in parts:
        total = part - total
    results = [Result(total + i, TARGET, float32, row=(1,)) for i in range(4)]
    problem.check_exactly(results, [(PLACES[i % 2 * 2], (132,), float32) for i in range(12)])


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_target_whose_items_merge_in_two_levels(reduce, device):
    problem = Problem(edges_of_degrees([5, 33000, 300], 3), 3, 3, device)
    results = [Result(a * b, TARGET, float32, reduce), Result(a - b, TARGET, float32)]
    problem.check_exactly(results, [(SOURCE, (5,), float32), (EDGE, (5,), float32)])


@pytest.mark.parametrize("width", [1, 32])
def test_many_short_targets(width, device):
    count = 70000 if device == "cuda" else 3000  # Enough for a warp to take several in turn.
    problem = Problem(edges_of_degrees(torch.randint(4, (count,)), 900), 900, count, device)
    problem.check_exactly(into_every_place(float32), operands([(width,)] * 4, [float32] * 4))


def test_sources_that_are_read_in_slabs(cuda):
    sources = torch.cuda.get_device_properties(cuda).L2_cache_size // 1800
    edge_index = torch.stack([torch.randint(n, (4 * sources,)) for n in (sources, 5000)])
    problem = Problem(edge_index, sources, 5000, cuda)
    results = [Result(a * b + c * d, TARGET, float32), Result(a * c, EDGE, float32, row=(-1, 1))]
    problem.check_exactly(results, [(SOURCE, (2, 64), float32)] * 4)


@pytest.mark.parametrize("sizes", [(0, 0, 0), (3, 4, 0), (0, 4, 5), (3, 0, 5), (3, 4, 5)], ids=str)
@pytest.mark.parametrize("row", [(3,), (0,)], ids=str)
def test_nothing_to_add(sizes, row, device):
    problem = Problem(torch.full((2, sizes[2]), -1), *sizes[:2], device)
    for kept in None, (1,):
        problem.check_exactly(into_every_place(float32, kept), operands([row] * 4, [float32] * 4))


def test_a_damaged_grouping_causes_no_access_out_of_bounds(problem):
    formula = Formulas(into_every_place(float32)[1:], PLACES)
    tensors = [small_integers(problem.shape(p, (12,)), float32).to(problem.device) for p in PLACES]
    valid = problem.edges.by_target.cpu()
    for junk in hostile_ids(len(valid), 7, valid.dtype), torch.randint_like(valid, 600):
        damaged = junk.where(torch.rand(len(valid)) < 0.3, valid).to(problem.device)
        outputs = formula(problem.edges._replace(by_target=damaged), *tensors)
        assert [x.shape for x in outputs] == [x.shape for x in tensors[1:]]


@pytest.mark.parametrize("shape", [(1, 1), (1024, 9), (1025, 33), (3000, 130), (2**20 + 1, 2)])
@pytest.mark.parametrize("dtype", [float32, float64, bfloat16, float16], ids=str)
def test_column_sums(shape, dtype, device):
    x = small_integers(shape, dtype)
    sums = torch.ops.baracuda._column_sums(x.to(device), 1, False)
    assert torch.equal(sums.cpu(), x.double().sum(0).to(dtype))
