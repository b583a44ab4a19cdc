"""Prints the switch's speed-up on each kind of call, by size, with its thresholds dropped.

The table in baracuda_torch/_switch/thresholds.py is read off this. Times are wall-clock, so that
the host's share counts.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch_geometric.nn import SimpleConv
from torch_geometric.nn.pool.select.topk import topk
from torch_geometric.utils import scatter

import baracuda_torch as bt
from baracuda_torch._switch import thresholds

DEGREE = 12  # rows that share an id


def _trained(function: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], object]:
    x, grad = x.detach().requires_grad_(), torch.ones_like(function(x))
    return lambda: torch.autograd.grad(function(x), x, grad)


def by_ids(x: Tensor) -> dict[str, Callable[[], object]]:
    """Calls that pair the rows of ``x`` with those of a table."""
    size = max(len(x) // DEGREE, 1)
    edges = torch.randint(size, (2, len(x)), device=x.device)
    ids, table, layer = edges[0], x[:size].clone(), SimpleConv()
    index = ids[:, None].expand_as(x)
    return {
        "gather: index_select": partial(table.index_select, 0, ids),
        "gather: gather": partial(table.gather, 0, index),
        "index": lambda: table[ids],
        "sum: index_add_": partial(table.index_add_, 0, ids, x),
        "sum: scatter_add_": partial(table.scatter_add_, 0, index, x),
        "put": partial(table.index_put_, (ids,), x, True),
        "reduce: amax": partial(scatter, x, ids, 0, size, "max"),
        "layer": _trained(lambda nodes: layer(nodes, edges), table),
    }


def by_order(x: Tensor) -> dict[str, Callable[[], object]]:
    batch = torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])
    return {
        "sort": x.sort,
        "topk": partial(x.topk, min(x.shape[1] // 4, 50)),
        "short topk": partial(x.topk, min(x.shape[1] // 8, 8)),
        "rank: median": partial(x.median, 1),
        "rank: kthvalue": partial(x.kthvalue, 3, 1),
        "quantile": partial(x.quantile, 0.3, 1),
        "pooling": partial(topk, x.flatten(), 0.5, batch),
    }


def seconds(call: Callable[[], object], device: str) -> float:
    burst, samples = (4 if device == "cuda" else 1), []
    call()
    for _ in range(3):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            call()
        torch.get_device_module(device).synchronize()
        samples.append(time.perf_counter() - start)
    return min(samples)


def speed_ups(calls: dict[str, Callable[[], object]], device: str) -> list[float]:
    plain = [seconds(call, device) for call in calls.values()]
    with bt.enable():
        return [before / seconds(call, device) for before, call in zip(plain, calls.values())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.thresholds", description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--powers", type=int, nargs="+", default=[14, 16, 18, 20, 22, 24])
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    for by_device in thresholds.THRESHOLDS.values():
        by_device[options.device] = [thresholds.Least(0)]
    print(f"{'elements, as powers of 2':<34}" + "".join(f"{p:>7}" for p in options.powers))
    for make, widths in ((by_order, (1024, 256, 16, 2**14)), (by_ids, (128, 16, 4, 1))):
        for width in widths:
            columns = []
            for power in options.powers:
                calls = make(
                    torch.randn(
                        max(2**power // width, 1), width, dtype=dtype, device=options.device
                    )
                )
                if dtype != torch.float32:
                    calls.pop("quantile", None)  # PyTorch has none for 16 bits.
                columns.append(speed_ups(calls, options.device))
            for name, ratios in zip(calls, zip(*columns)):
                print(f"{f'{name}, rows of {width}':<34}" + "".join(f"{x:7.2f}" for x in ratios))


if __name__ == "__main__":
    main()
