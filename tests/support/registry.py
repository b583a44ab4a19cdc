"""Collects the records of every family."""

import importlib.util
import os
import sys
from pathlib import Path


def _load(path):
    # A family's folder is no package: `select` and `trace` are also names in the standard library.
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_cases", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


FAMILIES = {
    path.parent.name: _load(path) for path in sorted(Path(__file__).parents[1].glob("*/cases.py"))
}
ALL_RECORDS = [record for cases in FAMILIES.values() for record in cases.RECORDS]
RAW_OPERATORS = {op for cases in FAMILIES.values() for op in getattr(cases, "RAW_OPERATORS", ())}

# `pytest --family NAME` sets this, and so reaches the processes that tests start.
CHOSEN_FAMILY = os.environ.get("BARACUDA_TEST_FAMILY")
RECORDS = FAMILIES[CHOSEN_FAMILY].RECORDS if CHOSEN_FAMILY else ALL_RECORDS
