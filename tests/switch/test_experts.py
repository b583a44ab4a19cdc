"""The plug-in for transformers' mixtures of experts, against transformers' own loop."""

import importlib
import sys

import pytest
import torch

import baracuda_torch as bt

transformers = pytest.importorskip("transformers")
pytest.importorskip("baracuda_torch.experts")

from switch.both_ways import with_gradients  # noqa: E402
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear  # noqa: E402

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
}


def model_of(kind, implementation, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    make = transformers.AutoModelForCausalLM.from_config
    model = make(config, experts_implementation=implementation).to(device)
    for name, weight in model.named_parameters():
        if name.endswith("_bias"):
            torch.nn.init.normal_(weight)
    return model


def assert_agree(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert (a - b).norm() <= 100 * torch.finfo(torch.float32).eps * b.norm()


@pytest.mark.parametrize(
    "kind", ["mixtral", "gpt_oss"]
)  # The second has biases, and is transposed.
def test_model_trains_as_with_the_plain_loop(kind, device):
    tokens = torch.randint(32, (2, 9), device=device)
    models = [model_of(kind, name, device) for name in ("baracuda", "eager")]
    assert_agree(*(with_gradients(m(tokens).logits, list(m.parameters())) for m in models))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_ids_past_the_last_expert_are_dropped(kind, device):
    x, weights = (torch.randn(20, n, device=device, requires_grad=True) for n in (16, 2))
    ids = torch.randint(7, (20, 2), device=device)
    ours, plain = (
        model_of(kind, n, device).model.layers[0].mlp.experts for n in ("baracuda", "eager")
    )
    with bt.strict_ids():
        actual = with_gradients(ours(x, ids, weights), [x, weights, *ours.parameters()])
    expected = plain(x, ids.clamp(max=3), weights * (ids < 4))
    assert_agree(actual, with_gradients(expected, [x, weights, *plain.parameters()]))


def in_fp8(model):
    """What loading an FP8 checkpoint does first."""
    config = transformers.FineGrainedFP8Config(weight_block_size=(8, 8))
    return replace_with_fp8_linear(model, ["lm_head"], config, pre_quantized=True)


def test_fp8_experts_are_refused_before_their_weights_load():
    with pytest.raises(bt.UnsupportedError, match="grouped_mm.*got FP8 experts"):
        in_fp8(model_of("mixtral", "baracuda", "cpu"))


def test_fp8_experts_that_take_our_name_later_are_refused_at_their_call():
    model = in_fp8(model_of("mixtral", "grouped_mm", "cpu"))
    model.set_experts_implementation("baracuda")
    with pytest.raises(bt.UnsupportedError, match="got FP8 experts"):
        model.model.layers[0].mlp.experts(
            torch.ones(1, 16), torch.ones(1, 2).long(), torch.ones(1, 2)
        )


def test_an_old_transformers_is_named_on_import(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.6.2")
    monkeypatch.delitem(sys.modules, "baracuda_torch.experts")
    with pytest.raises(ImportError, match="needs transformers 5.7 or newer, got 5.6.2"):
        importlib.import_module("baracuda_torch.experts")
