"""Times whole steps of unedited models, with the switch against without it."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

import baracuda_torch as bt

from . import unedited
from .harness import runner
from .harness.checks import require
from .harness.race import Entry, Peer, Race, faster
from .harness.tables import Table

TABLE = Table(
    "models",
    "Whole steps of unedited models under enable()",
    {"eager": "Eager", "compiled": "Compiled", "deterministic": "Deterministic"},
    charted=("eager", "compiled", "deterministic"),
)
# row: the model, and the speed-ups to reach in each of TABLE's groups that it runs in
MODELS = {
    "gcn": (unedited.gcn, {"eager": 4, "compiled": 1.7, "deterministic": 9}),
    "sage": (unedited.sage, {"eager": 3.5, "compiled": 1.9, "deterministic": 8.5}),
    "gat": (unedited.gat, {"eager": 4.5, "compiled": 1.7, "deterministic": 9}),
    "gatv2": (partial(unedited.gat, v2=True), {"eager": 6, "deterministic": 10}),
    "schnet": (unedited.schnet, {"eager": 1.25, "deterministic": 1.3}),
    "mesh": (unedited.mesh, {"eager": 1.1, "deterministic": 1.1}),
    "gin": (unedited.gin, {"eager": 0.95, "deterministic": 1}),
    "sampler": (unedited.sampler, {"eager": 1.3}),
    "experts": (unedited.experts, {"eager": 1.5}),
}
HOST_BOUND_TURNS = {unedited.schnet: 3, unedited.gin: 7}
TOLERANCE = 2e-2  # of the results' norm, against the step without the switch: TF32 is coarse


def in_mode(switched: bool, deterministic: bool, step: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Leaves the mode set, so that only the first of a run of calls pays for the change."""
    if switched:
        bt.enable(deterministic=deterministic)
    else:
        bt.disable()
    if torch.are_deterministic_algorithms_enabled() != (deterministic and not switched):
        torch.use_deterministic_algorithms(deterministic and not switched, warn_only=True)
    return step()


def _compiled(model: unedited.Model) -> Callable[[], list[Tensor]]:
    @cache
    def forward() -> Callable[..., Tensor]:
        torch.compiler.reset()  # The shapes that one side has met must not shape the other's code.
        return torch.compile(model.forward)

    return lambda: model.step(forward())


def race(make: Callable[..., unedited.Model], group: str, options: argparse.Namespace) -> Race:
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    model = make(options.device, options.scale)
    compiled, deterministic = group == "compiled", group == "deterministic"
    ours, plain = (
        partial(in_mode, switched, deterministic, _compiled(model) if compiled else model.step)
        for switched in (True, False)
    )

    def check(results: list[Tensor]) -> None:
        if deterministic:
            require(all(map(torch.equal, results, ours())), "the same bits twice")
        actual, expected = (
            torch.cat([x.float().flatten() for x in tensors]).nan_to_num(torch.nan, neginf=0)
            for tensors in (results, in_mode(False, False, model.step))
        )
        error = float((actual - expected).norm() / expected.norm())
        require(error <= TOLERANCE, f"the results without the switch, off by {error:.2g}")

    peers = [Peer("PyTorch", plain, compiled)]
    turns = HOST_BOUND_TURNS.get(make, 1)
    return Race(
        model.name, ours, check, peers, weigh=group == "eager", compiled=compiled, turns=turns
    )


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for row, (make, targets) in MODELS.items():
        for group, target in targets.items():
            if group != "compiled" or not options.no_compile:
                yield Entry(group, row, partial(race, make, group, options), faster(target))


def main() -> int:
    options = runner.make_parser("benchmarks.models", __doc__, budget_ms=150).parse_args()
    tf32 = torch.backends.cuda.matmul.allow_tf32
    try:
        return runner.conclude(runner.run(entries, options, compiled_groups=("compiled",)))
    finally:
        in_mode(False, False, list)
        torch.backends.cuda.matmul.allow_tf32 = tf32


if __name__ == "__main__":
    sys.exit(main())
