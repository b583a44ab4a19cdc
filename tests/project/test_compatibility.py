"""What users' code and files rely on: names, signatures, operator schemas and saved formats.

After adding to the API, run `python -m project.test_compatibility` in tests/ to rewrite
data/api.txt. A line that changes or goes there breaks somebody. The other files in data/ are never
rewritten: they were saved under PyTorch 2.11, from `Model` and `IDS` below, and every later release
must load them.
"""

import importlib
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from support.modes import Dense, make_inputs, outputs_and_gradients
from torch.testing import assert_close

import baracuda_torch as bt

DATA = Path(__file__).parents[1] / "data"
MODULES = ["", ".scatter", ".scatter.composite", ".scatter.utils", ".pyg"]
IDS = [2, -1, 2, 5, 2, 0, 1, 3, 0]


def signature(function):
    """Without annotations, whose spelling varies with the Python version."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def describe_class(path, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("baracuda_torch")]
    bases = [base.__name__ for base in cls.__bases__ if base.__name__[0] != "_"]
    yield f"class {path}({', '.join(bases)})"
    members = {name for base in own for name in vars(base)}
    if "__init__" in members and cls not in (bt.Segments, bt.Graph):  # Made by factories.
        yield f"{path}.__init__{signature(cls.__init__)}"
    for name in sorted(name for name in members if name[0] != "_"):
        member = getattr(cls, name)
        yield f"{path}.{name}{signature(member) if callable(member) else ''}"


def describe_module(suffix):
    module = importlib.import_module("baracuda_torch" + suffix)
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.isclass(value):
            yield from describe_class(path, value)
        else:
            yield path + (signature(value) if callable(value) else "")


def describe_operators():
    """Private ones too: a decomposed export names them."""
    schemas = map(str, torch._C._jit_get_all_schemas())
    return sorted(schema for schema in schemas if schema.startswith("baracuda::"))


def pinned(prefix):
    lines = (DATA / "api.txt").read_text().splitlines()
    return [line for line in lines if line.removeprefix("class ").startswith(prefix)]


def test_names_and_signatures():
    pytest.importorskip("torch_geometric")
    described = [line for suffix in MODULES for line in describe_module(suffix)]
    assert described == pinned("baracuda_torch.")


def test_operator_schemas():
    assert describe_operators() == pinned("baracuda::")


def test_nothing_is_public_by_accident():
    submodules = {"experts", "pyg", "scatter"}
    assert {name for name in vars(bt) if name[0] != "_"} - submodules == set(bt.__all__)


class Model(torch.nn.Module):
    def __init__(self, api):
        super().__init__()
        self.api = api

    def forward(self, x, table, ids):
        api, size = self.api, table.shape[0]
        nodes = api.index_add(table, 0, ids, api.segment_softmax(x, ids, size), alpha=0.5)
        api.index_add_(nodes, 0, ids, api.index_select(table, 0, ids), alpha=2)
        filled = x.clone()
        api.fill_(filled, 3)
        return [
            nodes,
            filled + api.full((3,), 1.5, dtype=x.dtype),
            api.msort_backward(x, api.msort(x)[1]) + api.msort(x, 0, True)[0],
            api.segment_sum(x, ids, size) + api.unsorted_segment_mean(x, ids, size),
            api.segment_max(x, ids, size)[0] * api.segment_min(x, ids, size)[0],
            api.segment_mean_backward(table, ids),
            api.trace(x),
        ]


@pytest.mark.parametrize("name", ["exported.pt2", "decomposed.pt2"])
def test_a_saved_program_loads_and_differentiates(name):
    program, inputs = torch.export.load(DATA / name).module(), make_inputs("cpu", 12, 3, 7)
    expected = outputs_and_gradients(Model(Dense), *inputs)
    assert_close(outputs_and_gradients(program, *inputs), expected)


def test_saved_segments_load(device):
    segments = torch.load(DATA / "segments.pt", map_location=device, weights_only=True)
    x, ids = make_inputs(device)[0], torch.tensor(IDS, device=device)
    assert_close(bt.segment_mean(x, segments), Dense.segment_mean(x, ids, 5))


def test_pickled_plans_load_and_run():
    saved = pickle.loads((DATA / "plans.pkl").read_bytes())
    assert len({type(plan) for plan in saved["plans"]}) == 7
    plan, x = saved["plans"][0], torch.tensor([[1.0, 3, 2], [5, 4, 6]])
    values, indices = torch.empty(2, 3), torch.empty(2, 3, dtype=torch.int64)
    plan.run(x, values, indices, torch.empty(plan.workspace_size, dtype=torch.uint8))
    assert indices.tolist() == [[1, 2, 0], [2, 0, 1]]
    assert bt.MsortPlan.select(plan.descriptor, "cpu", saved["preference"]).sku == plan.sku
    assert (saved["sku"].op, saved["guarantee"]) == ("msort", plan.precision_guarantee)
    assert str(saved["error"]) == str(bt.WorkspaceTooSmallError(64, 8, "msort"))


def test_pickled_aggregations_load_and_run():
    pytest.importorskip("torch_geometric")
    sum_mean_max_min = pickle.loads((DATA / "aggregations.pkl").read_bytes())
    result = sum_mean_max_min(torch.tensor([[1.0], [5.0], [2.0]]), torch.tensor([0, 0, 1]))
    assert result.tolist() == [[6, 3, 5, 1], [2, 2, 2, 2]]


@pytest.mark.parametrize(
    "path",
    [
        "_errors.InvalidProblemError",
        "_extremum.segment_max",
        "_fill.full",
        "_grouping.check_ids",
        "_index.index_select",
        "_plan.PlanPreference",
        "_plans.MsortPlan",
        "_segment.segment_sum",
        "_softmax.segment_softmax",
        "_sort.msort",
        "_trace.trace",
    ],
)
def test_names_in_old_pickles_resolve(path):
    module, name = path.split(".")
    assert pickle.loads(f"cbaracuda_torch.{module}\n{name}\n.".encode()) is getattr(bt, name)


if __name__ == "__main__":
    lines = [line for suffix in MODULES for line in describe_module(suffix)]
    (DATA / "api.txt").write_text("\n".join([*lines, *describe_operators(), ""]))
