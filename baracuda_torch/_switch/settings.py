"""The state of the switch."""

import torch

enabled = False
deterministic = False


def sums_must_repeat() -> bool:
    return deterministic or torch.are_deterministic_algorithms_enabled()
