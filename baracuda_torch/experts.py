"""Importing this registers ``experts_implementation="baracuda"`` with Hugging Face transformers.

The experts' matmuls are transformers' grouped ones. ``index_select`` brings each token to its
experts and ``aggregate`` weights and sums what they return, so nothing is unsorted or multiplied
row by row, and the sums of both passes repeat bit for bit.
"""

from typing import Any

import torch
from torch import Tensor

from . import Graph, aggregate, index_select, msort

try:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_linear
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "baracuda_torch.experts needs transformers 5: pip install transformers", name=error.name
    ) from error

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


ALL_EXPERTS_FUNCTIONS.register("baracuda", experts_forward)
