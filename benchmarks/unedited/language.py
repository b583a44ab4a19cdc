"""Parts of language models, from transformers."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import mse_loss
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock

import baracuda_torch.experts

from ..harness.inputs import scaled
from .model import Model


def sampler(scale: float) -> Model:
    warpers = LogitsProcessorList([TopKLogitsWarper(50), TopPLogitsWarper(0.9)])
    scores = 3 * torch.randn(64, scaled(151_936, scale))
    return Model(partial(warpers, None), (scores,))


def experts(scale: float) -> Model:
    """The one model that needs a setting: it takes the plug-in whenever the switch is on."""
    width, hidden = (16 * scaled(size // 16, scale) for size in (2048, 768))
    config = Qwen3MoeConfig(
        hidden_size=width,
        moe_intermediate_size=hidden,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
    )
    block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for weight in block.parameters():
        nn.init.normal_(weight, std=width**-0.5)

    def choose(*_: Any) -> None:
        config._experts_implementation = "baracuda" if baracuda_torch.is_enabled() else "grouped_mm"

    block.register_forward_pre_hook(choose)
    x = torch.randn(1, scaled(8192, scale), width, dtype=torch.bfloat16)
    loss = partial(mse_loss, target=torch.randn_like(x))
    return Model(block, (x.requires_grad_(),), loss)
