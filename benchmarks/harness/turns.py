"""Times rivals in many short rounds. A host's speed drifts, but hardly within one round."""

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

MIN_ROUNDS = 3
TURN_MS = 10.0  # A turn has as many timed calls as fill this.
# A ratio is wanted to a tenth of its distance from 1, within these bounds.
FINEST, COARSEST = 0.003, 0.01
# Of normal samples, the median's standard error over their median deviation, times sqrt(count).
ERROR_PER_DEVIATION = 1.86

Turn = Callable[[int], float]  # times that many calls, and gives the milliseconds of one


class Ratio(NamedTuple):
    value: float
    error: float  # the standard error, as a share of the value

    @property
    def is_settled(self) -> bool:
        return self.error <= min(max(abs(self.value - 1) / 10, FINEST), COARSEST)


def ratio_of(ours: Sequence[float], theirs: Sequence[float]) -> Ratio:
    """The median, over the rounds, of their time over ours."""
    logs = [math.log(b / a) for a, b in zip(ours, theirs)]
    middle = statistics.median(logs)
    deviation = statistics.median(abs(x - middle) for x in logs)
    return Ratio(math.exp(middle), ERROR_PER_DEVIATION * deviation / math.sqrt(len(logs)))


def take_turns(
    turns: Mapping[Hashable, Turn], pairs: Sequence[tuple[Hashable, Hashable]], budget_ms: float
) -> dict[Hashable, list[float]]:
    """Each rival's time in each round. Ends early once the ratio of every pair is settled."""
    times = {rival: [] for rival in turns}
    order, began, rounds = list(turns), time.monotonic(), 0
    while True:
        for rival in order:
            calls = math.ceil(TURN_MS / min(times[rival], default=TURN_MS))
            times[rival].append(turns[rival](calls))
        order.append(order.pop(0))
        rounds += 1
        spent_ms = (time.monotonic() - began) * 1e3
        # A few quick rounds can agree by chance, so a share of the budget is always spent.
        if (rounds >= MIN_ROUNDS or not budget_ms) and spent_ms >= budget_ms / 5:
            ratios = (ratio_of(times[ours], times[theirs]) for ours, theirs in pairs)
            if spent_ms >= budget_ms or all(ratio.is_settled for ratio in ratios):
                return times
