"""One race: check our result, then time it and its peers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .timing import Call, Meter

Check = Callable[[Any], None]

# A peer whose first sample is this many times the best peer's time cannot win.
HOPELESS = 2.0


@dataclass
class Peer:
    """A rival. Races that share the object share its timing."""

    name: str
    call: Call
    compiled: bool = False
    ms: float | None = None


@dataclass
class Race:
    problem: str
    ours: Call
    check: Check  # raises unless given the right result of the first call
    peers: Sequence[Peer]
    compulsory_bytes: int | None = None
    host_bound: bool = False
    weigh: bool = False  # whether to measure peak memory too


@dataclass
class Result:
    group: str
    row: str
    tags: dict[str, Any]
    problem: str = ""
    ours_ms: float | None = None
    peers_ms: dict[str, float] = field(default_factory=dict)
    peer: str | None = None
    peer_ms: float | None = None
    ratio: float | None = None
    floor_ms: float | None = None
    peak_bytes: int | None = None
    peers_peak_bytes: dict[str, int] = field(default_factory=dict)
    host_bound: bool = False
    error: str | None = None

    @property
    def peer_peak_bytes(self) -> int | None:
        return self.peers_peak_bytes.get(self.peer)

    @property
    def floor_share(self) -> float | None:
        return self.floor_ms / self.ours_ms if self.floor_ms and self.ours_ms else None


class Entry(NamedTuple):
    """A line of a table. Its inputs are made only when `prepare` is called."""

    group: str  # the operator, which is a column of the table
    row: str  # the input at full scale, in words
    prepare: Callable[[], Race]
    tags: dict[str, Any] | None = None  # kept in the JSON, for the report


def run_entry(entry: Entry, meter: Meter, bandwidth: float, use_compiled: bool) -> Result:
    """Never raises: a wrong result or an exception goes into `Result.error`."""
    result = Result(entry.group, entry.row, entry.tags or {})
    try:
        race = entry.prepare()
        result.problem, result.host_bound = race.problem, race.host_bound
        race.check(race.ours())
        result.ours_ms = meter.time(race.ours, host_bound=race.host_bound)
        if race.compulsory_bytes is not None and not race.host_bound:
            result.floor_ms = race.compulsory_bytes / bandwidth * 1e3
        peers = [peer for peer in race.peers if use_compiled or not peer.compiled]
        best = _time_peers(peers, meter, race.host_bound, result)
        result.peer, result.peer_ms, result.ratio = best.name, best.ms, best.ms / result.ours_ms
        if race.weigh and meter.on_gpu:
            result.peak_bytes = meter.peak_bytes(race.ours)
            result.peers_peak_bytes = {peer.name: meter.peak_bytes(peer.call) for peer in peers}
    except Exception as error:
        result.error = result.error or describe(error)
    return result


def _time_peers(peers: Sequence[Peer], meter: Meter, host_bound: bool, result: Result) -> Peer:
    for peer in peers:
        hopeless_ms = HOPELESS * min(result.peers_ms.values(), default=math.inf)
        try:
            if peer.ms is None:
                peer.ms = meter.time(peer.call, host_bound=host_bound, hopeless_ms=hopeless_ms)
            result.peers_ms[peer.name] = peer.ms
        except Exception as error:
            # The other peers still give a figure, but it may flatter us, so the row is an error.
            result.error = f"peer {peer.name}: {describe(error)}"
    return min((peer for peer in peers if peer.ms is not None), key=lambda peer: peer.ms)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
