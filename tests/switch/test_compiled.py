"""The pass for torch.compile. Most tests run it on the traced graph and skip Inductor's codegen."""

import pytest
import torch
from switch.both_ways import assert_alike, calls, with_gradients
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch.nn.functional import embedding
from torch_geometric import nn

import baracuda_torch as bt

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

N, E, F = 11, 70, 6


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


class PassOnly:
    """A backend with Inductor's decompositions, joint pass and partitioner, that runs eagerly."""

    def __init__(self):
        self.nodes, self.saved = [], []

    def _apply_pass(self, module):
        if config.joint_custom_pre_pass:
            config.joint_custom_pre_pass(module.graph)
        module.recompile()
        self.nodes += module.graph.nodes
        return module

    def _partition(self, joint, inputs, **options):
        halves = min_cut_rematerialization_partition(self._apply_pass(joint), inputs, **options)
        self.saved += [x.meta["val"] for x in halves[1].graph.find_nodes(op="placeholder")]
        return halves

    def __call__(self, module, inputs):
        return aot_autograd(
            fw_compiler=lambda module, _: make_boxed_func(module),
            inference_compiler=lambda module, _: make_boxed_func(self._apply_pass(module)),
            partition_fn=self._partition,
            decompositions=select_decomp_table(),
        )(module, inputs)

    def count(self, name):
        return sum(name in str(node.target) for node in self.nodes if node.op == "call_function")


def inputs(device, nodes=N, edges=E):
    x = torch.randn(nodes, F, dtype=torch.float64, device=device, requires_grad=True)
    return x, torch.randint(nodes, (2, edges), device=device)


def check(function, compiled, x, *rest, deterministic=False):
    leaves = [x, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
    expected = with_gradients(function(x, *rest), leaves)
    with bt.enable(deterministic=deterministic):
        actual = with_gradients(compiled(x, *rest), leaves)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT", "GATv2"])
def test_two_layers_are_fused_and_group_each_end_once(name, device):
    options = {"GAT": {"heads": 2}, "GATv2": {"heads": 2, "v2": True}}.get(name, {})
    options |= {} if name == "GraphSAGE" else {"add_self_loops": False}
    model, backend = (
        getattr(nn, name.removesuffix("v2"))(F, F, 2, **options).to(device, torch.float64),
        PassOnly(),
    )
    check(model, torch.compile(model, backend=backend, fullgraph=True), *inputs(device))
    assert calls("fused", "aggregate") >= 4
    assert calls("fused", "gatv2_score") == (6 if name == "GATv2" else 0)
    assert (backend.count("_valid_edges"), backend.count("_adjacency")) == (1, 2)
    assert not [x for x in backend.saved if x.is_floating_point() and x.numel() >= E * F]


def test_new_sizes_need_no_new_compilation(device):
    layer, backend = nn.TransformerConv(F, 3, 2).to(device, torch.float64), PassOnly()
    compiled = torch.compile(layer, backend=backend, dynamic=True)
    check(layer, compiled, *inputs(device))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, compiled, *inputs(device, 17, 93))
    assert calls("fused", "edge_dot") == 2


def spread(ids, like):
    return ids[:, None].expand(-1, like.shape[1])


PROGRAMS = {
    "negative ids": (2, lambda x, e: x.index_put((e[1] - 3,), x[e[0] - 4] * 2, accumulate=True)),
    "two factors": (
        1,
        lambda x, e: x.index_add(
            0, e[1], x[e[0]] * e[0, :, None].double() * e[1, :, None].double()
        ),
    ),
    "scatter_reduce": (2, lambda x, e: x.scatter_reduce(0, spread(e[1], x), x[e[0]], "sum")),
    "without self": (
        0,
        lambda x, e: x.scatter_reduce(0, spread(e[1], x), x[e[0]], "sum", include_self=False),
    ),
    "overwrite": (0, lambda x, e: x.index_put((e[1, :1],), x[e[0, :1]])),
    "factor for each column": (0, lambda x, e: x.index_add(0, e[1], x[e[0]] * x[0])),
    "ids along the columns": (0, lambda x, e: x.scatter_add(0, e[1, :F].expand(F, F), x[e[0, :F]])),
    "embedding": (0, lambda x, e: embedding(e, x, padding_idx=1)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_unchanged_and_leaves_no_sum_to_atomics(name, device):
    (least_fused, program), backend = PROGRAMS[name], PassOnly()
    check(program, torch.compile(program, backend=backend), *inputs(device), deterministic=True)
    assert calls("fused") >= least_fused
    from baracuda_torch._switch.inductor.matching import is_float_sum

    assert not any(map(is_float_sum, backend.nodes))


def test_autocast_is_looked_through(device):
    layer, backend = nn.GCNConv(F, F, add_self_loops=False).to(device), PassOnly()
    x, edges = inputs(device)
    x = x.float()
    exact = with_gradients(layer(x, edges), [x])
    with bt.enable():
        with torch.autocast(device, torch.bfloat16):
            output = torch.compile(layer, backend=backend)(x, edges)
        rounded = with_gradients(output, [x])
    assert (calls("fused", "aggregate"), backend.count("_valid_edges")) == (2, 1)
    for (ours,), (theirs,) in zip(rounded, exact):
        assert (ours - theirs).norm() < 4 * torch.finfo(torch.bfloat16).eps * theirs.norm()


def summed(x, edges):
    return torch.zeros_like(x).scatter_add(0, spread(edges[1], x), x[edges[0]])


@pytest.mark.parametrize(("end", "bad"), [(0, N), (1, N), (1, -1)])
def test_bad_id_raises(end, bad):
    x, edges = inputs("cpu")
    edges[end, 3] = bad
    with bt.enable(), pytest.raises(RuntimeError, match=f"got {bad}"):
        torch.compile(summed, backend=PassOnly())(x, edges)


def test_orderings_compile_and_export(device):
    # Older versions cannot compile their own quantile on the CPU.
    has_quantile = device != "cpu" or torch.__version__ >= "2.12"

    class Ordered(torch.nn.Module):
        def forward(self, x):
            results = x.sort(0).values, x.topk(2).values, x.median(0).values
            return (x.quantile(0.3, 0), *results) if has_quantile else results

    x, _ = inputs(device)
    check(Ordered(), torch.compile(Ordered(), backend=PassOnly(), fullgraph=True), x)
    assert calls("routed", "sort") and calls("routed", "topk")
    with bt.enable():
        program = torch.export.export(Ordered(), (x.detach(),))
    assert ("aten.quantile" in str(program.graph)) == has_quantile
    assert "aten.sort" in str(program.graph) and "baracuda" not in str(program.graph)


def test_compiled_code_follows_the_switch(device):
    x, edges = inputs(device)
    backend = PassOnly()
    compiled = torch.compile(summed, backend=backend)
    expected = compiled(x.detach(), edges)
    for _ in range(2):
        with bt.enable():
            assert_alike(compiled(x.detach(), edges), expected)
        assert calls("fused") == 1
    assert backend.count("switch.aggregate") == 1  # The second round reused the first's code.
    assert config.joint_custom_pre_pass is None
    before = backend.count("scatter_add")
    compiled(x.detach(), edges)
    assert backend.count("scatter_add") == before + 1


@pytest.mark.inductor
@pytest.mark.every_pytorch
def test_inductor_with_a_pass_of_the_users(device):
    layer, seen = nn.GATConv(F, 3, 2, add_self_loops=False).to(device, torch.float64), []
    with config.patch(joint_custom_pre_pass=lambda graph: seen.append(graph)):
        check(layer, torch.compile(layer, fullgraph=True), *inputs(device), deterministic=True)
    assert len(seen) == 1
    assert calls("fused", "aggregate") >= 2 and calls("fused", "edge_dot") == 1
