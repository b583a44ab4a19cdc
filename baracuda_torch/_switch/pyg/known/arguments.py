"""What every known layer is given, and the checks that they share."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.nn import Linear, SumAggregation

from ...._core.checks import FLOATS
from ...._core.in_place import PLAIN_TYPES
from ...._core.native import Call
from ...._ops.direct_graph import layer_edges
from ...semantics import known_to_be_bad
from ..conditions import OBSERVED, OTHER_EDGES

# As in build_small.cu and small_hop.cu of csrc/graph/cuda/. Here they only choose a threshold.
_SMALL_EDGES, _SMALL_NODES, _SMALL_BYTES = 2**16 - 1, 2**15, 2**25
_LOOP_BYTES, _NODE_BYTES = 20, 16  # See Footprint.
_SPARE_TABLES = 1 / 8  # A step holds several tables, and we may take a twentieth more.
_OTHER_FEATURES = "features of another kind"

Size = tuple[str, int]  # A row of the thresholds, and the elements that a call has for each edge.
State = dict[str, Any]  # A layer's ``vars``.


class Kind(NamedTuple):
    """A class of layer, and the function that does what its ``forward`` does.

    Attributes:
        size: is asked before the layer is vetted, which takes far longer. So it gets only the
            layer's ``vars``, and must run no code of the layer or its parts.
        run: takes the layer, its ``Inputs`` and the other arguments, and gives an ``Outcome``. It
            declines before it does anything that could be seen.
        helpers: the functions that the layer calls and ``run`` does not, as names in its module or
            as ``"module:name"``.
        methods: the same for its methods, beside those that every layer has.
        linear: the class of its linear maps.
        opaque: the part that ``run`` calls just as the layer does, and that may so be anything.
    """

    layer_type: type
    size: Callable[[State, "Inputs"], Size]
    run: Call
    helpers: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    linear: type = Linear
    opaque: str = "nn"


class Footprint(NamedTuple):
    """What decides whether our way takes more memory than PyTorch Geometric's.

    Attributes:
        gathers: the tensors with a row for each edge that it holds at once, and we do not.
        tables: those with a row for each node that we may hold, and it does not.
        loops: whether it holds a copy of the edges with self-loops, and their weights.
        edge_bytes: what we hold for each edge. The default is for the ids and their sorting.
    """

    gathers: float
    tables: float
    loops: bool = False
    edge_bytes: int = 48


class Inputs(NamedTuple):
    """``x`` has a row for each source and ``own`` for each target. They differ only in a pair."""

    x: Tensor
    own: Tensor
    is_pair: bool
    edge_index: Tensor
    width: int
    num_edges: int
    num_sources: int
    num_targets: int

    def why_not_plain(self) -> str | None:
        x, own, is_pair, edge_index, _, num_edges, num_sources, num_targets = self
        if edge_index.dtype is not torch.int64:
            return OTHER_EDGES
        device = edge_index.device
        if not _is_plain(x, 2, device) or (is_pair and not _is_plain(own, 2, device)):
            return _OTHER_FEATURES
        if not (num_edges and num_targets and x.numel()) or not (x.is_cuda or x.is_cpu):
            return "no edges, or no features"
        is_sparing = num_sources > num_edges + num_targets
        return "a table far larger than the edges" if is_sparing else None

    def why_not(self, row: int, footprint: Footprint | None, size: Any = None) -> str | None:
        """The last check, since it reads the ids."""
        x, _, _, edge_index, _, _, num_sources, num_targets = self
        if size is not None and (type(size) is not tuple or size != (num_sources, num_targets)):
            return "sizes that do not fit"
        on_gpu = x.is_cuda
        if footprint and not (
            self._has_room(footprint, row * x.itemsize)
            # PyTorch Geometric waits for the GPU to add loops, so there it would fail.
            or (footprint.loops and on_gpu and torch.cuda.is_current_stream_capturing())
        ):
            return "it would take more memory"
        if on_gpu:
            return None if has_kernels(x.get_device()) else "no kernels for this GPU"
        if num_sources == num_targets:
            is_bad = known_to_be_bad(edge_index, num_sources)
        else:
            is_bad = any(map(known_to_be_bad, edge_index, (num_sources, num_targets)))
        return "an id out of range" if is_bad else None

    def is_small(self, row_bytes: int = 0) -> bool:
        """Whether a GPU groups these edges in one launch, or sums such rows along them in one."""
        edges = self.num_edges
        is_few = edges <= _SMALL_EDGES and max(self[-2:]) <= _SMALL_NODES
        return is_few and edges * row_bytes <= _SMALL_BYTES

    def hop_size(self, row: int) -> Size:
        return "small hop" if self.is_small() else "hop", row

    def _has_room(self, footprint: Footprint, row_bytes: int) -> bool:
        gathers, tables, loops, edge_bytes = footprint
        fewer, more = sorted(self[-2:])
        saved = gathers * row_bytes + loops * _LOOP_BYTES - edge_bytes
        added = (tables - _SPARE_TABLES) * row_bytes + _NODE_BYTES
        return (self.num_edges + loops * fewer) * saved >= more * added

    def is_for_each_edge(self, values: Any, dims: int) -> bool:
        return _is_plain(values, dims, self.x.device) and values.shape[0] == self.num_edges

    def why_not_weights(self, weight: Any) -> str | None:
        if weight is None:
            return None
        if not self.is_for_each_edge(weight, 1):
            return "weights of another kind"
        return "trained weights" if weight.requires_grad and torch.is_grad_enabled() else None


def inputs_of(x: Any, edge_index: Any) -> Inputs | str:
    """Reads only the sizes, since most calls that are declined are declined for those."""
    if type(edge_index) is not Tensor or edge_index.layout is not torch.strided:
        return OTHER_EDGES
    is_pair = type(x) is tuple and len(x) == 2
    x, own = x if is_pair else (x, x)
    if type(x) not in PLAIN_TYPES or type(own) not in PLAIN_TYPES:
        return _OTHER_FEATURES
    try:
        (ends, num_edges), (num_sources, width) = edge_index.shape, x.shape
        num_targets, _ = own.shape if is_pair else (num_sources, width)
    except (RuntimeError, ValueError):  # They are nested, or have other dims.
        return "arguments of another kind"
    if type(ends) is not int:  # Under torch.jit.trace a size is a tensor.
        return OBSERVED
    if ends != 2:
        return OTHER_EDGES
    return Inputs(x, own, is_pair, edge_index, width, num_edges, num_sources, num_targets)


def _is_plain(x: Any, dims: int, device: torch.device) -> bool:
    is_dense = type(x) in PLAIN_TYPES and x.layout is torch.strided and not x.is_nested
    return is_dense and x.dim() == dims and x.dtype in FLOATS and x.device == device


def sums(layer: Any) -> bool:
    """Whether its aggregation is the sum. If not, it is the mean."""
    return type(layer._modules["aggr_module"]) is SumAggregation


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which ``x`` enters a matrix product."""
    is_cast = x.dtype is not torch.float64 and is_autocast(x)
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


@cache
def has_kernels(gpu: int) -> bool:
    """False for a card that the library was not built for."""
    ids = torch.zeros(1, dtype=torch.int64, device=f"cuda:{gpu}")
    try:
        layer_edges(ids, ids, 1, 1)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False
    return True
