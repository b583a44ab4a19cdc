"""Every registered operator has a record or is reached by one, and passes `opcheck` there."""

from collections import defaultdict
from functools import cache

import pytest
import torch
from support.modes import SAMPLES, loss_of, make_inputs, ops
from support.registry import ALL_RECORDS, CHOSEN_FAMILY, RAW_OPERATORS
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

QUICK_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")

# Plans have tests of their own, and an operator that takes no tensor has no modes.
OPERATORS = sorted(
    f"{name}.{schema.overload_name}".rstrip(".")
    for schema in torch._C._jit_get_all_schemas()
    if (name := schema.name.removeprefix("baracuda::")) != schema.name
    and "Tensor" in str(schema)
    and not name.endswith("_run")
    and name not in RAW_OPERATORS
)


def copied(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(dict)

    def note(self, name, args, options):
        """Keeps one call for each combination of ranks, dtypes and other arguments."""
        kind = [(x.dim(), x.dtype) if isinstance(x, torch.Tensor) else x for x in args]
        self.calls[name].setdefault(repr((kind, options)), ([*map(copied, args)], options))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "baracuda":
            self.note(op.name().removeprefix("baracuda::"), args, kwargs or {})
        return op(*args, **(kwargs or {}))

    def noting(self, name):
        """The public operator. The mode itself sees only those that it is made of."""

        def call(*args, **options):
            overload = torch._C._jit_resolve_packet(f"baracuda::{name}", *args, **options)
            self.note(f"{name}.{overload}".removesuffix(".default"), args, options)
            return getattr(ops, name)(*args, **options)

        return call


@cache
def calls_on(device):
    """The calls that the samples make: for two derivatives, for a tangent, and for neither."""
    recorder, (x, table, ids) = Recorder(), make_inputs(device)
    leaves = x.requires_grad_(), table.requires_grad_()
    for sample in SAMPLES:
        if "op" in sample.record.ways:
            sample.program(recorder.noting(sample.record.name))(*leaves, ids)
        for program in sample.programs.values():
            with recorder:
                results = [program(*leaves, ids)]
                for _ in range(2):
                    loss = loss_of([*results, *leaves])
                    results = torch.autograd.grad(loss, leaves, create_graph=True)
                with forward_ad.dual_level():
                    program(*(forward_ad.make_dual(leaf, leaf.cos()) for leaf in leaves), ids)
                with torch.no_grad():
                    program(*leaves, ids)
    return {name: list(calls.values()) for name, calls in recorder.calls.items()}


def test_every_public_operator_has_a_full_record():
    public = {name.partition(".")[0] for name in OPERATORS if not name.startswith("_")}
    assert public - {record.name for record in ALL_RECORDS} == set()
    assert [r.name for r in ALL_RECORDS if not (r.samples and r.problems and r.bad_calls)] == []


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")
def test_opcheck(name, device):
    packet, _, overload = name.partition(".")
    op, calls = getattr(getattr(ops, packet), overload or "default"), calls_on(device).get(name)
    if CHOSEN_FAMILY and not calls:
        pytest.skip("this family does not use it")
    assert calls, "no record's samples reach this operator"
    assert torch.Tag.pt2_compliant_tag in op.tags
    for position, (args, options) in enumerate(calls):
        args = [*map(copied, args)]
        if name.endswith("_"):
            args[0] = args[0].clone()  # A leaf cannot be written.
        checks = {} if position == 0 else {"test_utils": QUICK_CHECKS}
        assert set(torch.library.opcheck(op, args, options, **checks).values()) == {"SUCCESS"}
