"""The operators of ``csrc/gate/nodes.h``, whose autograd nodes are C++.

They take ordinary tensors in plain eager mode, and are here once the switch has loaded its gate.
"""

from typing import Any

import torch

hop: Any = None
linear: Any = None
rectified_hop: Any = None
weighted_sum: Any = None


def find() -> None:
    for name in ("hop", "linear", "rectified_hop", "weighted_sum"):
        op = getattr(torch.ops.baracuda_gate, name).default
        globals()[name] = getattr(op, "_op", op)
