"""Plans: each variant against what its plan promises, preferences, and the named errors."""

import dataclasses
import pickle
from contextlib import contextmanager, suppress

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import small_integers

import baracuda_torch as bt

VARIANTS = [
    "network",
    "radix",
    "staged",
    "direct",
    "atomic",
    "grouped",
    "bucketed",
    "merge",
    "swept",
    "exact",
]
SIZES = [(0, 3), (5, 0), (1, 1), (37, 3), (300, 130), (20000, 8), (3, 40000)]
SEGMENTS = 11
GUARD, GUARD_BYTES = 0x5A, 512


@dataclasses.dataclass
class Problem:
    """A plan class with a descriptor, the arguments of `run`, and what the last should hold."""

    plan: type
    descriptor: object
    arguments: list
    expected: torch.Tensor

    def select(self, device, **preference):
        return self.plan.select(self.descriptor, device, bt.PlanPreference(**preference))

    def variants(self, device):
        plans = []
        for variant in VARIANTS:
            with suppress(bt.UnsupportedError):
                plans.append(self.select(device, variant=variant))
                assert plans[-1].sku.variant == variant
        assert self.select(device).sku in [plan.sku for plan in plans]
        return plans

    def on(self, device):
        return [argument.to(device, copy=True) for argument in self.arguments]


def ids_for(rows):
    return torch.randint(-1, SEGMENTS + 1, (rows,))


def stale(*shape, dtype):
    return torch.full(shape, 77, dtype=dtype)


def msort(rows, width, dtype, draw):
    x = draw((rows, width), dtype)
    arguments = [x, stale(rows, width, dtype=dtype), stale(rows, width, dtype=torch.int32)]
    descriptor = bt.MsortDescriptor(batch=rows, row_len=width, descending=True, dtype=dtype)
    return Problem(bt.MsortPlan, descriptor, arguments, reference.sort(x, -1, True)[1])


def msort_backward(rows, width, dtype, draw):
    dy, indices = draw((rows, width), dtype), torch.rand(rows, width).argsort()
    descriptor = bt.MsortBackwardDescriptor(batch=rows, row_len=width, dtype=dtype)
    arguments = [dy, indices, stale(rows, width, dtype=dtype)]
    return Problem(bt.MsortBackwardPlan, descriptor, arguments, dy.gather(1, indices.argsort()))


def index_add(rows, width, dtype, draw, outer=()):
    src, dst = draw((*outer, rows, width), dtype), draw((*outer, SEGMENTS, width), dtype)
    ids = ids_for(rows)
    descriptor = bt.IndexAddDescriptor(
        src_shape=src.shape, add_dim=-2, dst_dim_size=SEGMENTS, dtype=dtype
    )
    expected = reference.index_add(dst, len(outer), ids, src)
    return Problem(bt.IndexAddPlan, descriptor, [src, ids, dst], expected)


def index_add_inner_dim(rows, width, dtype, draw):
    return index_add(rows, width, dtype, draw, outer=(2,))


def segment_mean(rows, width, dtype, draw):
    data, ids = draw((rows, width), dtype), ids_for(rows).int()
    descriptor = bt.UnsortedSegmentMeanDescriptor(
        num_inputs=rows, embedding_dim=width, num_segments=SEGMENTS, dtype=dtype
    )
    arguments = [data, ids, stale(SEGMENTS, width, dtype=dtype)]
    expected = reference.segment_mean(data, ids, SEGMENTS)
    return Problem(bt.UnsortedSegmentMeanPlan, descriptor, arguments, expected)


def segment_mean_backward(rows, width, dtype, draw):
    dy, ids = draw((SEGMENTS, width), dtype), ids_for(rows)
    descriptor = bt.SegmentMeanBackwardDescriptor(
        num_inputs=rows, embedding_dim=width, num_segments=SEGMENTS, dtype=dtype
    )
    arguments = [dy, ids, stale(rows, width, dtype=dtype)]
    expected = reference.segment_mean_backward(dy, ids)
    return Problem(bt.SegmentMeanBackwardPlan, descriptor, arguments, expected)


def trace(rows, width, dtype, draw):
    n = min(rows, 600)
    x = draw((n, n), dtype)
    y = stale(dtype=dtype if dtype.is_floating_point else torch.int64)
    return Problem(bt.TracePlan, bt.TraceDescriptor(n=n, dtype=dtype), [x, y], reference.trace(x))


def fill(rows, width, dtype, draw):
    descriptor = bt.FillDescriptor(numel=rows * width, value=-3, dtype=dtype)
    expected = torch.full((rows, width), -3.0, dtype=torch.float64)
    return Problem(bt.FillPlan, descriptor, [stale(rows, width, dtype=dtype)], expected)


SUMS = [index_add, index_add_inner_dim, segment_mean, trace]
every_plan = pytest.mark.parametrize(
    "make", [msort, msort_backward, segment_mean_backward, fill, *SUMS], ids=lambda f: f.__name__
)


def normal(shape, dtype):
    return torch.randn(shape).to(dtype)


def ones(shape, dtype):
    return torch.ones(shape, dtype=dtype)


def small(make):
    return make(37, 3, torch.float32, small_integers)


def workspace_for(plan):
    return torch.empty(plan.workspace_size, dtype=torch.uint8, device=plan.device)


def result_of(plan, problem):
    arguments = problem.on(plan.device)
    plan.run(*arguments, workspace=workspace_for(plan).random_(256))
    return arguments[-1]


@contextmanager
def no_allocation(device):
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        yield
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        return
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        yield
    assert not [event.name for event in profile.events() if event.cpu_memory_usage > 0]


@every_plan
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("misalignment", [0, 1])
def test_every_variant_is_right_within_exactly_its_workspace(make, dtype, misalignment, device):
    for sizes in SIZES:
        problem = make(*sizes, dtype, small_integers)
        for plan in problem.variants(device):
            start, size = GUARD_BYTES + misalignment, plan.workspace_size
            arena = torch.full((size + 2 * start,), GUARD, dtype=torch.uint8, device=device)
            arguments = problem.on(device)
            assert plan.can_implement(*arguments) is None
            assert_same_bits(arguments[-1], problem.arguments[-1], "can_implement wrote")
            plan.run(*arguments, workspace=arena[start : start + size])
            assert_rounds_to(arguments[-1], problem.expected, repr(plan), ulps=1)
            assert (arena[:start] == GUARD).all(), plan
            assert (arena[start + size :] == GUARD).all(), plan


@every_plan
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_run_allocates_nothing(make, device):
    problems = [make(*sizes, torch.bfloat16, normal) for sizes in SIZES]
    calls = [
        (plan, problem.on(device), workspace_for(plan))
        for problem in problems
        for plan in problem.variants(device)
    ]
    with no_allocation(device):
        for plan, arguments, workspace in calls:
            plan.run(*arguments, workspace=workspace)


@every_plan
def test_a_deterministic_variant_repeats_its_bits(make, device):
    problem, threads = make(60000, 8, torch.float32, normal), torch.get_num_threads()
    plans = [plan for plan in problem.variants(device) if plan.precision_guarantee.deterministic]
    assert plans
    try:
        for plan in plans:
            assert plan.precision_guarantee.bit_stable_on_same_hardware
            first = result_of(plan, problem).cpu()
            for count in (1, 2, 5):  # A plan outlives a change in the number of threads.
                torch.set_num_threads(count)
                assert_same_bits(result_of(plan, problem), first, repr(plan))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("make", SUMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_use_the_float32_accumulator_they_report(make, dtype, device):
    problem = make(50000, 4, dtype, ones)  # A 16-bit running sum would stall at 2048 or 256.
    for plan in problem.variants(device):
        assert plan.precision_guarantee.accumulator == torch.float32
        assert_rounds_to(result_of(plan, problem), problem.expected, repr(plan))


@pytest.mark.parametrize(
    ("make", "dtype", "accumulator"),
    [
        (msort, torch.float16, torch.float16),
        (segment_mean, torch.float64, torch.float64),
        (index_add, torch.int32, torch.int32),
        (trace, torch.int32, torch.int64),
    ],
)
def test_other_accumulators(make, dtype, accumulator, device):
    problem = make(37, 3, dtype, small_integers)
    plan = problem.select(device)
    assert plan.precision_guarantee.accumulator == accumulator
    assert_rounds_to(result_of(plan, problem), problem.expected, ulps=1)


def test_a_plan_gives_the_bits_of_its_operator(device):
    problem = segment_mean(20000, 8, torch.float32, normal)
    data, ids, _ = problem.on(device)
    expected = bt.segment_mean(data, ids, SEGMENTS, deterministic=True).cpu()
    assert_same_bits(result_of(problem.select(device, deterministic=True), problem), expected)


@every_plan
def test_a_pickled_plan_keeps_its_variant(make, device):
    for plan in small(make).variants(device):
        assert repr(pickle.loads(pickle.dumps(plan))) == repr(plan)


def test_sku_and_repr(device):
    plan = small(msort).select(device)
    sku = plan.sku
    assert (sku.category, sku.op, sku.dtype, sku.backend) == (
        "sort",
        "msort",
        torch.float32,
        device,
    )
    assert sku.arch.startswith("sm_") == (device == "cuda")
    for part in ("MsortPlan", "row_len=3", sku.variant, f"workspace_size={plan.workspace_size}"):
        assert part in repr(plan)


@pytest.mark.parametrize("make", [index_add, segment_mean])
def test_determinism_changes_the_choice(make, cuda):
    problem = small(make)
    assert not problem.select(cuda, deterministic=False).precision_guarantee.deterministic
    assert problem.select(cuda, deterministic=True).precision_guarantee.deterministic
    with pytest.raises(bt.UnsupportedError, match="atomic.*not deterministic"):
        problem.select(cuda, deterministic=True, variant="atomic")
    torch.use_deterministic_algorithms(True)
    try:
        assert problem.select(cuda).precision_guarantee.deterministic
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("make", [index_add, segment_mean])
def test_threaded_asks_for_whichever_variant_the_cpu_takes(make):
    problem = small(make)
    assert problem.select("cpu", variant="threaded").sku == problem.select("cpu").sku


def test_a_workspace_limit_changes_the_choice(cuda):
    descriptor = bt.IndexAddDescriptor((1 << 22, 128), 0, 200_000, torch.float32)
    assert bt.IndexAddPlan.select(descriptor, cuda).workspace_size > 0
    frugal = bt.IndexAddPlan.select(descriptor, cuda, bt.PlanPreference(max_workspace_bytes=0))
    assert (frugal.sku.variant, frugal.workspace_size) == ("atomic", 0)


def test_a_preference_that_no_kernel_meets_is_refused_with_the_reason(device):
    problem = msort(3, 40000, torch.bfloat16, normal)  # which one variant alone can sort
    needed = problem.select(device).workspace_size
    assert problem.select(device, max_workspace_bytes=needed).workspace_size == needed
    with pytest.raises(bt.UnsupportedError, match=f"{needed} bytes.*max_workspace_bytes"):
        problem.select(device, max_workspace_bytes=needed - 1)
    for variant in ("atomic", "bubble"):
        with pytest.raises(bt.UnsupportedError, match=variant):
            problem.select(device, variant=variant)
    with pytest.raises(bt.InvalidProblemError, match="max_workspace_bytes.*-1"):
        problem.select(device, max_workspace_bytes=-1)


def test_a_short_workspace_is_refused_with_both_sizes(device):
    problem = msort(3, 40000, torch.float32, normal)
    plan, arguments = problem.select(device), problem.on(device)
    for workspace, got in [(None, 0), (workspace_for(plan)[1:], plan.workspace_size - 1)]:
        with pytest.raises(bt.WorkspaceTooSmallError, match=f"msort.*got {got}") as caught:
            plan.run(*arguments, workspace=workspace)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.needed, error.got) == (plan.workspace_size, got)
    with pytest.raises(bt.InvalidProblemError, match="workspace.*uint8"):
        plan.run(*arguments, workspace=workspace_for(plan).float())
    assert (arguments[-1] == 77).all()


@every_plan
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda x: torch.stack([x, x]), bt.InvalidProblemError),
        (lambda x: x.to("meta"), bt.InvalidProblemError),
        (lambda x: x.tolist(), bt.InvalidProblemError),
        (lambda x: x.to(torch.int8), bt.BaracudaError),
        (lambda x: torch.stack([x, x], -1)[..., 0] if x.dim() else None, bt.BaracudaError),
    ],
    ids=["shape", "device", "type", "dtype", "strides"],
)
def test_a_wrong_argument_is_refused_before_any_write(make, spoil, error, device):
    problem = small(make)
    plan = problem.select(device)
    for position in range(len(problem.arguments)):
        good = problem.on(device)
        arguments = [spoil(x) if i == position else x for i, x in enumerate(good)]
        with pytest.raises(error, match=f"baracuda.{plan.sku.op}.*got"):
            plan.can_implement(*arguments)
        with pytest.raises(error, match=f"baracuda.{plan.sku.op}.*got"):
            plan.run(*arguments, workspace=workspace_for(plan))
        assert_same_bits(good[-1], problem.arguments[-1])


def test_overlapping_buffers_are_refused(device):
    problem = small(msort)
    plan, (x, values, indices) = problem.select(device), problem.on(device)
    with pytest.raises(bt.InvalidProblemError, match="overlap"):
        plan.can_implement(x, x, indices)
    arena = torch.zeros(plan.workspace_size + 4096, dtype=torch.uint8, device=device)
    inside = arena[: x.nbytes].view(x.dtype).view(x.shape)
    with pytest.raises(bt.InvalidProblemError, match="overlap"):
        plan.run(inside, values, indices, workspace=arena)


@pytest.mark.parametrize(
    ("make", "change", "error", "message"),
    [
        (msort, {"batch": -1}, bt.InvalidProblemError, "batch.*-1"),
        (msort, {"batch": 2**40, "row_len": 2**40}, bt.InvalidProblemError, str(2**40)),
        (msort, {"row_len": 2.5}, bt.InvalidProblemError, "row_len.*2.5"),
        (msort, {"dtype": "float32"}, bt.InvalidProblemError, "dtype"),
        (msort, {"dtype": torch.complex64}, bt.UnsupportedError, "(?i)complex"),
        (segment_mean, {"dtype": torch.int32}, bt.UnsupportedError, "int32"),
        (index_add, {"add_dim": 2}, bt.InvalidProblemError, "dim.*2"),
        (index_add, {"src_shape": (4, -2)}, bt.InvalidProblemError, "src_shape.*-2"),
        (fill, {"value": 300, "dtype": torch.uint8}, bt.InvalidProblemError, "300"),
        (trace, {"n": 2**70}, bt.InvalidProblemError, str(2**70)),
    ],
)
def test_a_bad_descriptor_is_refused_at_select(make, change, error, message, device):
    problem = small(make)
    with pytest.raises(error, match=message):
        problem.plan.select(dataclasses.replace(problem.descriptor, **change), device)


def test_another_descriptor_or_device_is_refused():
    with pytest.raises(bt.InvalidProblemError, match="MsortDescriptor.*TraceDescriptor"):
        bt.MsortPlan.select(small(trace).descriptor, "cpu")
    for device in ("meta", "cuda:99"):
        with pytest.raises(bt.UnsupportedError, match=device):
            small(trace).select(device)


def test_run_records_no_gradient_and_cannot_corrupt_one(device):
    problem = small(segment_mean)
    plan, (data, ids, output) = problem.select(device), problem.on(device)
    loss = (data.requires_grad_()[:SEGMENTS] * output).sum()
    plan.run(data, ids, output, workspace=workspace_for(plan))
    assert not output.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(bt.InvalidProblemError, match="output must not require grad"):
        plan.run(data, ids, output.requires_grad_(), workspace=workspace_for(plan))


@every_plan
def test_run_inside_compiled_code(make, device):
    torch.compiler.reset()
    problem = small(make)
    plan, arguments = problem.select(device), problem.on(device)
    run = torch.compile(lambda *args, **kw: plan.run(*args, **kw), backend="aot_eager")
    run(*arguments, workspace=workspace_for(plan))
    assert_rounds_to(arguments[-1], problem.expected, ulps=1)


@every_plan
@pytest.mark.parametrize("sizes", [(300, 130), (3, 40000)])
def test_every_variant_replays_in_a_cuda_graph(make, sizes, cuda):
    first, second = (make(*sizes, torch.float32, small_integers) for _ in range(2))
    for plan in first.variants(cuda):
        arguments, workspace, graph = first.on(cuda), workspace_for(plan), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            plan.run(*arguments, workspace=workspace)
        for problem in (second, first):
            for buffer, value in zip(arguments, problem.arguments):
                buffer.copy_(value)
            graph.replay()
            assert_rounds_to(arguments[-1], problem.expected, repr(plan), ulps=1)
