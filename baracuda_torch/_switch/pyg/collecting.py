"""PyTorch Geometric's rules for the arguments of ``message``, ``aggregate`` and ``edge_update``."""

from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch_geometric import EdgeIndex


class Collected(NamedTuple):
    """The start of a tracer's roots. ``given`` has the table for each name such as ``x_j``."""

    sources: Tensor
    targets: Tensor
    counts: tuple[int, int, int]
    layer: Any
    given: dict[str, Any]


def is_generated(stock: FunctionType) -> bool:
    return "CollectArgs" in stock.__globals__


def bound(stock: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments after the layer by name, or None if ``stock`` would refuse them."""
    code = stock.__code__
    names = code.co_varnames[1 : code.co_argcount]
    found = {**dict(zip(names, args[1:])), **kwargs}
    if len(found) != len(args) - 1 + len(kwargs) or "edge_index" not in found:
        return None
    found.setdefault("size", None)
    return None if is_generated(stock) and found.keys() != set(names) else found


def collect(
    stock: FunctionType, layer: Any, edges: Tensor, given: dict[str, Any]
) -> Collected | str:
    """``given`` is what ``bound`` returned, and gains the names that PyTorch Geometric adds."""
    edge_index, size, names = given["edge_index"], given["size"], vars(layer)
    propagates = stock.__name__ == "propagate"
    j, i = (0, 1) if names["flow"] == "source_to_target" else (1, 0)
    given["ptr"] = None
    if type(edge_index) is EdgeIndex:
        fuses = names["fuse"] and getattr(layer, "SUPPORTS_FUSED_EDGE_INDEX", True)
        if propagates and fuses and edge_index.is_sorted_by_col:
            return "PyTorch Geometric fuses it"
        size = edge_index.num_rows, edge_index.num_cols
        if edge_index.is_sorted_by_col if i else edge_index.is_sorted_by_row:
            given["ptr"] = (edge_index.get_csc() if i else edge_index.get_csr())[0][0]
    elif size is None or not (propagates or is_generated(stock)):
        size = None, None
    if type(size) not in (tuple, list) or len(size) != 2:
        return "sizes that do not fit"
    size, is_crossed = list(size), False
    for name in names["_user_args" if propagates else "_edge_user_args"]:
        if name.endswith(("_i", "_j")):
            if name[:-2] not in given:
                return f"no argument for {name}"
            table, end = given[name[:-2]], j if name[-1] == "j" else i
            is_pair = type(table) in (tuple, list)
            if is_pair and len(table) != 2:
                return "arguments that do not fit"
            for side, x in enumerate(table) if is_pair else [(end, table)]:
                if x is not None and (reason := _note_size(size, side, x, names["node_dim"])):
                    return reason
            # Generated code takes `x_j` from the first half of a pair, whatever the flow.
            half = int(name[-1] == "i") if is_generated(stock) else end
            is_crossed |= is_pair and half != end
            given[name] = table[half] if is_pair else table
    counts = [size[1 - side] if size[side] is None else size[side] for side in (j, i)]
    if not all(type(count) is int and count > 1 for count in (*counts, edges.shape[1])):
        return "too small"
    if is_crossed and counts[0] != counts[1]:
        return "a pair of two sizes under target_to_source"
    if given["ptr"] is not None and len(given["ptr"]) != counts[1] + 1:
        return "sizes that do not fit"
    given.update(size=size, size_j=counts[0], size_i=counts[1], dim_size=counts[1])
    ends = edges.unbind()
    return Collected(ends[j], ends[i], (edges.shape[1], counts[0], counts[1]), layer, given)


def _note_size(size: list[Any], side: int, table: Any, node_dim: int) -> str | None:
    if not isinstance(table, Tensor) or not table.dim() or node_dim not in (0, -table.dim()):
        return "nodes not along dim 0"
    if size[side] is None:
        size[side] = table.shape[0]
    return None if size[side] == table.shape[0] else "sizes that do not fit"
