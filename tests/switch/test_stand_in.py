"""compat/torch-scatter. It changes how PyTorch Geometric behaves, so it runs in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import baracuda_torch.scatter as ours

STAND_IN = Path(__file__).parents[2] / "compat" / "torch-scatter"


def test_imports_and_torchscript(device):
    path = os.pathsep.join([str(STAND_IN), str(Path(ours.__file__).parents[2]), *sys.path])
    command, environment = [sys.executable, __file__, device], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout) == (0, "checked\n"), done.stderr


def check_imports():
    import torch_scatter
    from torch_scatter.composite.softmax import scatter_softmax
    from torch_scatter.scatter import scatter_add
    from torch_scatter.segment_coo import gather_coo
    from torch_scatter.segment_csr import segment_max_csr

    imported = scatter_softmax, scatter_add, gather_coo, segment_max_csr
    assert imported == (
        ours.scatter_softmax,
        ours.scatter_add,
        ours.gather_coo,
        ours.segment_max_csr,
    )
    assert all(getattr(torch_scatter, name) is getattr(ours, name) for name in ours.__all__)
    assert torch_scatter.utils.broadcast is ours.utils.broadcast
    assert torch_scatter.composite.scatter_std is ours.scatter_std
    assert f'version = "{torch_scatter.__version__}"' in (STAND_IN / "pyproject.toml").read_text()


def check_scripted_functions(device):
    src = torch.randn(7, 3, dtype=torch.float64, device=device, requires_grad=True)
    ids, offsets = (
        torch.tensor(x, device=device) for x in ([0, 0, 2, 2, 2, 4, 4], [1, 3, 3, 4, 5, 6])
    )
    for name in ours.__all__:
        function = getattr(ours, name)
        arguments = (
            (src, offsets) if "csr" in name else (src, ids) if "coo" in name else (src, ids, 0)
        )
        if name.startswith("gather"):
            arguments = (src[:5], arguments[1])
        start = torch.rand(7 if name.startswith("gather") else 5, 3).to(src)
        for into_out in (False,) if "softmax" in name else (False, True):
            results = []
            for call in (torch.jit.script(function), function):
                result = call(*arguments, **({"out": start.clone()} if into_out else {}))
                values = result[0] if isinstance(result, tuple) else result
                results.append((result, torch.autograd.grad(values.sin().sum(), src)))
            torch.testing.assert_close(*results, msg=lambda text, name=name: f"{name}: {text}")


def check_scripted_layers(device):
    import torch_geometric

    assert torch_geometric.typing.WITH_TORCH_SCATTER
    x, edges = torch.randn(9, 4, device=device), torch.randint(9, (2, 30), device=device)
    for layer in (torch_geometric.nn.SAGEConv(4, 4, "max"), torch_geometric.nn.AGNNConv()):
        layer.to(device)
        torch.testing.assert_close(torch.jit.script(layer)(x, edges), layer(x, edges))


if __name__ == "__main__":
    check_imports()
    if hasattr(torch.jit, "script"):
        check_scripted_functions(sys.argv[1])
        check_scripted_layers(sys.argv[1])
    print("checked")
