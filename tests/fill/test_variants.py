"""Each path through the filling kernels, for `scripts/sanitize cuda`."""

import math

import pytest
import torch

import baracuda_torch as bt

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize("dtype", [torch.uint8, F16, F32, torch.int64], ids=str)
def test_fill(device, dtype):
    for count, start, step in (1, 0, 1), (1027, 0, 1), (1027, 1, 1), (1027, 0, 2):
        x = torch.zeros(count, dtype=dtype).to(device)
        bt.fill_(x[start::step], 1)
        assert x.cpu().sum() == math.ceil((count - start) / step)
