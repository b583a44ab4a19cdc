"""Keeps old pickles loading: one that holds a function names the module that once defined it."""

import sys

for _name in ("extremum", "fill", "grouping", "index", "segment", "softmax", "sort", "trace"):
    sys.modules[f"{__package__}._{_name}"] = sys.modules[__package__]
