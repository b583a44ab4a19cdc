"""Fast, reproducible sorting and segment reductions for PyTorch, on CUDA and the CPU.

Importing this package registers the operators under ``torch.ops.baracuda``.
"""

from . import _dtensor_hook  # noqa: F401
from ._errors import BaracudaError, InvalidProblemError, UnsupportedError, WorkspaceTooSmallError
from ._extremum import segment_max, segment_min
from ._fill import fill_, full
from ._grouping import Segments, check_ids
from ._index import index_add, index_add_, index_select
from ._permute import ValuesAndIndices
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
from ._segment import segment_mean, segment_mean_backward, segment_sum, unsorted_segment_mean
from ._softmax import segment_softmax
from ._sort import msort, msort_backward
from ._trace import trace

__version__ = "0.1.0"

__all__ = [
    "BaracudaError",
    "FillDescriptor",
    "FillPlan",
    "IndexAddDescriptor",
    "IndexAddPlan",
    "InvalidProblemError",
    "MsortBackwardDescriptor",
    "MsortBackwardPlan",
    "MsortDescriptor",
    "MsortPlan",
    "Plan",
    "PlanPreference",
    "PrecisionGuarantee",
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
    "check_ids",
    "fill_",
    "full",
    "index_add",
    "index_add_",
    "index_select",
    "msort",
    "msort_backward",
    "segment_max",
    "segment_mean",
    "segment_mean_backward",
    "segment_min",
    "segment_softmax",
    "segment_sum",
    "trace",
    "unsorted_segment_mean",
]
