"""PyTorch Geometric's searches, and the models that call them, without pyg-lib."""

import importlib.util

import pytest
import torch
from support import neighbors as dense
from support.neighbors import grid_points

import baracuda_torch as bt

pyg = pytest.importorskip("torch_geometric")
nn = pyg.nn
pytestmark = pytest.mark.skipif(
    not hasattr(pyg.typing, "WITH_KNN") or bool(importlib.util.find_spec("pyg_lib")),
    reason="this PyTorch Geometric searches with another library",
)


@pytest.fixture(autouse=True)
def _switched_on():
    with bt.enable():
        yield


def examples(*sizes):
    return torch.repeat_interleave(torch.tensor(sizes))


def routed(name):
    lines = bt.routing_report().lines
    return sum(line.calls for line in lines if line.operator == f"torch_geometric {name}")


def test_the_flags_follow_the_switch_and_a_built_layer_keeps_working():
    layer = nn.DynamicEdgeConv(torch.nn.Linear(6, 4), k=2)
    assert pyg.typing.WITH_RADIUS and not pyg.typing.WITH_PYG_LIB
    bt.disable()
    with pytest.raises(ImportError, match="pyg-lib"):
        nn.knn_graph(torch.rand(5, 3), 2)
    assert layer(torch.rand(5, 3)).shape == (5, 4)


def test_knn_has_no_padding(device):
    x, y = grid_points(53), grid_points(9)
    batch_x, batch_y = examples(40, 0, 3, 10), examples(3, 1, 2, 3)
    edges = dense.nearest(x, 5, y, batch_x, batch_y)[0]
    found = nn.knn(x.to(device), y.to(device), 5, batch_x.to(device), batch_y.to(device))
    assert torch.equal(found.cpu(), edges[:, edges[0] >= 0].flip(0))
    edges = dense.nearest(x, 5, None, batch_x)[0]
    assert torch.equal(
        nn.knn_graph(x.to(device), 5, batch_x.to(device)).cpu(), edges[:, edges[0] >= 0]
    )
    closest = nn.nearest(y.to(device), x.to(device))
    assert torch.equal(closest.cpu(), dense.nearest(x, 1, y)[0][0])
    assert (routed("knn"), routed("nearest")) == (2, 1)


@pytest.mark.parametrize("cap", [2, 32, 40])
@pytest.mark.parametrize("loop", [False, True])
def test_the_cap_of_radius_keeps_the_lowest_indices(device, cap, loop):
    x, batch = grid_points(1300, 3, 12), examples(1200, 0, 100)
    edges = dense.radius(x, 3, None, batch, loop=loop)[0]
    ranks = torch.arange(edges.shape[1]) - torch.searchsorted(edges[1], edges[1])
    found = nn.radius_graph(x.to(device), 3, batch.to(device), loop, cap)
    assert torch.equal(found.cpu(), edges[:, ranks < cap])


def test_radius_with_other_queries(device):
    x, y = torch.tensor([9.0, 7, 5, 1, 2], device=device), torch.zeros(1, device=device)
    assert nn.radius(x, y, 10, max_num_neighbors=2).tolist() == [[0, 0], [0, 1]]


def test_fps_takes_a_share_of_each_example(device):
    x, batch = grid_points(27), examples(20, 0, 7)
    samples = dense.farthest(x, 5, batch, 3)
    found = nn.fps(x.to(device), batch.to(device), 0.25, random_start=False)
    assert found.tolist() == [*samples[0].tolist(), *samples[2, :2].tolist()]
    firsts = {nn.fps(x.to(device), batch.to(device), 0.25)[5].item() for _ in range(20)}
    assert len(firsts) > 2 and firsts <= set(range(20, 27))


def test_voxel_grid(device):
    pos = torch.tensor([[0.0, 0], [11, 9], [2, 8], [2, 2], [8, 3]], device=device)
    batch = torch.tensor([0, 0, 0, 1, 1], device=device)
    assert nn.voxel_grid(pos, 5).tolist() == [0, 5, 3, 0, 1]
    assert nn.voxel_grid(pos, 5, batch, start=-1, end=[18, 14]).tolist() == [0, 10, 4, 16, 17]


class SetAbstraction(torch.nn.Module):
    """A level of PointNet++."""

    def __init__(self):
        super().__init__()
        self.conv = nn.PointNetConv(nn.MLP([3, 8, 1], norm=None), add_self_loops=False)

    def forward(self, pos, batch):
        centres = nn.fps(pos, batch, 0.5, random_start=False)
        edges = nn.radius(pos, pos[centres], 1.5, batch, batch[centres])
        return self.conv((None, None), (pos, pos[centres]), edges.flip(0))


MODELS = {
    "SchNet": (lambda: nn.SchNet(16, 16, 2), "radius"),
    "DGCNN": (lambda: nn.DynamicEdgeConv(nn.MLP([6, 8, 1], norm=None), k=4), "knn"),
    "PointNet++": (SetAbstraction, "fps"),
}


@pytest.mark.parametrize(("make", "search"), MODELS.values(), ids=MODELS)
def test_unedited_models_train(device, make, search):
    model = make().to(device)
    inputs = [torch.randn(30, 3, device=device), examples(12, 18).to(device)]
    if isinstance(model, nn.SchNet):
        inputs.insert(0, torch.randint(1, 9, (30,), device=device))
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(6):
        optimizer.zero_grad()
        losses.append((model(*inputs) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert routed(search) == 6


def test_a_search_compiles(device):
    def degrees(x):
        return nn.radius_graph(x * 2, 1.0)[0] + 1

    x = torch.rand(20, 3, device=device)
    torch.compiler.reset()
    assert torch.equal(torch.compile(degrees, backend="aot_eager")(x), degrees(x))
