"""Models as their users write them, each with synthetic inputs."""

import pkgutil
from typing import NamedTuple

import torch

from .model import Model


class Listing(NamedTuple):
    title: str
    maker: str  # "module:function", so that a process imports only what its model needs
    compiles: bool = True


LARGE = {
    "gcn": Listing("GCN", "networks:gcn"),
    "sage": Listing("GraphSAGE", "networks:sage"),
    "gat": Listing("GAT", "networks:gat"),
    "gatv2": Listing("GATv2", "networks:gatv2", compiles=False),
    "schnet": Listing("SchNet with forces", "atoms:schnet", compiles=False),
    "mesh": Listing("MeshGraphNet", "shapes:plain_mesh", compiles=False),
    "gin": Listing("GIN, small molecules", "atoms:gin_on_rings", compiles=False),
    "sampler": Listing("Top-k and top-p sampling", "language:sampler", compiles=False),
    "experts": Listing("Qwen3 expert block", "language:experts", compiles=False),
}
ORDINARY = {
    "gcn-cora": Listing("GCN, 2708 nodes", "networks:gcn_cora"),
    "gin-molecules": Listing("GIN, 128 molecules", "atoms:gin"),
    "gcn-molecules": Listing("GCN, 128 molecules", "atoms:gcn"),
    "gine-molecules": Listing("GINE, 128 molecules", "atoms:gine"),
    "pna-molecules": Listing("PNA, 128 molecules", "atoms:pna"),
    # torch.compile has no second derivatives, which a loss on forces needs.
    "schnet-forces": Listing("SchNet, 128 molecules", "atoms:small_schnet", compiles=False),
    "rgcn-fb15k": Listing("RGCN, 46 relations", "networks:rgcn"),
    "gat-ppi": Listing("GAT, 4800 nodes", "networks:gat_ppi"),
    "lightgcn": Listing("LightGCN", "networks:lightgcn"),
    "lovasz-loss": Listing("Lovász loss", "shapes:lovasz"),
    "sage-sampled": Listing("GraphSAGE, sampled", "networks:sage_sampled"),
    "sage-max": Listing("GraphSAGE, max", "networks:sage_max"),
    "gine-large": Listing("GINE, a million edges", "networks:gine"),
    "gen-proteins": Listing("GENConv, softmax", "networks:gen"),
    "transformer-edges": Listing("TransformerConv, edge features", "networks:transformer"),
    "cgconv-crystals": Listing("CGConv, crystals", "atoms:cgconv"),
    "edgeconv-clouds": Listing("EdgeConv, point clouds", "shapes:edgeconv"),
    "meshgraphnet": Listing("MeshGraphNet, as MessagePassing", "shapes:mesh"),
}
MODELS = LARGE | ORDINARY


def make(name: str, device: str, scale: float) -> Model:
    """The same model and inputs in every process. All of it is made on the device."""
    maker = pkgutil.resolve_name(f"{__name__}.{MODELS[name].maker}")
    torch.manual_seed(0)
    with torch.device(device):
        model = maker(scale)
    if isinstance(model.forward, torch.nn.Module):
        model.forward.to(device)  # Some layers make a tensor in a way that ignores the default.
    return model
