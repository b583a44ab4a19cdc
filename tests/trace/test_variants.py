"""Each path through the trace's kernels, for `scripts/sanitize cuda`."""

import pytest
import torch
from support import checks
from support.compare import assert_same_bits
from support.generators import small_integers

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("dtype", "shape"), [(F32, (300, 3, 2)), (BF16, (2, 150, 150)), (torch.int32, (9, 9))], ids=str
)
def test_trace(device, dtype, shape):
    x = small_integers(shape, dtype).to(device)
    checks.check_trace(x)
    if dtype.is_floating_point:
        ones = torch.ones(shape[0], dtype=dtype).to(device)
        (grad,) = torch.autograd.grad(bt.trace(x.requires_grad_()), x, ones)
        assert_same_bits(grad.cpu(), torch.eye(*shape[1:], dtype=dtype).expand(shape))
