"""Importing this registers ``experts_implementation="baracuda"`` with Hugging Face transformers.

The experts' matmuls are transformers' grouped ones. ``index_select`` brings each token to its
experts and ``aggregate`` weights and sums what they return, so nothing is unsorted or multiplied
row by row, and the sums of both passes repeat bit for bit. FP8 experts are refused.
"""

from functools import wraps
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import Graph, aggregate, index_select, msort
from ._errors import unsupported

_NEEDS = "baracuda_torch.experts needs transformers 5.7 or newer"
_CURE = "pip install --upgrade transformers"

try:
    import transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{_NEEDS}: {_CURE}", name=error.name) from error
# Earlier releases accept only the names of their own implementations.
if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 7):
    raise ImportError(f"{_NEEDS}, got {transformers.__version__}: {_CURE}")

from transformers.integrations.finegrained_fp8 import (  # noqa: E402
    ALL_FP8_EXPERTS_FUNCTIONS,
    FP8Experts,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_linear  # noqa: E402

__all__ = ["experts_forward"]


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each token's weighted sum over its experts. An id past the last expert is dropped.

    Args:
        experts: a module of transformers that holds the experts' weights.
        hidden_states: ``[tokens, width]``.
        top_k_index, top_k_weights: ``[tokens, k]``.
    """
    num_tokens, k = top_k_index.shape
    num_experts, device = experts.num_experts, hidden_states.device
    # Every id out of range becomes num_experts, and so sorts last.
    ids, order = msort((top_k_index.reshape(-1).clamp(-1, num_experts) % (num_experts + 1)).int())
    all_ids = torch.arange(num_experts, dtype=torch.int32, device=device)
    ends = torch.searchsorted(ids, all_ids, right=True, out_int32=True)

    # The matmuls leave the rows of dropped ids unwritten, forward and backward. Those rows get a
    # spare token and a spare bias, which are thrown away, so that strict_ids finds no bad id.
    dropped = ids == num_experts
    tokens = (order // k).masked_fill_(dropped, num_tokens)
    rows = torch.arange(ids.shape[0], device=device)
    graph = Graph.from_edges((rows, tokens), (ids.shape[0], num_tokens + 1))

    def linear(x: Tensor, name: str) -> Tensor:
        bias = None
        if experts.has_bias:
            table = _with_spare_row(getattr(experts, f"{name}_bias"))
            bias = index_select(table, 0, ids, deterministic=True)
        weight = getattr(experts, name)
        return _grouped_linear(x, weight, ends, bias=bias, is_transposed=experts.is_transposed)

    x = index_select(_with_spare_row(hidden_states), 0, graph.by_target)
    if experts.has_gate:
        x = experts._apply_gate(linear(x, "gate_up_proj"))
    else:
        x = experts.act_fn(linear(x, "up_proj"))
    x = linear(x, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        x = x.masked_fill(dropped.unsqueeze(1), 0)
        x = experts._apply_post_expert_norm(x, ids.clamp(max=num_experts - 1).long())
    weights = index_select(top_k_weights.reshape(-1), 0, order).masked_fill(dropped, 0)
    if weights.dtype != x.dtype:
        weights = weights.to(torch.promote_types(x.dtype, torch.float32))
    return aggregate(x, graph, weights)[:num_tokens].to(hidden_states.dtype)


def _with_spare_row(table: Tensor) -> Tensor:
    return torch.cat([table, table.new_zeros(1, table.shape[1])])


def _refuse_fp8(*_: Any, **__: Any) -> NoReturn:
    rule = 'the experts must not be quantized (use experts_implementation="grouped_mm" for those)'
    raise unsupported("experts", rule, "FP8 experts")


_make_fp8_experts = FP8Experts.__init__


@wraps(_make_fp8_experts)
def _make_fp8_experts_unless_ours(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """transformers accepts a name for every kind of experts, so refuse before the weights load."""
    if config._experts_implementation == "baracuda":
        _refuse_fp8()
    _make_fp8_experts(self, config, *args, **kwargs)


ALL_EXPERTS_FUNCTIONS.register("baracuda", experts_forward)
FP8Experts.__init__ = _make_fp8_experts_unless_ours
ALL_FP8_EXPERTS_FUNCTIONS.register("baracuda", _refuse_fp8)  # for set_experts_implementation
