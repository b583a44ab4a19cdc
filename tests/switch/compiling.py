"""What the tests of torch.compile share."""

import torch
from switch.both_ways import with_gradients
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table

import baracuda_torch as bt
from baracuda_torch._switch.inductor import our_pass

N, E, F = 11, 70, 6


class PassOnly:
    """A backend with Inductor's decompositions, joint pass and partitioner, that runs eagerly."""

    def __init__(self):
        self.nodes, self.saved, self.compilations = [], [], 0

    def _apply_pass(self, module):
        if config.joint_custom_pre_pass:
            config.joint_custom_pre_pass(module.graph)
        module.recompile()
        self.nodes += module.graph.nodes
        return module

    def _partition(self, joint, inputs, **options):
        halves = min_cut_rematerialization_partition(self._apply_pass(joint), inputs, **options)
        self.saved += [x.meta["val"] for x in halves[1].graph.find_nodes(op="placeholder")]
        return halves

    def __call__(self, module, inputs):
        backend = aot_autograd(
            fw_compiler=lambda module, _: make_boxed_func(module),
            inference_compiler=lambda module, _: make_boxed_func(self._apply_pass(module)),
            partition_fn=self._partition,
            decompositions=select_decomp_table(),
        )
        self.compilations += 1
        with our_pass():
            return backend(module, inputs)

    def count(self, name):
        return sum(name in str(node.target) for node in self.nodes if node.op == "call_function")


def inputs(device, nodes=N, edges=E):
    x = torch.randn(nodes, F, dtype=torch.float64, device=device, requires_grad=True)
    return x, torch.randint(nodes, (2, edges), device=device)


def check(function, compiled, x, *rest, deterministic=False):
    leaves = [x, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
    expected = with_gradients(function(x, *rest), leaves)
    with bt.enable(deterministic=deterministic):
        actual = with_gradients(compiled(x, *rest), leaves)
    torch.testing.assert_close(actual, expected)


def spread(ids, like):
    return ids[:, None].expand(-1, like.shape[1])


def summed(x, edges):
    return torch.zeros_like(x).scatter_add(0, spread(edges[1], x), x[edges[0]])
