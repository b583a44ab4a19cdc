"""Whatever the input and the caller, memory stays intact and the process stays usable."""

import contextlib
import gc
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import checks
from support.compare import assert_same_bits
from support.generators import (
    INDEX_DTYPES,
    guards_intact,
    hostile_ids,
    lay_out,
    make_ids,
    small_integers,
)

import baracuda_torch as bt

REDUCTIONS = [bt.segment_sum, bt.segment_mean, bt.segment_max, bt.segment_min, bt.segment_softmax]


def assert_usable(device):
    assert bt.msort(torch.tensor([2.0, 1.0], device=device)).indices.tolist() == [1, 0]


def with_junk(valid, size, share):
    """`valid`, with a share of it replaced by other values in range and by values out of range."""
    junk = hostile_ids(valid.numel(), size, valid.dtype).view(valid.shape).to(valid.device)
    junk = torch.where(torch.rand_like(valid.float()) < 0.5, junk, torch.randint_like(valid, size))
    return torch.where(torch.rand_like(valid.float()) < share, junk, valid)


def workload(data, ids, segments):
    """One deterministic call of each kernel."""
    values, indices = bt.msort(data, 0)
    sums = bt.segment_sum(data, ids, segments, deterministic=True)
    return [
        values,
        indices,
        bt.msort_backward(data, indices, 0),
        sums,
        bt.index_add(sums, 0, ids, data, deterministic=True),
        bt.index_select(sums, 0, ids),
        bt.segment_mean(data, ids, segments, deterministic=True),
        bt.segment_mean_backward(sums, ids),
        bt.segment_softmax(data, ids, segments, deterministic=True),
        *bt.segment_max(data, ids, segments),
        bt.trace(data),
        bt.fill_(torch.empty_like(data), 3),
    ]


def problem(rows, width, segments, device):
    return (
        torch.randn(rows, width).to(device),
        make_ids("zipf", rows, segments).to(device),
        segments,
    )


def assert_same_results(actual, expected, case=""):
    for position, pair in enumerate(zip(actual, expected, strict=True)):
        assert_same_bits(*pair, f"result {position} of the workload {case}")


@contextlib.contextmanager
def cpu_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(40,), (9000,), (5000, 32)], ids=str)
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_hostile_ids_are_skipped(device, index_dtype, shape, share):
    ids = hostile_ids(shape[0], 7, index_dtype)
    ids[torch.rand(shape[0]) >= share] = 1
    data = small_integers(shape, torch.float32).to(device)
    for check in checks.check_sum, checks.check_mean, checks.check_extrema, checks.check_softmax:
        check(data, ids, 7)
    table = lay_out(data[:7], "padded")
    checks.check_select(table, ids)
    checks.check_mean_backward(table, ids)
    checks.check_index_add(table, ids, data)
    assert guards_intact(table)


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(300, 7), (9, 1024), (2, 70000), (1, 300000)], ids=str)
def test_indices_that_are_no_permutation_write_only_to_the_output(device, shape, index_dtype):
    grad = torch.randn(shape, device=device)
    descriptor = bt.MsortBackwardDescriptor(batch=shape[0], row_len=shape[1], dtype=grad.dtype)
    plan = bt.MsortBackwardPlan.select(descriptor, device)
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
    for share in 0.1, 1.0:
        indices = with_junk(grad.argsort().to(index_dtype), shape[1], share)
        out = lay_out(grad, "contiguous")
        plan.run(grad, indices, out, workspace)
        assert guards_intact(out)
        assert bt.msort_backward(grad, indices, 0).shape == shape
    assert_usable(device)


@pytest.mark.parametrize("index_dtype", INDEX_DTYPES, ids=str)
def test_malformed_offsets_still_give_each_row_at_most_one_segment(device, index_dtype):
    rows = 70000
    ascending = torch.randint(rows, (300,), dtype=index_dtype).sort().values
    for offsets in (
        ascending.flip(0),
        with_junk(ascending, rows, 0.1),
        with_junk(ascending, rows, 1),
    ):
        segments = bt.Segments.from_offsets(offsets.to(device), rows)
        counts = bt.segment_sum(torch.ones(rows, device=device), segments)
        members = bt.index_select(torch.ones_like(counts), 0, segments)
        assert counts.shape == (299,)
        assert counts.sum() == members.sum() <= rows


@pytest.mark.parametrize("shape", [(30,), (9000, 1), (9000, 32), (600, 300)], ids=str)
@pytest.mark.parametrize("share", [0.02, 1.0])
def test_a_damaged_grouping_causes_no_access_out_of_bounds(device, shape, share):
    data, segments = torch.randn(shape, device=device), shape[0] // 3
    for kind in "zipf", "all equal":
        ids = make_ids(kind, shape[0], segments).to(device)
        grouping = bt.Segments.from_ids(ids, segments)._grouping
        damaged = bt.Segments(ids, with_junk(grouping, shape[0], share), segments)
        for reduce in REDUCTIONS:
            reduce(data, damaged)
        table = lay_out(data[:segments], "padded")
        bt.index_select(table, 0, damaged)
        bt.segment_mean_backward(table, damaged)
        bt.index_add_(table, 0, damaged, data)
        assert guards_intact(table)
    assert_usable(device)


def test_overlapping_arguments_are_refused(device):
    memory = torch.arange(24, device=device).view(6, 4) % 3
    before, index = memory.clone(), torch.tensor([0, 1, 2], device=device)
    for dst, ids, src in [
        (memory[:3], index, memory[:3]),
        (memory[:3], index, memory[2:5]),
        (memory[:3, :3], index, memory[:3, :3].t()),
        (memory[:3], memory[2, :3], before[:3]),
        (memory[:1].expand(3, 4), index, before[:3]),
        (memory.as_strided((3, 4), (2, 1)), index, before[:3]),
    ]:
        with pytest.raises(RuntimeError, match="baracuda.index_add_: .*overlap"):
            bt.index_add_(dst, 0, ids, src)
    with pytest.raises(RuntimeError, match="baracuda.fill_: .*overlap"):
        bt.fill_(memory[:1].expand(3, 4), 7)
    assert torch.equal(memory, before)


def test_arguments_that_share_a_tensor_but_no_element_are_accepted(device):
    index = torch.tensor([2, 0, 0], device=device)
    for split in (
        (lambda x: x.chunk(2)),
        (lambda x: (x[::2], x[1::2])),
        (lambda x: x[:3].chunk(2, 1)),
    ):
        dst, src = split(torch.arange(48.0, device=device).view(6, 8))
        checks.check_index_add(dst, index, src)
    x = torch.ones(3, device=device)
    assert bt.index_add(x, 0, index, x).tolist() == [3, 1, 2]


@pytest.mark.parametrize("size", [2**44, 2**50, 2**62, 2**63 - 1])
def test_absurd_sizes_raise_quickly_and_change_nothing(device, size):
    """The first size passes the checks, and then no address space can hold it."""
    data = torch.ones(1, dtype=torch.float64, device=device)
    ids = torch.zeros(1, dtype=torch.int64, device=device)
    dst = torch.zeros_like(data)
    calls = {
        "full": lambda: bt.full((size,), 1, dtype=data.dtype, device=device),
        "msort": lambda: bt.msort(data.expand(size)),
        "msort_backward": lambda: bt.msort_backward(data.expand(size), ids.expand(size)),
        "index_select": lambda: bt.index_select(data, 0, ids.expand(size)),
        "index_add_": lambda: bt.index_add_(dst, 0, ids.expand(size), data.expand(size)),
        "segment_mean_backward": lambda: bt.segment_mean_backward(data, ids.expand(size)),
        "trace": lambda: bt.trace(data.expand(size, 1, 1)),
        "Segments": lambda: bt.Segments.from_offsets(ids.expand(2), size),
        **{f.__name__: lambda f=f: f(data, ids, size) for f in REDUCTIONS},
    }
    for name, call in calls.items():
        start = time.process_time()
        with pytest.raises(RuntimeError, match=rf"baracuda\.{name}.*memory"):
            call()
        assert time.process_time() - start < 20, name
    assert (data.item(), ids.item(), dst.item()) == (1, 0, 0)
    assert_usable(device)


def test_running_out_of_memory_for_the_workspace_leaves_the_destination_alone(cuda):
    # Repeatable float64 sums group the ids, which takes a large workspace.
    dst, src = (
        torch.zeros(10, 1, device=cuda).double(),
        torch.ones(1 << 24, 1, device=cuda).double(),
    )
    ids = torch.zeros(1 << 24, dtype=torch.int32, device=cuda)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(cuda).total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    ballast = []  # takes up what the allocator still has in hand
    try:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(1 << 24, dtype=torch.uint8, device=cuda))
        with pytest.raises(torch.OutOfMemoryError, match="baracuda.index_add_: .*out of memory"):
            bt.index_add_(dst, 0, ids, src, deterministic=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not dst.any()
    assert bt.index_add_(dst, 0, ids, src, deterministic=True)[0].item() == 1 << 24


@pytest.mark.parametrize(
    "sizes",
    [(300_000, 1, 900), (140_000, 2, 400_000), (70_000, 5, 50), (9000, 40, 2000), (300, 700, 9)],
    ids=str,
)
def test_cpu_results_do_not_depend_on_the_thread_count(sizes):
    data, ids, segments = problem(*sizes, "cpu")

    def results():
        across = bt.segment_sum(data.t().contiguous(), ids, segments, dim=1)
        return [*workload(data, ids, segments), across, *bt.msort(data.double().flatten())]

    with cpu_threads(1):
        expected = results()
    for count in 2, 3, 7:
        with cpu_threads(count):
            assert_same_results(results(), expected, f"on {count} threads")


def test_calls_from_several_python_threads_and_streams(device):
    problems = [
        problem(2000 * k, width, 50 * k, device) for k, width in enumerate([1, 3, 16, 8], 6)
    ]
    expected = [workload(*arguments) for arguments in problems]
    if device == "cuda":
        torch.cuda.synchronize()

    def repeat(arguments, results):
        with (
            torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
        ):
            for _ in range(10):
                assert_same_results(workload(*arguments), results)
        return True

    with ThreadPoolExecutor(len(problems)) as pool:
        assert all(pool.map(repeat, problems, expected))


class _Workloads(torch.utils.data.Dataset):
    def __init__(self):
        self.arguments = problem(40_000, 4, 300, "cpu")

    def __len__(self):
        return 2

    def __getitem__(self, _):
        return [result.numpy() for result in workload(*self.arguments)]


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_a_forked_data_loader_worker_after_the_parent_has_used_threads():
    dataset = _Workloads()
    loader = torch.utils.data.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context="fork", collate_fn=list, timeout=120
    )
    with cpu_threads(2):
        expected = workload(*dataset.arguments)
        batches = list(loader)
    assert len(batches) == 2
    for batch in batches:
        assert_same_results([torch.from_numpy(result) for result in batch], expected)


def test_a_hundred_thousand_calls_leak_nothing(device):
    process = pytest.importorskip("psutil").Process()
    arguments = problem(8, 2, 3, device)

    def memory_after(calls):
        for _ in range(calls // 12):
            workload(*arguments)
            with contextlib.suppress(RuntimeError):
                bt.msort(arguments[0], 5)
        gc.collect()
        on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
        return process.memory_info().rss, on_device

    host, on_device = memory_after(6000)
    host_later, on_device_later = memory_after(100_000)
    assert on_device_later == on_device
    # One leaked tensor in a round of calls would be over a megabyte by now.
    assert host_later - host < 1 << 20


@pytest.mark.parametrize("sizes", [(50_000, 1, 700), (20_000, 32, 300)], ids=str)
def test_a_thousand_deterministic_repeats_beside_a_busy_stream(cuda, sizes):
    arguments = problem(*sizes, cuda)
    expected = workload(*arguments)
    busy, ballast = torch.cuda.Stream(), torch.zeros(1 << 24, device=cuda)
    differs = torch.zeros(len(expected), dtype=torch.bool, device=cuda)
    torch.cuda.synchronize()
    for load in itertools.islice(itertools.cycle([1, 8, 3]), 1000):
        with torch.cuda.stream(busy):
            for _ in range(load):
                ballast.sin_()
        differs |= torch.stack([(a != b).any() for a, b in zip(workload(*arguments), expected)])
    torch.cuda.synchronize()
    assert differs.tolist() == [False] * len(expected)


@pytest.mark.parametrize(
    ("dtype", "length"),
    [(torch.bfloat16, 450_001), (torch.float32, 500_001), (torch.float64, 1_400_003)],
    ids=str,
)
def test_a_long_row_that_is_no_permutation_leaves_the_others_alone(device, dtype, length):
    indices = torch.stack([torch.randperm(length) for _ in range(3)]).to(device)
    indices[1] = length - 1  # overfills the row's last bucket
    indices[1, ::5] = -1
    grad = torch.randn(3, length, device=device).to(dtype)
    out = bt.msort_backward(grad, indices)
    assert torch.equal(out[::2].gather(1, indices[::2]), grad[::2])


@pytest.mark.parametrize("call", [bt.segment_sum, torch.ops.baracuda.segment_sum])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_lack_of_gpu_memory_has_pytorchs_type(call, mode, cuda):
    x, ids = torch.ones(2, device=cuda, requires_grad=True), torch.arange(2, device=cuda)
    with mode(), pytest.raises(torch.OutOfMemoryError, match="baracuda.segment_sum"):
        call(x, ids, 2**41)
    assert_usable(cuda)
