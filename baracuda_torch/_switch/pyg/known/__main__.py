"""Prints the lines that ``digests.py`` lacks for the installed PyTorch Geometric."""

import torch_geometric

from . import KINDS
from .digests import DIGESTS
from .identity import Identity

for kind in KINDS:
    digest = Identity(kind).digest()
    if digest not in DIGESTS:
        print(f'    "{digest}",  # {kind.layer_type.__name__} {torch_geometric.__version__}')
