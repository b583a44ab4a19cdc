"""``Segments`` as an object: moving, copying, saving and loading."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import baracuda_torch as bt


def make(device):
    return bt.Segments.from_ids(torch.tensor([2, 0, -1, 2], device=device), np.int64(3))


def assert_works(segments, device):
    assert (segments.num_rows, segments.num_segments, segments.device.type) == (4, 3, device)
    x = torch.tensor([1.0, 2.0, 4.0, 8.0], device=device, requires_grad=True)
    sums = bt.segment_sum(x, segments)
    sums.sum().backward()
    assert (sums.tolist(), x.grad.tolist()) == ([2, 0, 9], [1, 1, 0, 1])


def test_moves_between_devices(device):
    assert_works(make("cpu").to(device), device)
    assert_works(make(device).to("cpu"), "cpu")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(duplicate, device):
    assert_works(duplicate(make(device)), device)


def test_saves_and_loads_with_weights_only(device):
    file = io.BytesIO()
    torch.save({"graph": make(device)}, file)
    for location in (None, "cpu"):
        file.seek(0)
        loaded = torch.load(file, map_location=location, weights_only=True)
        assert_works(loaded["graph"], location or device)


def test_a_later_format_is_refused(monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr("baracuda_torch._ops.segments._FORMAT_VERSION", 2)
        torch.save(make("cpu"), file)
    file.seek(0)
    with pytest.raises(bt.InvalidProblemError, match="format version 1, got version 2"):
        torch.load(file, weights_only=True)


DAMAGE = {
    "rows swapped": lambda s: {"grouping": s["grouping"].flip(1)},
    "a row twice": lambda s: {"grouping": s["grouping"][:, [0, 1, 1, 3]]},
    "a row out of range": lambda s: {"grouping": s["grouping"] + torch.tensor([[0], [4]])},
    "other ids": lambda s: {"ids": s["ids"].flip(0)},
    "fewer segments": lambda s: {"num_segments": 2},
    "cut short": lambda s: {"grouping": s["grouping"][:, 1:]},
    "floats": lambda s: {"grouping": s["grouping"].float()},
    "missing": lambda s: {"ids": None},
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_refused(damage, device, monkeypatch):
    file, state = io.BytesIO(), make("cpu").__getstate__()
    monkeypatch.setattr(bt.Segments, "__getstate__", lambda _: state | damage(state))
    torch.save(make("cpu"), file)
    file.seek(0)
    with pytest.raises(bt.InvalidProblemError, match="baracuda.Segments"):
        torch.load(file, map_location=device, weights_only=True)


def test_pytorchs_old_file_format_loads(device):
    file = io.BytesIO()
    torch.save(make(device), file, _use_new_zipfile_serialization=False)
    file.seek(0)
    assert_works(torch.load(file, weights_only=True), device)


@pytest.mark.parametrize(
    "use",
    [
        lambda segments: bt.segment_mean(torch.ones(4), segments),
        lambda segments: segments.order,
        lambda segments: segments.counts,
        lambda segments: segments.to("cpu"),
    ],
)
def test_a_damaged_file_in_the_old_format_is_refused_at_its_first_use(use):
    file, damaged = io.BytesIO(), make("cpu")
    damaged._grouping[1, 0] += 1
    torch.save(damaged, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    segments = torch.load(file, weights_only=True)
    with pytest.raises(bt.InvalidProblemError, match="a damaged one"):
        use(segments)


def test_one_built_in_inference_mode_serves_training(device):
    with torch.inference_mode():
        segments = make("cpu").to(device)
    assert_works(segments, device)


def test_prints_its_sizes():
    assert repr(make("cpu")) == "Segments(num_rows=4, num_segments=3, device='cpu')"
