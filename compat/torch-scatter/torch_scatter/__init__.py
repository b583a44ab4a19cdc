"""A stand-in for torch-scatter: its functions, as ``baracuda_torch.scatter`` provides them."""

import baracuda_torch.scatter as _ours

# The submodules come first, since three functions then take over their names.
from . import _scriptable, composite, scatter, segment_coo, segment_csr, utils  # noqa: F401

# isort: split
from baracuda_torch.scatter import *  # noqa: F403

__version__ = f"{_ours.__version__}+baracuda"
__all__ = _ours.__all__

_scriptable.offer_to_torchscript(_ours)
_scriptable.offer_to_torchscript(utils)
