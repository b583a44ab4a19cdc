"""Runs the steps of one unedited model at a time, inside a worker of `benchmarks.models`."""

import gc
import time
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import baracuda_torch as bt

from . import unedited
from .harness.profiles import top_items
from .harness.timing import Meter

SKETCH_LENGTH = 1021  # a prime, so that rows of any usual width fall on different places


class Side(NamedTuple):
    switched: bool
    deterministic: bool = False


class Reading(NamedTuple):
    """All that is known of a side but its time."""

    sketches: list[list[float]]  # of the loss or output, and of the gradients if there are any
    repeats: bool | None  # whether two steps gave the same bits, where that is promised
    peak_bytes: int | None
    report: list[str]


class Stepper:
    def __init__(self, device: str, scale: float) -> None:
        self.device, self.scale = device, scale
        self.meter = Meter(torch.device(device), budget_ms=0)
        self.is_compiled = False
        torch.backends.cuda.matmul.allow_tf32 = True
        warnings.filterwarnings("ignore", message=".*deterministic")

    def unload(self) -> None:
        """Raises if an error has spoilt this process's use of the GPU."""
        self._take(Side(switched=False))
        self.model = None
        gc.collect()
        gc.freeze()  # What is left is the libraries', and need not be searched again.
        self.meter.wait()
        torch.cuda.empty_cache()

    def load(self, name: str) -> None:
        self.unload()
        self.model = unedited.make(name, self.device, self.scale)

    def compile(self, name: str, side: Side) -> None:
        """From here on this process serves only that side, so that the other cannot shape it."""
        from torch._inductor import config

        config.compile_threads = 1  # Other workers have the other cores.
        self.load(name)
        self._take(side)
        self.model.forward, self.is_compiled = torch.compile(self.model.forward), True
        while not self._warm_up():
            time.sleep(1)

    def _warm_up(self) -> bool:
        """False if other workers hold too much of the GPU's memory just now."""
        try:
            for _ in range(2):  # Code after a graph break may be compiled again for a new size.
                self.model.step()
            is_warm = True
        except torch.OutOfMemoryError:
            is_warm = False
        torch.cuda.empty_cache()
        return is_warm

    def read(self, side: Side) -> Reading:
        if not self.is_compiled:
            bt.disable()  # so that the report starts afresh
        self._take(side)
        # TF32's rounding flips ReLUs, which hides small faults. Compiled code has it built in.
        torch.backends.cuda.matmul.allow_tf32 = self.is_compiled
        results = self.model.step()
        report = str(bt.routing_report()).splitlines() if side.switched else []
        repeats = all(map(torch.equal, results, self.model.step())) if all(side) else None
        torch.backends.cuda.matmul.allow_tf32 = True
        parts = (part for part in (results[:1], results[1:]) if part)
        sketches = [torch.cat([_sketch(x) for x in part]).tolist() for part in parts]
        del results
        peak_bytes = self.meter.peak_bytes(self.model.step) if self.meter.on_gpu else None
        return Reading(sketches, repeats, peak_bytes, report)

    def time(self, side: Side, steps: int) -> float:
        self._take(side)
        return self.meter.time_in_a_loop(self.model.step, steps)

    def profile(self, side: Side) -> str:
        self.time(side, 1)
        return top_items(self.model.step)

    def _take(self, side: Side) -> None:
        if self.is_compiled:
            return
        if side.switched:
            bt.enable(deterministic=side.deterministic)
        else:
            bt.disable()
        is_pytorchs = side.deterministic and not side.switched
        if torch.are_deterministic_algorithms_enabled() != is_pytorchs:
            torch.use_deterministic_algorithms(is_pytorchs, warn_only=True)


def _sketch(x: Tensor) -> Tensor:
    """A few sums that every element takes part in: small enough to send to another process."""
    flat = x.detach().flatten().float().nan_to_num(torch.nan, neginf=0)
    length = min(len(flat), SKETCH_LENGTH)
    return pad(flat, (0, -len(flat) % length)).view(-1, length).sum(0)
