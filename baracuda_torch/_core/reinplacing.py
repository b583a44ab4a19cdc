"""Puts back the copies around our in-place operators that Inductor wrongly drops.

Inductor drops every ``clone``, and copies a tensor that an operator writes only if a later call
reads it. That overlooks the operator's own other arguments, and results that leave the graph while
their memory belongs to one of its inputs. It also misplaces copies and views of a tensor that
starts at an offset in its storage.
"""

import operator
import sys
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from .after_import import after_import
from .native import Call
from .torch_private import view_base

aten = torch.ops.aten

_MODULE = "torch._inductor.fx_passes.reinplace"
_NAMESPACES = ("baracuda", "baracuda_switch")

# The operators that call `write_view_at_an_offset`, so that their views count from the base.
rebased_ops: set[Any] = set()


def write_view_at_an_offset(op: Any, by_copy: Call, target: Tensor, *args: Any) -> bool:
    """Do the write if it is being traced, and goes to a view of a tensor at an offset.

    The trace places a view by its offset in the storage, which Inductor takes for that in the base.
    """
    base = view_base(target) if type(target) is FunctionalTensor else None
    if base is None or base.storage_offset() == 0:
        return False
    copy, offset = base.clone(), target.storage_offset() - base.storage_offset()
    if copy.stride() == base.stride() and base.dtype == target.dtype:
        op(copy.as_strided(target.shape, target.stride(), offset), *args)
        base.copy_(copy)
    else:
        by_copy(target, *args)
    return True


def _in_place_op(node: Node) -> Any:
    """The in-place operator that ``node`` stands for in a graph without mutation, or None."""
    is_wrapper = getattr(node.target, "__name__", "").startswith("auto_functionalized")
    return node.args[0] if is_wrapper and hasattr(node.args[0], "_schema") else None


def _tensors(call: Node, written: bool) -> list[Node]:
    """The arguments that ``call`` writes, or those that it only reads."""
    names = [x.name for x in _in_place_op(call)._schema.arguments if x.is_write] + ["_all_bases"]
    nodes: list[Node] = []
    map_arg([x for name, x in call.kwargs.items() if (name in names) == written], nodes.append)
    return nodes


def _may_share_memory(node: Node, user: Node) -> bool:
    if _in_place_op(user):
        return node in _tensors(user, written=True)
    if user.target in sys.modules[_MODULE].inplaceable_ops:
        return node is user.args[0]
    return user.target is operator.getitem or getattr(user.target, "is_view", False)


def _fresh_outputs(graph: Graph) -> list[Node]:
    """The outputs, but for those that the program itself made as views of an input."""
    outputs = tree_leaves(graph.output_node().args)
    traced = getattr(TracingContext.try_get(), "fw_metadata", None)
    infos = enumerate(traced.output_info, traced.num_mutated_inp_runtime_indices) if traced else ()
    views = {position for position, info in infos if info.output_type.name == "alias_of_input"}
    return [x for position, x in enumerate(outputs) if position not in views]


def _leaves_in_an_input(call: Node, written: Node) -> bool:
    """Whether ``written`` is an input, and ``call``'s result is returned or copied to another.

    Saving it counts too: the backward pass takes a saved result for its own, and overwrites it.
    """
    updates = call.graph.find_nodes(op="call_function", target=aten.copy_.default)
    new_values = {update.args[0]: update.args[1] for update in updates}
    if new_values.pop(written, None) is None:
        return False
    shared = [call]
    for node in shared:  # It grows.
        shared += [x for x in node.users if x not in shared and _may_share_memory(node, x)]
    return any(x in shared for x in (*_fresh_outputs(call.graph), *new_values.values()))


def _must_be_copied(call: Node) -> list[Node]:
    storage = sys.modules[_MODULE].get_node_storage
    read = set(map(storage, _tensors(call, written=False)))
    written = _tensors(call, written=True)
    return [x for x in written if storage(x) in read or _leaves_in_an_input(call, x)]


def _copy_bases_at_an_offset(call: Node) -> None:
    """Make the copies that Inductor would make wrongly, and those that a view was taken of."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    bases: Any = call.kwargs.get("_all_bases", ())
    copied = call.meta.get("only_clone_these_tensors", ())
    has_view = any(name.endswith("_storage_offset") for name in call.kwargs)
    for position, base in enumerate(bases):
        is_wrong = _in_place_op(call) in rebased_ops if has_view else position in copied
        if is_wrong and not statically_known_true(base.meta["val"].storage_offset() == 0):
            with call.graph.inserting_before(call), base.meta["val"].fake_mode:
                copy = call.graph.call_function(aten.clone.default, (base,))
                copy.meta["val"] = base.meta["val"].clone()
            bases = [*bases[:position], copy, *bases[position + 1 :]]
            call.update_kwarg("_all_bases", bases)
            copied = call.meta["only_clone_these_tensors"] = [x for x in copied if x != position]


def _install() -> None:
    reinplace: Any = sys.modules[_MODULE]
    stock = reinplace.reinplace_inplaceable_ops_core

    def with_copies(graph: Graph, *args: Any, **kwargs: Any) -> None:
        ours = [x for x in graph.nodes if getattr(_in_place_op(x), "namespace", "") in _NAMESPACES]
        later_reads = []  # Each makes Inductor copy a tensor.
        for call in ours:
            for tensor in _must_be_copied(call):
                with graph.inserting_after(call):
                    later_reads.append(graph.call_function(aten.clone.default, (tensor,)))
        # PyTorch 2.16 would hand a call's readers its base, which may yet be swapped for a copy.
        if ours and "rewire_auto_functionalized_outputs" in kwargs:
            kwargs["rewire_auto_functionalized_outputs"] = False
        stock(graph, *args, **kwargs)
        for read in later_reads:
            graph.erase_node(read)
        for call in ours:
            _copy_bases_at_an_offset(call)

    reinplace.reinplace_inplaceable_ops_core = with_copies


after_import(_MODULE, _install)
