"""When other code than a layer's own may run it: nothing watches it, and its edges are plain."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext
from torch_geometric import EdgeIndex

from ..._core.checks import INDICES
from .. import semantics

NEEDS = (
    "torch.nn.modules.module:_has_any_global_hook",
    "torch.overrides:_get_current_function_mode_stack",
    "torch:_C._is_any_autocast_enabled",
    "torch:_C._len_torch_function_stack",
)

OBSERVED = "a mode, transform or tracer"
OTHER_EDGES = "a sparse matrix, or ids of another kind"

_LAYER_HOOKS = tuple(
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for when in ("pre_", "")
)


def why_observed() -> str | None:
    """Why something could see, or change, any call that this thread makes."""
    has_mode = torch._C._len_torch_function_stack() and any(
        type(mode) is not DeviceContext  # That of `with torch.device(...)`.
        for mode in torch.overrides._get_current_function_mode_stack()
    )
    return OBSERVED if has_mode or not semantics.in_plain_eager_mode() else None


def why_watched(layer: Any) -> str | None:
    """The same for the calls that ``layer`` makes."""
    if reason := why_observed():
        return reason
    names = vars(layer)
    if any(map(names.get, _LAYER_HOOKS)) or torch.nn.modules.module._has_any_global_hook():
        return "hooks on the layer"
    if names["_explain"] or names["_decomposed_layers"] != 1:
        return "explained, or decomposed"
    return None


def plain_edges(edge_index: Any) -> Tensor | None:
    """A list of edges as a ``[2, E]`` tensor of ids, if it is one."""
    if type(edge_index) is not Tensor:
        if type(edge_index) is not EdgeIndex:
            return None
        edge_index = edge_index.as_tensor()
    if edge_index.dtype not in INDICES or edge_index.layout is not torch.strided:
        return None
    is_pair = edge_index.dim() == 2 and edge_index.shape[0] == 2
    return edge_index if is_pair and (edge_index.is_cuda or edge_index.is_cpu) else None
