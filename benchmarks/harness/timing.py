"""Measures time, peak memory and copy bandwidth on one device."""

import math
import statistics
import time
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise

import torch

Call = Callable[[], object]

MIN_REPEATS = 3
MAX_REPEATS = 40
SLOW_MS = 200.0  # one sample of a call this slow is as good as three
CALLS_PER_BURST = 100
HEAD_START_CYCLES = 2_000_000  # for the host, so that the GPU does not wait for it inside a sample


class Meter:
    def __init__(self, device: torch.device, budget_ms: float) -> None:
        self.device = device
        self.budget_ms = budget_ms
        self.on_gpu = device.type == "cuda"

    @cached_property
    def _evictor(self) -> torch.Tensor:
        l2_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        return torch.zeros(l2_bytes, dtype=torch.float32, device=self.device)

    def time(self, call: Call, *, host_bound: bool = False, hopeless_ms: float = math.inf) -> float:
        """Median milliseconds of `call`. One sample suffices if it is over `hopeless_ms`."""
        if host_bound:
            sample, calls = self._wall_samples, CALLS_PER_BURST
        else:
            sample, calls = (self._event_samples if self.on_gpu else self._wall_samples), 1
        call()
        (estimate,) = sample(call, 1, calls)
        if estimate > min(hopeless_ms, SLOW_MS):
            return estimate
        # Bursts are short and the host is noisy, so they always get every repeat.
        affordable = MAX_REPEATS if host_bound else int(self.budget_ms / (estimate * calls))
        repeats = min(max(affordable, MIN_REPEATS), MAX_REPEATS)
        return statistics.median(sample(call, repeats, calls))

    def time_in_a_loop(self, call: Call, repeats: int) -> float:
        """Median milliseconds of `call` as a training loop sees it: warm, and with no waits."""
        if not self.on_gpu:
            return statistics.median(self._wall_samples(call, 1 + repeats, 1)[1:])
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(1 + repeats)]
        for end in ends:
            call()
            end.record()
        self.wait()
        return statistics.median(start.elapsed_time(end) for start, end in pairwise(ends))

    def peak_bytes(self, call: Call) -> int:
        """The most GPU memory that `call` holds at once, outputs included."""
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_stats(self.device)["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats(self.device)["requested_bytes.all.peak"] - before

    def copy_bandwidth(self, num_bytes: int) -> float:
        """Bytes read plus bytes written per second by a plain copy."""
        source = torch.ones(max(num_bytes // 4, 1), device=self.device)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self.time(lambda: target.copy_(source)) * 1e3

    def _event_samples(self, call: Call, repeats: int, calls: int) -> list[float]:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        if repeats > 1:
            torch.cuda._sleep(HEAD_START_CYCLES)
        for start, end in pairs:
            # Reading, unlike writing, leaves no dirty lines for the timed call to write back.
            self._evictor.sum()
            start.record()
            for _ in range(calls):
                call()
            end.record()
        self.wait()
        return [start.elapsed_time(end) / calls for start, end in pairs]

    def _wall_samples(self, call: Call, repeats: int, calls: int) -> list[float]:
        samples = []
        for _ in range(repeats):
            self.wait()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            self.wait()
            samples.append((time.perf_counter() - start) * 1e3 / calls)
        return samples

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
