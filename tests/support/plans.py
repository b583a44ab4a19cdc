"""Runs each variant of a kernel by name."""

import torch

import baracuda_torch as bt


def every_plan(plan_type, descriptor, device, gpu_variants):
    """Yields each variant's plan with a workspace of exactly the size that it asks for."""
    for variant in gpu_variants if device == "cuda" else [None]:
        plan = plan_type.select(descriptor, device, bt.PlanPreference(variant=variant))
        yield plan, torch.empty(plan.workspace_size, dtype=torch.uint8, device=device)
