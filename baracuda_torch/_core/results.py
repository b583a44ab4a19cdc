"""The named tuples that operators return."""

from typing import NamedTuple

import torch
from torch import Tensor

from .torch_private import register_namedtuple


class ValuesAndIndices(NamedTuple):
    """Elements of a tensor, and their positions in it along one dim."""

    values: Tensor
    indices: Tensor


# Unlike `torch.return_types`, a registered tuple can be the output of a saved export.
ValuesAndIndices.__module__ = "baracuda_torch"
register_namedtuple(ValuesAndIndices, serialized_type_name="baracuda_torch.ValuesAndIndices")
torch.serialization.add_safe_globals([ValuesAndIndices])
