"""The examples, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

import baracuda_torch

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, device, *arguments):
    package_parent = str(Path(baracuda_torch.__file__).parents[1])
    path = os.pathsep.join(filter(None, [package_parent, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, EXAMPLES / name, "--device", device, *arguments]
    environment = {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def accuracy(output):
    return float(re.fullmatch(r"test accuracy: (\d\.\d{3})", output.splitlines()[-1])[1])


def test_digits_learns(device):
    assert accuracy(run_example("digits_graph.py", device)) >= 0.95


def test_digits_learns_when_compiled(device):
    assert accuracy(run_example("digits_graph.py", device, "--compile")) >= 0.95


def test_deterministic_digits_runs_end_with_the_same_weights(device):
    outputs = [run_example("digits_graph.py", device, "--deterministic") for _ in range(2)]
    first, second = (re.search(r"weights digest: (\w{16})", output)[1] for output in outputs)
    assert first == second
    assert accuracy(outputs[0]) >= 0.95


def test_colour_transfer_moves_each_photograph_to_the_other_palette(device, tmp_path):
    picture = tmp_path / "picture.jpg"
    output = run_example("colour_transfer.py", device, "--steps", "100", "--output", picture)
    distances = re.findall(r"([\d.]+) -> ([\d.]+)", output)
    assert len(distances) == 2
    assert all(float(after) < float(before) / 10 for before, after in distances)
    with Image.open(picture) as saved:
        assert saved.size == (800, 534)


def test_the_sparse_autoencoder_rebuilds_unseen_digits(device):
    output = run_example("sparse_autoencoder.py", device)
    assert int(re.search(r"lose under (\d+)%", output)[1]) <= 35


def test_unedited_model_learns_alike_and_repeats_under_the_switch(device):
    stride = "24" if device == "cpu" else "1"
    output = run_example("unedited_model.py", device, "--steps", "5", "--stride", stride)
    (first, plain), (_, switched) = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output)
    assert float(plain) < float(first) and abs(float(switched) - float(plain)) <= 1e-3
    assert re.search(r"^enable.*two runs agree$", output, re.MULTILINE)
    assert "whole layer (" in output


def test_replayed_batches_train_as_the_unpadded_ones_do(device):
    output = run_example("replayed_batches.py", device, "--steps", "20", "--graphs", "16")
    (first, last), _ = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output)
    assert float(last) < float(first) and output.splitlines()[-1].startswith("the losses agree")


def test_plans_match_pytorch(device):
    what = "graph replay" if device == "cuda" else "step"
    assert run_example("plans.py", device).splitlines()[-1] == f"every {what} matched PyTorch"


def test_the_fluid_keeps_its_energy_and_has_a_shell_of_neighbours(device, tmp_path):
    picture = tmp_path / "picture.png"
    arguments = "--cells", "4", "--steps", "200", "--output", picture
    output = run_example("lennard_jones.py", device, *arguments)
    assert float(re.search(r"largest drift ([\d.]+)", output)[1]) < 0.005
    height, radius = map(float, re.search(r"g\(r\): ([\d.]+) at ([\d.]+)", output).groups())
    assert 2.5 < height < 3.5 and 1.05 < radius < 1.15
    assert picture.stat().st_size > 0
