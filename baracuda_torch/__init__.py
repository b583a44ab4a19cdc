"""Fast, reproducible message passing, segment reductions, sorting and selection for PyTorch.

Importing this package registers the operators under ``torch.ops.baracuda``.
"""

# The launcher comes first: `python -m baracuda_torch run` leaves from it, before PyTorch is loaded.
from . import _launcher, _old_paths  # noqa: F401
from ._core.results import ValuesAndIndices
from ._distributed import register_rules as _register_sharding_rules
from ._errors import BaracudaError, InvalidProblemError, UnsupportedError, WorkspaceTooSmallError
from ._ops import direct_sums as _direct_sums  # noqa: F401
from ._ops import segment_product as _segment_product  # noqa: F401
from ._ops.aggregate import aggregate, edge_dot
from ._ops.fill import fill_, full
from ._ops.graph import Graph
from ._ops.graph_attention import gatv2_score, graph_attention
from ._ops.index_add import index_add, index_add_
from ._ops.neighbor_list import Neighbors
from ._ops.neighbors import farthest_points, nearest_neighbors, radius_neighbors
from ._ops.propagate import propagate
from ._ops.quantile import nanquantile, quantile
from ._ops.segment import (
    index_select,
    segment_mean,
    segment_mean_backward,
    segment_sum,
    unsorted_segment_mean,
)
from ._ops.segment_extremum import segment_max, segment_min
from ._ops.segment_scan import segment_cumsum
from ._ops.segment_softmax import segment_softmax
from ._ops.segment_sort import segment_median, segment_quantile, segment_sort, segment_topk
from ._ops.segments import Segments, check_ids
from ._ops.select import kthvalue, median, nanmedian, topk
from ._ops.sort import msort, msort_backward
from ._ops.trace import trace
from ._plan import Plan, PlanPreference, PrecisionGuarantee, Sku
from ._plans import (
    FillDescriptor,
    FillPlan,
    IndexAddDescriptor,
    IndexAddPlan,
    MsortBackwardDescriptor,
    MsortBackwardPlan,
    MsortDescriptor,
    MsortPlan,
    SegmentMeanBackwardDescriptor,
    SegmentMeanBackwardPlan,
    TraceDescriptor,
    TracePlan,
    UnsortedSegmentMeanDescriptor,
    UnsortedSegmentMeanPlan,
)
from ._switch import disable, enable, is_enabled, routing_report, strict_ids
from ._switch.report import RoutingReport

_register_sharding_rules()

__version__ = "0.2.0"

__all__ = [
    "BaracudaError",
    "FillDescriptor",
    "FillPlan",
    "Graph",
    "IndexAddDescriptor",
    "IndexAddPlan",
    "InvalidProblemError",
    "MsortBackwardDescriptor",
    "MsortBackwardPlan",
    "MsortDescriptor",
    "MsortPlan",
    "Neighbors",
    "Plan",
    "PlanPreference",
    "PrecisionGuarantee",
    "RoutingReport",
    "SegmentMeanBackwardDescriptor",
    "SegmentMeanBackwardPlan",
    "Segments",
    "Sku",
    "TraceDescriptor",
    "TracePlan",
    "UnsortedSegmentMeanDescriptor",
    "UnsortedSegmentMeanPlan",
    "UnsupportedError",
    "ValuesAndIndices",
    "WorkspaceTooSmallError",
    "aggregate",
    "check_ids",
    "disable",
    "edge_dot",
    "enable",
    "farthest_points",
    "fill_",
    "full",
    "gatv2_score",
    "graph_attention",
    "index_add",
    "index_add_",
    "index_select",
    "is_enabled",
    "kthvalue",
    "median",
    "msort",
    "msort_backward",
    "nanmedian",
    "nanquantile",
    "nearest_neighbors",
    "propagate",
    "quantile",
    "radius_neighbors",
    "routing_report",
    "segment_cumsum",
    "segment_max",
    "segment_mean",
    "segment_mean_backward",
    "segment_median",
    "segment_min",
    "segment_quantile",
    "segment_softmax",
    "segment_sort",
    "segment_sum",
    "segment_topk",
    "strict_ids",
    "topk",
    "trace",
    "unsorted_segment_mean",
]
