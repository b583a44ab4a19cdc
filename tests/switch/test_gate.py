"""The gate beside threads, modes and other libraries."""

import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import baracuda_torch as bt
from baracuda_torch._switch.aten import recipe

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once")


def run_python(program, **variables):
    """In a process of its own, since a kernel is registered only once."""
    path = os.pathsep.join([str(Path(bt.__file__).parents[1]), os.getenv("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", f"import torch, baracuda_torch as bt\n{program}"],
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


EXTENSION = """
#include <ATen/ops/rand.h>
#include <thread>

extern "C" __attribute__((visibility("default"))) void work_on_another_thread() {
  const at::Tensor x = at::rand({2, 1 << 15});
  std::thread([&] {
    x[0].narrow(0, 0, 9).topk(3), x[0].topk(3), x[1].quantile(0.5);
    x[0].index_add_(0, x[1].argsort(), x[1]);
  }).join();
}
"""


def test_an_extension_that_holds_the_gil_may_call_from_other_threads(tmp_path):
    (tmp_path / "gate.cpp").write_text(EXTENSION)
    extension = recipe.compiled(Path(torch.__file__).parent, tmp_path, tmp_path)
    done = run_python(
        f"import ctypes; bt.enable(); ctypes.PyDLL({str(extension)!r}).work_on_another_thread()\n"
        "print(bt.routing_report().routed, bt.routing_report().declined)"
    )
    assert done.stdout == "4 1\n"


def mixture(x, quantile=True):
    """Goes through every family of handlers."""
    values, ids = (x * 2).topk(4, 0)
    rows = x.sin()[ids[:, 0]] * values
    table = x.index_reduce(0, ids[:, 1], rows, "mean").index_add(0, ids[:, 2], rows)
    result = table.sort(0)[0] * table.median(0)[0] * table.kthvalue(3, 0)[0]
    return result * table.quantile(0.3, 0) if quantile else result


@pytest.fixture
def x(device, any_size):
    return torch.randn(80, 9, dtype=torch.float64, device=device, requires_grad=True)


def test_the_switch_may_be_toggled_beside_busy_threads(x):
    expected, results, stop = mixture(x), [], threading.Event()

    def work():
        while not stop.is_set():
            try:
                results.append(torch.allclose(mixture(x), expected))
            except Exception as error:
                results.append(error)

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    routed = 0
    while len(results) < 100 or not routed:
        with bt.enable(deterministic=len(results) % 2):
            stop.wait(1e-4)
        routed += calls("routed")
    stop.set()
    for thread in threads:
        thread.join()
    assert set(results) == {True}


def test_a_mode_sees_the_calls_that_it_saw(x):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.seen.append(str(op))
            return op(*args, **kwargs or {})

    def program():
        with Recorder() as mode:
            mode.seen = []
            return with_gradients(mixture(x), (x,)), mode.seen

    assert_unchanged(program)
    assert calls("routed", "topk") == 1


def test_autograd_saves_what_it_saved(x):
    def program():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            mixture(x)
        return [(tuple(each.shape), each.dtype) for each in saved]

    assert_unchanged(program)
    assert calls("routed", "topk") == 1


def test_selective_checkpointing_keeps_topk(x):
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.topk.default])
    run = partial(checkpoint, mixture, x, use_reentrant=False, context_fn=keep)
    assert_unchanged(lambda: with_gradients(run(), (x,)))
    assert calls("routed", "topk") == 1


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize("context", [partial(FlopCounterMode, display=False), bt.enable])
def test_a_checkpoint_recomputes_whatever_has_come_or_gone(context, around, x):
    # From 2.14 on, PyTorch's own quantile for the CPU saves other tensors under a mode.
    function = partial(mixture, quantile=context is bt.enable or torch.__version__ < "2.14")

    def step():
        if around == "forward":
            with context():
                result = checkpoint(function, x, use_reentrant=False)
            return with_gradients(result, (x,))
        result = checkpoint(function, x, use_reentrant=False)
        with context():
            return with_gradients(result, (x,))

    expected = with_gradients(function(x), (x,))
    if context is not bt.enable:
        bt.enable()
    torch.testing.assert_close(step(), expected)
    assert calls("routed", "topk")


@pytest.mark.parametrize("checkpoints", [False, True])
def test_batched_gradients(checkpoints, x):
    grads = torch.randn(3, *x.shape, dtype=x.dtype, device=x.device)

    def program():
        result = checkpoint(mixture, x, use_reentrant=False) if checkpoints else mixture(x)
        return torch.autograd.grad(result, x, grads, is_grads_batched=True)

    assert_unchanged(program)
    assert calls("routed", "topk")


def test_a_handlers_own_error_surfaces_and_a_lack_of_memory_is_left_to_pytorch(any_size):
    x, message = torch.randn(9), "a fault of ours"

    def fail(*_, **__):
        raise RuntimeError(message)

    with torch.library._scoped_library("baracuda", "IMPL") as library, bt.enable():
        library.impl("msort", fail, "CPU")
        with pytest.raises(RuntimeError, match=message):
            x.sort()
        message = "out of memory"
        assert x.sort().values.tolist() == sorted(x.tolist())
    assert calls("declined", "out of memory") == 1


def test_a_sum_that_must_repeat_is_not_left_to_pytorch_for_lack_of_memory():
    def fail(*_):
        raise RuntimeError("out of memory")

    with torch.library._scoped_library("baracuda", "IMPL") as library:
        library.impl("_checked_add_", fail, "CPU")
        with bt.enable(deterministic=True), pytest.raises(torch.OutOfMemoryError):
            torch.ones(2).index_add(0, torch.arange(2), torch.ones(2))


def test_a_sum_that_is_half_done_is_not_done_again_for_lack_of_memory():
    turns = []

    def fail_in_second_turn(dst, dim, ids, *_):
        turns.append(len(ids))
        if len(turns) == 2:
            raise RuntimeError("out of memory")

    table, ids = torch.zeros(2**16, 16), torch.arange(2**20) % 2**16
    with torch.library._scoped_library("baracuda", "IMPL") as library:
        library.impl("_checked_add_", fail_in_second_turn, "CPU")
        with bt.enable(), pytest.raises(torch.OutOfMemoryError):
            table.index_add_(0, ids, torch.ones(len(ids), 16))
    assert turns[0] < len(ids) and not table.any()


NO_KERNELS = """
def fail(*_, **__):
    raise RuntimeError("no kernel image is available")

library = torch.library.Library("baracuda", "IMPL")
library.impl("msort", fail, "CUDA")
x, ids = torch.randn(2**18, 4, device="cuda"), torch.randint(7, (2**18,), device="cuda")
with bt.enable(deterministic=True):
    first, *others = (x[:7].index_add(0, ids, x) for _ in range(5))
    assert not torch.are_deterministic_algorithms_enabled()
assert all(torch.equal(first, other) for other in others)
print(bt.routing_report())
"""


def test_sums_repeat_on_a_gpu_that_the_library_has_no_kernels_for(cuda):
    assert "no kernels for that GPU" in run_python(NO_KERNELS).stdout


OTHER_LIBRARY = """
from baracuda_torch._switch import thresholds
thresholds.THRESHOLDS["topk"]["cpu"] = [thresholds.Least(0)]
x, ids, seen = torch.randn(2**15), torch.arange(2**15), []
index_add = torch.library.get_kernel("aten::index_add", "CPU")

def theirs(keys, *args, **kwargs):
    seen.append(1)
    return index_add.call_boxed(keys, *args, **kwargs)

def hold(key):
    library = torch.library.Library("aten", "IMPL")
    library.impl("index_add", theirs, key, with_keyset=True)
    return library

def check(held):
    seen.clear()
    assert torch.equal(x.index_add(0, ids, x), 2 * x) and x.topk(2)
    report = bt.routing_report()
    assert (len(seen), report.routed) == (held, 2 - held), report
    assert ("aten::index_add is left to another" in str(report)) == held, report
    bt.disable()

for key in ("BackendSelect", "CPU"):
    library = hold(key)
    bt.enable(deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    check(held=True)
    assert not torch.are_deterministic_algorithms_enabled()
    library._destroy()
    bt.enable()
    check(held=False)

bt.enable()
library = hold("BackendSelect")
check(held=True)
"""


def test_another_librarys_kernel_keeps_its_operator_whether_it_came_before_or_after():
    run_python(OTHER_LIBRARY)


def test_without_a_compiler_the_hook_says_that_it_is_off_and_sums_still_repeat(tmp_path):
    done = run_python(
        "import pathlib, sys, warnings; warnings.simplefilter('error')\n"
        "from baracuda_torch._switch.aten import gate\n"
        f"gate.PREBUILT = pathlib.Path({str(tmp_path)!r})\n"
        "with bt.enable(deterministic=True):\n"
        "    print('enabled', file=sys.stderr)\n"
        "    assert torch.are_deterministic_algorithms_enabled()\n"
        "    torch.randn(2**15).sort()\n"
        "assert not torch.are_deterministic_algorithms_enabled()\n"
        "bt.enable()\n"
        "assert not torch.are_deterministic_algorithms_enabled()\n"
        "print(bt.routing_report())",
        CXX="no-such-compiler",
        XDG_CACHE_HOME=str(tmp_path),
    )
    for text in (done.stderr.partition("enabled")[0], done.stdout):
        assert "The aten hook is off" in text and "no C++ compiler 'no-such-compiler'" in text
