"""``torch.compile`` and ``torch.export``."""

import io
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from support.modes import (
    APIS,
    Dense,
    check_program,
    every_api,
    every_output,
    every_way,
    loss_of,
    make_inputs,
    ops,
    outputs_and_gradients,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.export import Dim
from torch.testing import assert_close

import baracuda_torch as bt


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(program, backend="aot_eager", **options):
    return torch.compile(program, backend=backend, fullgraph=True, **options)


class Module(torch.nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x, table, ids):
        return self.program(x, table, ids)


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@every_way
def test_dynamic_sizes_compile_once(way, device):
    counter = CompileCounterWithBackend("aot_eager")
    program = compiled(every_output(way), counter, dynamic=True)
    for rows, width, segments in [(9, 3, 5), (14, 4, 7), (300, 6, 40)]:
        check_program(program, way, *make_inputs(device, rows, width, segments))
    assert counter.frame_count == 1


@pytest.mark.inductor
def test_inductor(device):
    """One program for all operators, since most of Inductor's time goes into starting a graph."""
    check_program(compiled(every_output(), "inductor"), None, *make_inputs(device))


@pytest.mark.parametrize(
    ("way", "backend"),
    [
        pytest.param(
            "function", "inductor", marks=[pytest.mark.inductor, pytest.mark.every_pytorch]
        ),
        ("op", "aot_eager"),
        ("prepared", "aot_eager"),
    ],
)
def test_in_place_on_graph_inputs(way, backend, device):
    def write(api, ids, dst, x, other_dst, other_x):
        api.index_add_(dst, 0, ids, x, alpha=2)
        api.fill_(x, 4)
        api.index_add_(other_dst[:, ::2], 0, ids, other_x[:, ::2], alpha=2)
        api.fill_(other_x[1], 4)

    def program(write, x, table, ids):
        written = [table * 2, x * 3, table * 4, x * 5]
        write(ids, *written)
        return written

    inputs = make_inputs(device)
    expected = outputs_and_gradients(partial(program, partial(write, Dense)), *inputs)
    write_compiled = compiled(lambda *args: write(APIS[way], *args), backend)
    assert_close(outputs_and_gradients(partial(program, write_compiled), *inputs), expected)


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_a_write_to_a_clone_stays_apart_from_the_original(device):
    """Inductor drops every clone, and later puts back those that it thinks are needed."""

    def program(api, ids, x, *tables):
        added, filled, twice, passed_on, own = (table.clone() for table in tables[:5])
        part = tables[5][1:].clone()
        for table in (added, twice, twice, passed_on, part, tables[6], tables[7]):
            api.index_add_(table, 0, ids, x)
        api.fill_(filled[0], 4)
        api.index_add_(own, 0, ids[:5], tables[4])
        results = added, filled.T, twice, own, part, tables[6].clone(), tables[7].clone()
        for table in tables[:7]:
            table.zero_()
        tables[8].copy_(passed_on)
        return results

    def outcome(program, api):
        x, table, ids = inputs
        tables = [(table.repeat(2, 1) * factor)[5:] for factor in range(1, 10)]
        results = program(api, ids, x, *tables)
        tables[7].neg_()
        return results, tables

    inputs = make_inputs(device)
    assert_close(outcome(compiled(program, "inductor"), bt), outcome(program, Dense))


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_a_write_to_a_view_of_a_tensor_at_an_offset(device):
    def program(api, *tables):
        copies = tables[0].clone(), tables[1][1:].clone(), (tables[2] * 2)[1:].clone()
        for table in (*copies, *tables[3:]):
            api.fill_(table[1:3, ::2], 1)
        results = *copies, tables[3].clone()
        tables[3].zero_()
        return results

    def outcome(program, api):
        storages = [torch.arange(40.0, device=device).view(10, 4) for _ in range(6)]
        return program(api, *(x[4:] for x in storages[:5]), storages[5][4:, 1:]), storages

    assert_close(outcome(compiled(program, "inductor"), bt), outcome(program, Dense))


def with_numpy_scalars(f):
    def convert(value):
        kind = {bool: np.bool_, int: np.int64, float: np.float64}.get(type(value))
        return kind(value) if kind else value

    return lambda *args, **options: f(
        *map(convert, args), **{name: convert(value) for name, value in options.items()}
    )


@pytest.mark.parametrize("way", [None, "prepared"])
def test_numpy_scalars_stand_for_numbers(way, device):
    program, inputs = every_output(way, wrap=with_numpy_scalars), make_inputs(device)
    check_program(program, way, *inputs)
    with torch._dynamo.config.patch(only_allow_pt2_compliant_ops=True):
        check_program(compiled(program, "eager"), way, *inputs)


@pytest.mark.parametrize("alpha", [np.float32(0.5), np.float64(0.5), np.int32(2)], ids=repr)
def test_numpy_scalars_from_outside_compiled_code(alpha, device):
    def program(api, x, table, ids, dim, alpha):
        return api.index_add(table, dim, ids, x, alpha=alpha) + api.full(
            (np.int64(3),), 1 / np.sqrt(4), dtype=x.dtype, device=x.device
        )

    inputs = make_inputs(device)
    actual = torch.compile(program, backend="aot_eager")(bt, *inputs, np.int64(0), alpha)
    assert_close(actual, program(Dense, *inputs, 0, alpha.item()))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("api", [bt, ops], ids=["function", "op"])
def test_forward_mode_inside_compiled_code(api, backend, device):
    def tangents(api, x, table, ids):
        with forward_ad.dual_level():
            x, dst = forward_ad.make_dual(x, x.cos()), table.clone()
            api.index_add_(dst, 0, ids, x)
            outputs = [dst, api.msort(x)[0], api.segment_softmax(x, ids, 5)]
            return [forward_ad.unpack_dual(output).tangent for output in outputs]

    inputs = make_inputs(device)
    assert_close(compiled(tangents, backend)(api, *inputs), tangents(Dense, *inputs))


def test_transforms_inside_compiled_code(device):
    def per_sample_gradients(api, x, table, ids):
        def loss(x, ids):
            dst = api.segment_mean(x, ids, 5) + table
            api.index_add_(dst, 0, ids, api.msort(x)[0])
            return loss_of([dst, api.segment_max(x, ids, 5)[0]])

        return torch.func.vmap(torch.func.grad(loss))(
            torch.stack([x, -x]), torch.stack([ids, ids.flip(0)])
        )

    inputs = make_inputs(device)
    assert_close(compiled(per_sample_gradients)(bt, *inputs), per_sample_gradients(Dense, *inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_groups_in_32_bits_and_uses_a_prepared_graph(dynamic, device):
    def program(edge_index, x, prepared):
        graph, segments = (
            bt.Graph.from_edges(edge_index, len(x)),
            bt.Segments.from_ids(edge_index[0], len(x)),
        )
        return graph._by_target, segments._grouping, prepared._edges(True).by_source

    edge_index, x = torch.randint(5, (2, 9), device=device), torch.ones(5)
    compiled = torch.compile(program, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    groupings = compiled(edge_index, x, bt.Graph.from_edges(edge_index, 5).for_training())
    assert [grouping.dtype for grouping in groupings] == [torch.int32] * 3


def test_compiled_autograd(device):
    def gradients(api, x, table, ids):
        x, table = x.clone().requires_grad_(), table.clone().requires_grad_()
        dst = api.index_add(table, 0, ids, api.segment_softmax(api.msort(x)[0], ids, 5), alpha=2)
        loss_of([dst, api.segment_max(x, ids, 5)[0], api.trace(x)]).backward()
        return x.grad, table.grad

    inputs = make_inputs(device)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        actual = gradients(bt, *inputs)
    assert_close(actual, gradients(Dense, *inputs))


@every_api
def test_operators_run_eagerly_between_graphs(api, device):
    @torch.compiler.disable(recursive=False)
    def step(x, table, ids):
        api.index_add_(table, 0, ids, api.msort(x)[0])
        return torch.autograd.grad(api.segment_softmax(table, ids[:5], 3)[0, 0], x)

    x, table, ids = make_inputs(device)
    expected = step(x.requires_grad_(), table.clone(), ids)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Dynamo does not know how to trace")
        program = torch.compile(lambda *inputs: step(*inputs), backend="aot_eager")
        assert_close(program(x, table.clone(), ids), expected)


def test_a_changing_scalar_is_not_baked_in(device):
    def program(api, alpha, x, table, ids):
        return [api.index_add(table, 0, ids, x, alpha=alpha)]

    ours, inputs = compiled(program), make_inputs(device)
    for alpha in (2, 3, 1, 0.5, 0.25):
        actual = outputs_and_gradients(partial(ours, bt, alpha), *inputs)
        assert_close(actual, outputs_and_gradients(partial(program, Dense, alpha), *inputs))


@pytest.mark.parametrize("mode", ["compile", "export", "strict export"])
def test_results_keep_their_field_names(mode, device):
    x, _, ids = inputs = make_inputs(device)
    module = Module(lambda x, _, ids: (bt.msort(x), bt.segment_max(x, ids, 5)))
    if mode == "compile":
        module = compiled(module)
    else:
        exported = torch.export.export(module, inputs, strict="strict" in mode)
        module = saved_and_loaded(exported).module()
    order, largest = module(*inputs)
    assert torch.equal(order.indices, x.argsort())
    assert torch.equal(largest.values, Dense.segment_max(x, ids, 5)[0])


def test_the_number_of_segments_can_come_from_the_data(device):
    x, _, ids = make_inputs(device)
    assert_close(compiled(bt.segment_sum)(x, ids), Dense.segment_sum(x, ids, 6))


def test_compiled_code_follows_the_determinism_flag():
    choices = []

    def record(graph, _):
        nodes = graph.graph.find_nodes(op="call_function", target=ops._segment_sum.default)
        choices.extend(node.args[-1] for node in nodes)
        return graph

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=record)
    program, (x, _, ids) = compiled(bt.segment_sum, backend), make_inputs("cpu")
    for flag in (True, False):
        torch.use_deterministic_algorithms(flag)
        program(x, ids, 5)
    assert choices == [True, False]


def test_full_keeps_exact_integers_and_the_default_device():
    assert compiled(bt.full)((2,), 2**63 - 1).tolist() == [2**63 - 1] * 2
    assert compiled(bt.full)((2,), True).dtype == torch.bool
    with torch.device("meta"):
        assert bt.full((2,), 1.0).is_meta
        assert compiled(lambda: bt.full((2,), 1.0))().is_meta


def message_passing(x, table, segments):
    return [bt.segment_mean(x + bt.index_select(table, 0, segments), segments)]


def check_message_passing(program, *sizes):
    x, table, ids = make_inputs(*sizes)

    def dense(x, table, ids):
        return [Dense.segment_mean(x + Dense.index_select(table, 0, ids), ids, len(table))]

    actual = outputs_and_gradients(program, x, table, bt.Segments.from_ids(ids, len(table)))
    assert_close(actual, outputs_and_gradients(dense, x, table, ids))


def test_segments_pass_into_compiled_code_without_recompiles(device):
    counter = CompileCounterWithBackend("aot_eager")
    program = compiled(message_passing, counter, dynamic=True)
    for rows, segments in [(9, 5), (20, 7), (31, 12)]:
        check_message_passing(program, device, rows, 3, segments)
    assert counter.frame_count == 1


def test_segments_come_out_of_compiled_code(device):
    x, offsets = torch.arange(5.0, device=device), torch.tensor([1, 3, 3, 5], device=device)
    segments = compiled(bt.Segments.from_offsets)(offsets, 5)
    assert bt.segment_sum(x, segments).tolist() == [3, 0, 7]


@pytest.mark.parametrize("strict", [False, True])
def test_segments_are_an_export_input(strict, device):
    x, table, ids = make_inputs(device)
    rows = Dim("rows")
    sizes = ({0: rows}, {0: Dim.DYNAMIC}, [{0: rows}, {1: rows}, Dim.DYNAMIC])
    inputs = x, table, bt.Segments.from_ids(ids, 5)
    program = torch.export.export(
        Module(message_passing), inputs, dynamic_shapes=sizes, strict=strict
    )
    check_message_passing(saved_and_loaded(program).module(), device, 20, 3, 7)


@pytest.mark.parametrize(
    ("way", "strict"), [(None, True), ("function", False), ("op", False), ("prepared", False)]
)
def test_export_saves_loads_and_differentiates(way, strict, device):
    program = every_output(way)
    rows, segments = Dim.DYNAMIC, Dim.DYNAMIC
    sizes = {0: rows}, {0: segments}, {0: rows}
    exported = torch.export.export(
        Module(program), make_inputs(device), dynamic_shapes=sizes, strict=strict
    )
    inputs = make_inputs(device, rows=13, segments=7)
    check_program(saved_and_loaded(exported).module(), way, *inputs)
    if way in ("function", "op"):
        names = {str(node.target) for node in exported.graph.nodes}
        private = {name for name in names if name.startswith("baracuda._")}
        assert private <= {"baracuda._segment_prod.default"}  # It has no public form.


def test_decomposed_export_differentiates(device):
    def program(api, x, table, ids):
        dst = table * 2
        api.index_add_(dst, 0, ids, api.segment_softmax(x, ids, 5))
        filled = x * 2
        api.fill_(filled[0], 1)
        return [dst, filled, api.segment_mean(x, ids, 5), api.segment_max(x, ids, 5)[0]]

    inputs = make_inputs(device)
    exported = torch.export.export(Module(partial(program, bt)), inputs).run_decompositions()
    actual = outputs_and_gradients(saved_and_loaded(exported).module(), *inputs)
    assert_close(actual, outputs_and_gradients(partial(program, Dense), *inputs))
