"""PyTorch's own sample calls and bad calls of each routed operator, with and without the switch."""

import pytest
import torch
from switch.both_ways import assert_alike, outcome, with_gradients
from torch.utils._pytree import tree_leaves, tree_map_only

import baracuda_torch as bt

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

pytest.importorskip("expecttest")
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

NAMES = {
    "sum",
    *("sort", "argsort", "msort", "topk", "kthvalue", "median", "nanmedian", "quantile"),
    *("index_select", "gather", "take_along_dim", "take", "__getitem__", "nn.functional.embedding"),
    *("index_add", "index_reduce", "index_put", "put", "scatter", "scatter_add", "scatter_reduce"),
}
# Where ties may be ours: only values are compared there. test_gate_ties.py has the rules.
OPEN_TIES = {"cpu": {"sort", "argsort"}, "cuda": {"kthvalue", "median", "nanmedian"}}
OPS = [op for op in op_db if op.name in NAMES]
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)


def run(function, sample):
    def copy(x):
        fresh = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        overlaps = 0 in x.stride()
        return (x.detach() if overlaps else fresh.copy_(x.detach())).requires_grad_(x.requires_grad)

    given = tree_map_only(torch.Tensor, copy, (sample.input, sample.args, sample.kwargs))
    first, args, kwargs = given
    leaves = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
    if function.__name__.endswith("_") and not function.__name__.endswith("__"):
        first = first.clone()
    result = function(first, *args, **kwargs)
    is_view = [x._base is not None for x in tree_leaves(result)]
    return with_gradients(result, leaves), is_view, result is first


def compare(programs, deterministic=False):
    expected = [outcome(program) for _, program in programs]
    with bt.enable(deterministic=deterministic):
        for (case, program), theirs in zip(programs, expected):
            assert_alike(outcome(program), theirs, case)


@each_op
@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
def test_samples_keep_their_values_gradients_and_strides(op, dtype, device):
    if dtype not in op.supported_dtypes(device):
        pytest.skip("PyTorch does not take this dtype")
    trains = dtype.is_floating_point and op.supports_autograd
    samples = list(op.sample_inputs(device, dtype, requires_grad=trains))
    samples += [sample.noncontiguous() for sample in samples[::3]]
    functions = list(filter(None, (op.op, op.inplace_variant)))
    has_open_ties = op.name in OPEN_TIES[torch.device(device).type]
    if has_open_ties and not dtype.is_floating_point:
        functions = [lambda *args, **kwargs: tree_leaves(op.op(*args, **kwargs))[0]]
    if has_open_ties and (dtype.is_floating_point or op.name == "argsort"):
        for sample in samples:
            x = sample.input.detach()
            x.copy_(torch.randperm(x.numel()).view(x.shape))
    programs = [(str(s)[:500], lambda f=f, s=s: run(f, s)) for s in samples for f in functions]
    compare(programs, deterministic=dtype.is_floating_point)
    report = bt.routing_report()
    assert report.routed + report.declined or not trains


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name
)
def test_bad_calls_keep_their_errors(op, device):
    samples = [error.sample_input for error in op.error_inputs(device)]
    compare([(str(s), lambda s=s: op.op(s.input, *s.args, **s.kwargs)) for s in samples])
