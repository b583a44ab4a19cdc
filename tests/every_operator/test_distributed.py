"""DTensor, DistributedDataParallel and FSDP2, on two gloo ranks over the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs distributed")

TESTS = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": os.pathsep.join(sys.path),
    "OMP_NUM_THREADS": "1",
}


def start(*arguments):
    command = [sys.executable, *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=ENVIRONMENT, **options)


def outputs_of(*processes):
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def test_two_ranks_match_one_process(tmp_path):
    from every_operator.distributed_checks import CHECKS

    ranks = [
        start("-m", "every_operator.distributed_checks", tmp_path / "store", rank)
        for rank in (0, 1)
    ]
    for output in outputs_of(*ranks):
        assert [name for name in CHECKS if f"passed {name}\n" not in output] == []


def test_the_rules_also_load_when_dtensor_came_first():
    code = "import sys, torch.distributed.tensor, baracuda_torch; print(*sys.modules)"
    assert "baracuda_torch._distributed.rules" in outputs_of(start("-c", code))[0].split()


def test_the_example_trains():
    pytest.importorskip("sklearn")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    example = TESTS.parent / "examples" / "distributed.py"
    (output,) = outputs_of(start(*launcher, f"--master-port={port}", example))
    assert float(output.split("test accuracy: ")[1].split()[0]) > 0.95
