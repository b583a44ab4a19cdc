"""Models as their users write them, each with synthetic inputs."""

import pkgutil
from typing import NamedTuple

import torch

from .model import Model


class Listing(NamedTuple):
    title: str
    size: str
    maker: str  # "module:function", so that a process imports only what its model needs
    compiles: bool = True  # whether it is raced under torch.compile too


ORDINARY = {
    "gcn-cora": Listing("GCN, 2708 nodes", "2 x 16; 10,556 edges", "networks:gcn_cora"),
    "gin-molecules": Listing("GIN, 128 molecules", "5 x 128", "atoms:gin"),
    "gcn-molecules": Listing("GCN, 128 molecules", "5 x 128", "atoms:gcn"),
    "gine-molecules": Listing("GINE, 128 molecules", "5 x 300", "atoms:gine"),
    "pna-molecules": Listing("PNA, 128 molecules", "4 x 75, 5 towers", "atoms:pna"),
    # torch.compile has no second derivatives, which a loss on forces needs.
    "schnet-forces": Listing(
        "SchNet, 128 molecules", "6 x 128, a loss on forces", "atoms:small_schnet", compiles=False
    ),
    "rgcn-fb15k": Listing("RGCN, 46 relations", "2 x 200; 544,230 edges", "networks:rgcn"),
    "gat-ppi": Listing("GAT, 4800 nodes", "3 x 1024; 140,000 edges", "networks:gat_ppi"),
    "lightgcn": Listing("LightGCN", "3 x 64; 1.6 million edges", "networks:lightgcn"),
    "lovasz-loss": Listing("Lovász loss", "19 sorts of 2^21 values", "shapes:lovasz"),
    "sage-sampled": Listing("GraphSAGE, sampled", "3 x 256; 1024 seeds", "networks:sage_sampled"),
    "sage-max": Listing("GraphSAGE, max", "3 x 256; 899,756 edges", "networks:sage_max"),
    "gine-large": Listing("GINE, a million edges", "4 x 128", "networks:gine"),
    "gen-proteins": Listing("GENConv, softmax", "7 x 64; 800,000 edges", "networks:gen"),
    "transformer-edges": Listing(
        "TransformerConv, edge features", "3 x 128; a million edges", "networks:transformer"
    ),
    "cgconv-crystals": Listing("CGConv, crystals", "3 x 64; 360,000 edges", "atoms:cgconv"),
    "edgeconv-clouds": Listing(
        "EdgeConv, point clouds", "3 x 64; 655,360 edges", "shapes:edgeconv"
    ),
    "meshgraphnet": Listing(
        "MeshGraphNet, as MessagePassing", "15 x 128; 238,000 edges", "shapes:mesh"
    ),
}
_ON_ARXIV = "3 x 256; 2.3 million edges"
ON_A_LARGE_GRAPH = {
    "gcn": Listing("GCN", _ON_ARXIV, "networks:gcn"),
    "sage": Listing("GraphSAGE", _ON_ARXIV, "networks:sage"),
    "gat": Listing("GAT", _ON_ARXIV, "networks:gat"),
    "gatv2": Listing("GATv2", _ON_ARXIV, "networks:gatv2", compiles=False),
}
OTHERS = ON_A_LARGE_GRAPH | {
    "schnet": Listing(
        "SchNet, 512 molecules", "6 x 128, a loss on forces", "atoms:schnet", compiles=False
    ),
    "mesh": Listing(
        "MeshGraphNet, without PyG", "15 x 128; 238,000 edges", "shapes:plain_mesh", compiles=False
    ),
    "gin": Listing("GIN, 1024 molecules", "5 x 256", "atoms:gin_on_rings", compiles=False),
    "sampler": Listing(
        "Top-k and top-p sampling", "64 x 151,936 scores", "language:sampler", compiles=False
    ),
    "experts": Listing(
        "Qwen3 expert block", "8 of 128 experts; 8192 tokens", "language:experts", compiles=False
    ),
}
MODELS = ORDINARY | OTHERS


def make(name: str, device: str, scale: float) -> Model:
    """The same model and inputs in every process. All of it is made on the device."""
    maker = pkgutil.resolve_name(f"{__name__}.{MODELS[name].maker}")
    torch.manual_seed(0)
    with torch.device(device):
        model = maker(scale)
    if isinstance(model.forward, torch.nn.Module):
        model.forward.to(device)  # Some layers make a tensor in a way that ignores the default.
    return model
