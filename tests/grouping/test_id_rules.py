"""Each kernel that reads ids can refuse a bad one, or count a negative one from the end."""

import subprocess
import sys

import pytest
import torch
from support import reference
from support.compare import assert_rounds_to, assert_same_bits
from support.generators import hostile_ids, small_integers

import baracuda_torch  # noqa: F401

ops = torch.ops.baracuda

# shape, dim, rows of the table
PROBLEMS = [
    ((700,), 0, 50),
    ((9000, 3), 0, 20_000),
    ((9000, 32), 0, 300),
    ((5, 3000), 1, 40),
    ((900, 7), 1, 4),
    ((3, 200, 8), 1, 9),
]


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("shape", "dim", "size"), PROBLEMS, ids=str)
def test_negative_ids_wrap(device, shape, dim, size, index_dtype):
    ids = torch.randint(-size, size, (shape[dim],), dtype=index_dtype)
    ids[:2] = torch.tensor([-size, size - 1])
    rows = small_integers(shape, torch.float32)
    table = small_integers((*shape[:dim], size, *shape[dim + 1 :]), torch.float32)
    selected = ops._checked_select(table.to(device), dim, ids.to(device), True)
    assert_rounds_to(selected, reference.index_select(table, dim, ids % size))
    for deterministic in False, True:
        out = table.to(device, copy=True)
        ops._checked_add_(out, dim, ids.to(device), rows.to(device), 2.0, deterministic, True)
        assert_rounds_to(out, reference.index_add(table, dim, ids % size, rows, 2))
    grouping = ops._checked_group(ids.to(device), size, False, True)
    assert_same_bits(grouping, torch.stack((ids % size).sort(stable=True)).int())


@pytest.mark.parametrize("wraps", [False, True])
def test_the_cpu_refuses_a_bad_id_before_it_writes(wraps):
    table = torch.zeros(5, 2)
    for bad in hostile_ids(100, 5).unique().tolist():
        if wraps and -5 <= bad < 0:
            continue
        ids = torch.tensor([0, 4, bad, 1])
        message = rf"must be in \[{-5 * wraps}, 5\), got {bad} at position 2"
        with pytest.raises(RuntimeError, match=message):
            ops._checked_add_(table, 0, ids, torch.ones(4, 2), 1.0, False, wraps)
        with pytest.raises(RuntimeError, match=message):
            ops._checked_select(table, 0, ids, wraps)
        with pytest.raises(RuntimeError, match=message):
            ops._checked_group(ids, 5, False, wraps)
    assert not table.any()


def test_no_id_names_a_row_of_an_empty_table(device):
    table, ids = torch.zeros(0, 2, device=device), torch.tensor([0], device=device)
    with pytest.raises(RuntimeError, match="must be empty for a table of no rows, got 1"):
        ops._checked_select(table, 0, ids, False)


# An assert spoils the CUDA context, so each kernel gets a process. They fork before CUDA starts.
ASSERTS = """
import os, torch, baracuda_torch as bt

def run(call, shape, dim, size, bad):
    ids = torch.randint(size, (shape[dim],), device="cuda")
    rows = torch.ones(shape, device="cuda")
    table = torch.ones(*shape[:dim], size, *shape[dim + 1 :], device="cuda")
    torch.ops.baracuda._set_strict_ids(True)
    call(rows, table, ids, dim)
    torch.cuda.synchronize()
    ids[-1] = bad
    try:
        call(rows, table, ids, dim)
        torch.cuda.synchronize()
    except RuntimeError as error:
        assert "device-side assert" in str(error), error
    else:
        raise AssertionError(f"nothing refused {bad} in {shape}")
    try:
        bt.msort(rows.as_strided((2**30,), (0,)))
    except RuntimeError as error:
        assert not isinstance(error, torch.OutOfMemoryError), error

select = lambda rows, table, ids, dim: bt.index_select(table, dim, ids)
add = lambda rows, table, ids, dim: bt.index_add_(table, dim, ids, rows)
group = lambda rows, table, ids, dim: bt.Segments.from_ids(ids, len(table))
children = []
for case in [
    (select, (900, 8), 0, 50, 50),
    (select, (3, 200, 8), 1, 9, -1),
    (select, (900, 7), 1, 4, 4),
    (select, (400_000, 64), 0, 200_000, -1),
    (add, (900,), 0, 50, 2**32),
    (add, (900, 7), 1, 4, -1),
    (group, (900,), 0, 50, 50),
    (group, (9000,), 0, 50, -1),
]:
    if not (child := os.fork()):
        try:
            run(*case)
        except BaseException as error:
            print(repr(error), flush=True)
            os._exit(1)
        os._exit(0)
    children.append(child)
raise SystemExit(any([os.waitpid(child, 0)[1] for child in children]))
"""


def test_a_gpu_asserts_on_a_bad_id(cuda):
    result = subprocess.run([sys.executable, "-c", ASSERTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
