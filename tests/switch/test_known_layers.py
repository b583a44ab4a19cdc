"""The layers whose whole ``forward`` the switch runs, against PyTorch Geometric's own."""

import copy
import inspect
import sys
from functools import partial
from itertools import accumulate, product
from math import gcd

import pytest
import torch
from switch.both_ways import assert_unchanged, calls, with_gradients
from torch.autograd import forward_ad
from torch.nn import Linear
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn
from torch_geometric.nn.models import schnet

import baracuda_torch as bt
from baracuda_torch._switch import thresholds

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

N, M, E, F, R = 12, 9, 70, 16, 5
ATTENTION = [
    ({}, "x edges"),
    ({"concat": False, "bias": False}, "x edges"),
    ({"dropout": 0.3}, "x edges"),
    ({}, "pair pair_edges"),
]
FEATURES = [{}, {"dropout": 0.3}, {"fill_value": 0.5}, {"add_self_loops": False}]
GAT = [
    *ATTENTION,
    *(({"edge_dim": 3} | x, "x edges narrow") for x in FEATURES),
    ({"add_self_loops": False, "residual": True, "negative_slope": 0.5}, "x edges"),
]
NORMALISED = [({}, "x edges"), ({}, "x edges weight")]
UNNORMALISED = [({"normalize": False}, "x edges"), ({"normalize": False}, "x edges weight")]
NO_LOOPS = [({"add_self_loops": False}, names) for _, names in NORMALISED]
# For each class: its arguments by position, then pairs of options and of the call's arguments.
LAYERS = {
    "GATConv": ((F, 4, 2), [*GAT, ({"in_channels": (F, F)}, "pair pair_edges")]),
    "GATv2Conv": ((F, 4, 2), [*GAT, ({"share_weights": True}, "x edges")]),
    "TransformerConv": (
        (F, 4, 2),
        [
            *ATTENTION,
            ({"beta": True}, "x edges"),
            ({"root_weight": False}, "x edges"),
            ({"edge_dim": 3}, "x edges narrow"),
            ({"edge_dim": 3, "dropout": 0.3, "concat": False}, "pair pair_edges narrow"),
        ],
    ),
    "GCNConv": (
        (F, 4),
        [
            *NORMALISED,
            *UNNORMALISED,
            *NO_LOOPS,
            *(({"improved": True, "bias": False}, names) for _, names in NORMALISED),
        ],
    ),
    "LGConv": ((), [*NORMALISED, *UNNORMALISED]),
    "APPNP": ((3, 0.2), [*NORMALISED, *UNNORMALISED, *NO_LOOPS]),
    "TAGConv": ((F, 4), [*NORMALISED, *UNNORMALISED]),
    "SGConv": ((F, 4, 2), [*NORMALISED, *NO_LOOPS]),
    "SAGEConv": (
        (F, 4),
        [
            ({}, "x edges"),
            ({}, "pair pair_edges size"),
            ({"aggr": "sum", "project": True, "normalize": True, "root_weight": False}, "x edges"),
        ],
    ),
    "GraphConv": ((F, 4), [*NORMALISED, ({"aggr": "mean"}, "pair pair_edges weight")]),
    "GINConv": (
        (Linear(F, 4),),
        [({"eps": 0.3}, "x edges"), ({"train_eps": True}, "x edges"), ({}, "pair pair_edges")],
    ),
    "GINEConv": (
        (Linear(F, 4),),
        [
            ({"eps": 0.3}, "x edges features"),
            ({"train_eps": True, "edge_dim": 3}, "x edges narrow"),
            ({}, "pair pair_edges features"),
        ],
    ),
    "CFConv": ((F, 4, F, Linear(3, F), 3.0), [({}, "x edges weight narrow")]),
    "PNAConv": (
        (F, 4, ["mean", "min", "max", "std"], ["identity", "attenuation"], torch.arange(6)),
        [
            ({"towers": 2}, "x edges"),
            ({"towers": 2, "edge_dim": 3, "train_norm": True}, "x edges narrow"),
            ({"towers": 4, "edge_dim": 3, "divide_input": True}, "x edges narrow"),
            ({}, "x edges"),
        ],
    ),
    "RGCNConv": (
        (8 * F, 4, R),
        [
            ({}, "wide edges kinds"),
            ({"aggr": "sum", "num_bases": 2, "root_weight": False}, "wide edges kinds"),
        ],
    ),
}
CASES = [(name, i) for name, (_, variants) in LAYERS.items() for i in range(len(variants))]
every_case = pytest.mark.parametrize(("name", "variant"), CASES)
every_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.fixture(autouse=True)
def _any_footprint(request, monkeypatch):
    """The layers here are narrow, and would be declined for the memory that they take."""
    if "memory" not in request.node.name:
        inputs = "baracuda_torch._switch.pyg.known.arguments.Inputs"
        monkeypatch.setattr(f"{inputs}._has_room", lambda *_: True)


def class_of(name):
    return getattr(schnet if name == "CFConv" else nn, name)


def whole():
    return calls("fused", "whole layer")


class Case:
    """A layer and its inputs. The edges repeat and loop, and the last node has none."""

    def __init__(self, name, variant, device, dtype=torch.float64, **options):
        torch.manual_seed(1)
        arguments, variants = LAYERS[name]
        kind, (given, self.names) = (
            class_of(name),
            variants[variant],
        )
        by_name = dict(zip(inspect.signature(kind).parameters, copy.deepcopy(arguments)))
        self.layer = kind(**by_name | given | options).to(device, dtype)
        for parameter in self.layer.parameters():
            parameter.data.uniform_(-0.5, 0.5)
        rand = partial(torch.rand, dtype=dtype, device=device)
        shapes = (N, F), (M, F), (N, 8 * F), (E, 3), (E, F)
        self.leaves = [(rand(shape) - 0.5).requires_grad_() for shape in shapes]
        self.x, own, self.wide, self.narrow, self.features = self.leaves
        self.pair, self.size = (self.x, own), (N, M)
        self.edges = torch.randint(N - 1, (2, E), device=device)
        self.edges[:, :3] = torch.tensor([2, 2, 5])
        # Which weight of a repeated loop wins on a GPU is left open.
        self.weight = rand(E)
        if device == "cuda":
            self.weight = self.weight.where(self.edges[0] != self.edges[1], 0.7)
        self.pair_edges = self.edges % torch.tensor([[N], [M - 1]], device=device)
        self.kinds = torch.randint(R, (E,), device=device)

    def arguments(self):
        return [getattr(self, name) for name in self.names.split()]

    def trained(self):
        return [*self.leaves, *(x for x in self.layer.parameters() if x.requires_grad)]

    def step(self):
        return with_gradients(self.layer(*self.arguments()), self.trained())


@every_case
def test_values_and_gradients_are_unchanged(name, variant, device):
    assert_unchanged(Case(name, variant, device).step)
    assert whole() == 1


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
@pytest.mark.parametrize("variant", [0, 2, 3, 4])
@pytest.mark.parametrize("way", ["small", "large"])
def test_attention_with_long_targets(name, variant, way, device, monkeypatch):
    if way == "large":
        monkeypatch.setattr("baracuda_torch._switch.pyg.known.attending._MOST_SCORES", 0)
    case = Case(name, variant, device)
    case.edges, case.pair_edges = (x.repeat(1, 50) for x in (case.edges, case.pair_edges))
    case.edges[1, E:-E] //= 4
    case.narrow = case.narrow.detach().repeat(50, 1)
    assert_unchanged(case.step)
    assert whole() == 1


@pytest.mark.parametrize("width", [1, 6, 12, 24, 48])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gine_keeps_where_each_column_was_off(width, dtype, device):
    layer = nn.GINEConv(torch.nn.Identity()).to(device, dtype)
    edges = torch.randint(N, (2, 2**16), device=device)  # Too many for one launch.
    x, e = (torch.randint(-2, 3, (n, width), device=device).to(dtype) for n in (N, 2**16))
    leaves = [x.requires_grad_(), e.requires_grad_()]
    grad = torch.randint_like(x, 1, 4)
    assert_unchanged(lambda: torch.autograd.grad(layer(x, edges, e), leaves, grad))
    assert whole() == 1


@every_layer
def test_a_graph_that_takes_several_launches(name, device):
    case = Case(name, 0, device)
    case.edges, case.kinds = case.edges.repeat(1, 940), case.kinds.repeat(940)
    if name == "GINEConv":
        case.features = case.features.detach().repeat(940, 1)
    if name == "CFConv":
        case.weight, case.narrow = case.weight.repeat(940), case.narrow.detach().repeat(940, 1)
    if name == "RGCNConv":  # Enough nodes that its table has room.
        case.wide = case.wide.detach().repeat(300, 1)

    def twice():
        out = case.layer(*case.arguments()).square().sum()
        return [
            torch.autograd.grad(out, case.trained(), retain_graph=True, allow_unused=True)
            for _ in "12"
        ]

    assert_unchanged(twice)
    assert whole() == (name != "PNAConv")


@every_layer
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_backward_pass_may_run_under_a_transform(name, checkpointed, device):
    case = Case(name, 0, device)
    call = partial(checkpoint, case.layer, use_reentrant=False) if checkpointed else case.layer

    def program():
        x, *rest = case.arguments()
        out = call(x, *rest)
        pull = partial(torch.autograd.grad, out, x, retain_graph=True)
        directions = torch.randn(3, *out.shape).to(out)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(*pull(forward_ad.make_dual(*directions[:2]))).tangent
        batched = *pull(directions, is_grads_batched=True), *torch.vmap(pull)(directions)
        return [x.contiguous() for x in (*batched, tangent)]

    assert_unchanged(program)
    assert whole()


@every_case
def test_values_and_two_derivatives_are_unchanged(name, variant, device):
    case = Case(name, variant, device)

    def program():
        out = case.layer(*case.arguments())
        _, first = with_gradients(out.sin(), case.trained(), create_graph=True)
        return out, first, with_gradients(first, case.trained())[1], torch.rand(2, device=device)

    assert_unchanged(program)
    assert whole() == 1


@every_case
def test_inference_is_unchanged(name, variant, device):
    case = Case(name, variant, device)
    assert_unchanged(torch.inference_mode()(lambda: case.layer.eval()(*case.arguments())))
    # Only in training does PyTorch Geometric hold the sums of all relations at once.
    assert whole() == (name != "RGCNConv")


@every_case
@pytest.mark.parametrize("mode", ["autocast", "16-bit inputs", "bfloat16"])
def test_16_bits_keep_their_dtypes_and_accuracy(name, variant, mode, device):
    case = Case(name, variant, device, torch.bfloat16 if mode == "bfloat16" else torch.float32)
    case.layer.eval()
    if mode == "16-bit inputs":
        case.x, case.wide = (x.detach().bfloat16() for x in (case.x, case.wide))

    def results(layer, arguments):
        with torch.autocast(device, torch.bfloat16, enabled=mode != "bfloat16"):
            out = layer(*arguments)
        _, gradients = with_gradients(out, [*case.leaves, *layer.parameters()])
        return [out, *(x for x in gradients if x is not None)]

    wide = tree_map_only(
        lambda x: torch.is_tensor(x) and x.is_floating_point(),
        torch.Tensor.double,
        case.arguments(),
    )
    exact, stock = (
        results(copy.deepcopy(case.layer).double(), wide),
        results(case.layer, case.arguments()),
    )
    with bt.enable():
        ours = results(case.layer, case.arguments())
    assert whole() == 1 and [x.dtype for x in ours] == [x.dtype for x in stock]
    scale = max(x.norm() for x in exact)  # Some gradients are 0 but for rounding.
    for actual, theirs, truth in zip(ours, stock, exact, strict=True):
        allowed = 2 * (theirs - truth).norm() + 0.03 * truth.norm() + 0.002 * scale
        assert (actual - truth).norm() <= allowed


@every_case
@pytest.mark.parametrize("is_frozen", [False, True])
def test_what_pytorch_does_not_keep_may_be_overwritten(name, variant, is_frozen, device):
    def program(position):
        case = Case(name, variant, device)
        case.layer.requires_grad_(not is_frozen)
        given = [x.clone() if torch.is_tensor(x) else x for x in case.arguments()]
        out = case.layer(*given)
        tensors = [out, *filter(torch.is_tensor, given), *case.layer.buffers()]
        with torch.no_grad():
            tensors[position % len(tensors)].zero_()
        return with_gradients(out, case.trained())

    for position in range(4):
        bt.disable()
        try:
            program(position)
        except RuntimeError:
            continue
        assert_unchanged(partial(program, position), position)
        assert whole() == ((name, is_frozen) != ("RGCNConv", True))


@every_layer
@pytest.mark.parametrize("layout", ["transposed", "unaligned", "negated"])
def test_inputs_may_lie_in_any_way(name, layout, device):
    case = Case(name, 0, device)
    lay = {
        "transposed": lambda x: x.T.contiguous().T,
        "unaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
        "negated": lambda x: torch.complex(x, x).conj().imag if x.is_floating_point() else x,
    }[layout]

    def program():
        out = case.layer(*(lay(x) if x.dim() == 2 else x for x in case.arguments()))
        slopes = torch.autograd.grad(out, case.arguments()[0], lay(out.detach().cos()))
        return out, slopes[0].contiguous()

    assert_unchanged(program)
    assert whole() == 1


@every_layer
def test_ids_changed_behind_autograds_back_are_read_afresh(name, device):
    def program():
        case = Case(name, 0, device)
        first = case.step()
        case.edges.data[1] = case.edges[1].roll(1)
        return first, case.step()

    assert_unchanged(program)
    assert whole() == 2


def test_a_node_without_edges_brings_no_nan_to_the_weights_of_edges(device):
    case = Case("TransformerConv", 6, device, root_weight=False)
    case.x.data[-1] = torch.nan

    def gradient():
        out = case.layer(*case.arguments())
        grad = torch.ones_like(out).index_fill(0, case.edges.new_tensor(N - 1), torch.nan)
        return torch.autograd.grad(out, case.layer.lin_edge.weight, grad)[0]

    assert assert_unchanged(gradient).isfinite().all() and whole() == 1


@every_layer
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_spread_alike(name, value, device):
    case = Case(name, 0, device)
    case.x.data[3, 0] = case.wide.data[3, 0] = case.x.data[-1, 1] = value
    assert_unchanged(lambda: case.layer(*case.arguments()).isfinite())
    assert whole() == 1


@pytest.mark.parametrize("most_scores", [0, 1000])
def test_a_target_whose_scores_all_overflow_is_nan(most_scores, device, monkeypatch):
    monkeypatch.setattr("baracuda_torch._switch.pyg.known.attending._MOST_SCORES", most_scores)
    case = Case("GATConv", 0, device)
    case.layer.lin.weight.data.fill_(1)
    case.layer.att_dst.data.fill_(-1e300)
    case.x.data[4] = 1e10
    assert assert_unchanged(lambda: case.layer(*case.arguments()).isnan())[4].all()
    assert whole() == 1


@every_layer
@pytest.mark.parametrize("edge", [(N, 0), (0, N), (-1, 0), (0, -1), (N, N), (-1, -1)])
def test_bad_ids_do_what_they_did(name, edge):
    case = Case(name, 0, "cpu")
    case.edges[:, 7] = torch.tensor(edge)
    assert_unchanged(case.step, may_raise=True)


@pytest.mark.parametrize(("name", "variant"), [("GCNConv", 0), ("GCNConv", 1), ("GATConv", 0)])
def test_a_loop_out_of_range_is_dropped_as_any_other(name, variant, device):
    case = Case(name, variant, device)
    case.edges[:, 7] = -1
    assert_unchanged(case.step)


@every_layer
def test_bad_calls_raise_what_they_did(name):
    case = Case(name, 0, "cpu")
    x, edges, *rest = case.arguments()
    for args, kwargs in [
        ((x,), {}),
        ((x, edges, *rest), {"x": x}),
        ((x, edges, *rest), {"colour": 1}),
        ((x[:, :-1], edges, *rest), {}),
        ((x.float(), edges, *rest), {}),
        ((x, edges.double(), *rest), {}),
        ((x, edges[:, :0], *(kinds[:0] for kinds in rest)), {}),
        ((x, edges, case.weight[1:]), {}),
        ((x, edges, *rest), {"size": (N, N + 1)}),
        (((x, x), edges, *rest), {}),
    ]:
        assert_unchanged(partial(case.layer, *args, **kwargs), may_raise=True)


def peak_bytes(program):
    with torch.profiler.profile(profile_memory=True) as profile:
        program()
    events = (x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]")
    return max(accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


@every_layer
def test_no_width_degree_or_depth_takes_more_memory(name, device):
    def make(width):
        network = (torch.nn.Identity(),)
        special = {"LGConv": (), "APPNP": (3, 0.1), "GINConv": network, "GINEConv": network}
        special["RGCNConv"] = width, width, 16
        special["PNAConv"] = width, width, *LAYERS["PNAConv"][0][2:], None, gcd(width, 4)
        special["CFConv"] = width, width, width, Linear(width, width), 3.0
        return class_of(name)(*special.get(name, (width, width))).to(device)

    def step(layers, x, *edges):
        out = x
        for layer in layers:
            out = layer(out, *edges)
        torch.autograd.grad(out.sum(), [x, *layers.parameters()])

    fused = 0
    for width, degree, depth in product((1, 13, 48), (0.25, 1.1, 12), (1, 4)):
        with torch.device(device):
            x, edges = torch.randn(800, width), torch.randint(800, (2, int(800 * degree)))
            more = {
                "GINEConv": [x[edges[0]]],
                "RGCNConv": [edges[0] % 16],
                "CFConv": [x[edges[0], 0], x[edges[0]]],
            }.get(name, [])
        layers = torch.nn.ModuleList(make(width) for _ in range(depth))
        program = partial(step, layers, x.requires_grad_(), edges, *more)
        with bt.enable():
            program()
            if not whole():
                continue
            fused, ours = fused + 1, peak_bytes(program)
        assert ours <= 1.05 * peak_bytes(program), (width, degree, depth)
    assert fused


@pytest.mark.parametrize("name", ["GCNConv", "APPNP", "SGConv"])
def test_a_cache_is_filled_and_then_used(name, device):
    def program():
        case = Case(name, 0, device, cached=True)
        first, case.edges = case.step(), case.edges.flip(0)
        return first, case.step(), [x for key, x in vars(case.layer).items() if "_cached" in key]

    assert_unchanged(program)
    assert whole() == 1


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_the_features_of_a_dropped_loop_reach_nothing(name, device):
    case = Case(name, len(ATTENTION), device)
    case.narrow.data[:3] = torch.nan
    assert_unchanged(case.step)
    assert whole() == 1


def test_relations_are_taken_in_several_passes_where_memory_is_short(device):
    case = Case("RGCNConv", 0, device, num_relations=40)
    case.edges, case.kinds = case.edges.repeat(1, 20), torch.randint(40, (20 * E,), device=device)
    assert_unchanged(case.step)
    assert whole() == 1


@every_layer
@pytest.mark.parametrize("change", [lambda layer: bt.disable(), lambda layer: None])
def test_a_checkpoint_is_recomputed_as_it_ran(name, change, device):
    def program():
        case = Case(name, 0, device, **{"cached": True} if name == "APPNP" else {})
        out = checkpoint(case.layer, *case.arguments(), use_reentrant=False)
        change(case.layer)
        return with_gradients(out, case.trained())

    assert_unchanged(program)
    assert bool(whole()) == (name != "APPNP")


@pytest.mark.parametrize("name", ["GINConv", "APPNP", "GATConv", "RGCNConv"])
def test_the_backward_pass_may_be_compiled(name, device):
    case = Case(name, 0, device)

    def program():
        loss = case.layer(*case.arguments()).sin().sum()
        compiler = partial(torch.compile, backend="eager")
        with torch._dynamo.compiled_autograd._enable(compiler):
            return torch.autograd.grad(loss, case.arguments()[0])[0].contiguous()

    assert_unchanged(program)
    assert whole() == 1


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def changes_to(layer, patch):
    """Ways to change what a GAT layer computes."""
    module, kind = sys.modules[nn.GATConv.__module__], nn.GATConv

    def twice(_, __, out):
        return 2 * out

    def message(self, x_j, alpha):
        return x_j

    def subclass():
        layer.__class__ = type("GATConv", (kind,), {"message": message})

    return [
        subclass,
        lambda: patch.setattr(kind, "message", message),
        lambda: patch.setattr(kind.message, "__code__", message.__code__),
        lambda: patch.setattr(kind, "propagate", doubled(kind.propagate)),
        lambda: patch.setattr(nn.MessagePassing, "update", lambda self, inputs: 2 * inputs),
        lambda: patch.setattr(nn.SumAggregation, "forward", doubled(nn.SumAggregation.forward)),
        lambda: patch.setattr(module, "softmax", doubled(module.softmax)),
        lambda: patch.setattr(module, "add_self_loops", lambda edges, x, **_: (edges, x)),
        lambda: patch.setattr(module.F, "leaky_relu", doubled(module.F.leaky_relu)),
        lambda: setattr(layer, "edge_update", doubled(layer.edge_update)),
        lambda: setattr(layer.aggr_module, "reduce", doubled(layer.aggr_module.reduce)),
        lambda: setattr(layer, "aggr_module", nn.MaxAggregation()),
        lambda: setattr(layer, "flow", "target_to_source"),
        lambda: layer.register_message_forward_hook(twice),
        lambda: layer.register_edge_update_forward_hook(twice),
        lambda: layer.aggr_module.register_forward_hook(twice),
        lambda: layer.lin.register_forward_hook(twice),
    ]


@pytest.mark.parametrize("change", range(len(changes_to(None, None))))
def test_changed_code_is_not_known(change):
    case, other = Case("GATConv", 0, "cpu"), Case("GATConv", 0, "cpu")
    assert_unchanged(case.step)
    with pytest.MonkeyPatch.context() as patch:
        changes_to(case.layer, patch)[change]()
        assert_unchanged(case.step)
        assert not whole()
    assert_unchanged(other.step)
    assert whole() == 1


def test_another_version_of_the_source_is_not_known(monkeypatch):
    from baracuda_torch._switch.pyg import known
    from baracuda_torch._switch.pyg.known import identity

    layer, (kind,) = nn.LGConv(), (x for x in known.KINDS if x.layer_type is nn.LGConv)
    assert identity.Identity(kind).why_unknown(layer) is None
    lines = identity.linecache.getlines
    monkeypatch.setattr(identity.linecache, "getlines", lambda *x: [*lines(*x), "# A fork.\n"])
    assert identity.Identity(kind).why_unknown(layer) == "code that we do not know"


@pytest.mark.parametrize("name", ["GCNConv", "TransformerConv"])
@pytest.mark.torchscript
def test_the_signature_and_torchscript_are_unchanged(name):
    case = Case(name, 0, "cpu")
    expected = case.layer(*case.arguments())

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = case.layer

        def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
            return self.layer(x, edges)

    with bt.enable():
        assert inspect.getfullargspec(case.layer.forward).args[:3] == ["self", "x", "edge_index"]
        torch.testing.assert_close(torch.jit.script(Model())(*case.arguments()), expected)


@every_case
def test_a_call_that_is_too_small_is_declined_before_the_layer_is_vetted(
    name, variant, device, monkeypatch
):
    from baracuda_torch._switch.pyg.known import identity

    least = {device: [thresholds.Least(2**20)]}
    monkeypatch.setattr(thresholds, "THRESHOLDS", dict.fromkeys(thresholds.THRESHOLDS, least))
    monkeypatch.delattr(identity.Identity, "why_unknown")
    assert_unchanged(Case(name, variant, device).step)
    assert calls("declined", "as a wholetoo small") == 1


def test_a_cache_that_fills_in_a_checkpoint_leaves_the_next_layer_its_decision(device, monkeypatch):
    for kind in "hop", "small hop":
        monkeypatch.setitem(thresholds.THRESHOLDS, kind, {})

    def program():
        first, second = (Case("GCNConv", 0, device, cached=x) for x in (True, False))

        def both(x):
            return first.layer(x, first.edges) + second.layer(x, second.edges)

        return with_gradients(checkpoint(both, first.x, use_reentrant=False), first.trained())

    assert_unchanged(program)
    assert whole() == 1
