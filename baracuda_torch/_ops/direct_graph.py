"""The native operators as the switch calls them: directly, on ordinary tensors, with no gradient.

For a small graph the host's time is all that counts. The operators are in ``csrc/graph/``.
"""

from typing import Any

from torch import Tensor

from .._core.native import Call, native_op
from .._errors import raise_if_out_of_memory
from .edges import Edges


def _direct(name: str) -> Call:
    op = native_op(name)
    run = getattr(op, "_op", op)

    def call(*args: Any) -> Any:
        try:
            return run(*args)
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    return call


add_own_ = _direct("_add_own_")
attention_shares = _direct("_attention_shares")
attention_shares_backward = _direct("_attention_shares_backward")
normalised_edges = _direct("_normalised_edges")
_layer_edges = _direct("_layer_edges")
_spoil_hopeless = _direct("_spoil_hopeless_")
# These have gradients of their own, so call them below autograd.
aggregate = _direct("_aggregate")
edge_dot = _direct("_edge_dot")
gated_sum = _direct("_gated_sum")
gatv2_score = _direct("_gatv2_score")


def layer_edges(
    sources: Tensor,
    targets: Tensor,
    num_sources: int,
    num_targets: int,
    loops: bool = False,
    both_ways: bool = False,
    strict: bool = True,
) -> Edges:
    """With ``loops``, the given self-loops are skipped, and one for each node follows the rest."""
    tensors = _layer_edges(sources, targets, num_sources, num_targets, loops, both_ways, strict)
    return tuple.__new__(Edges, (*tensors, num_sources, num_targets))


def spoil_hopeless(scores: Tensor, edges: Edges) -> None:
    """Put NaN among a target's scores if all are -inf, since PyTorch Geometric then gives NaN."""
    _spoil_hopeless(scores.detach(), edges.by_target, edges.num_targets)
