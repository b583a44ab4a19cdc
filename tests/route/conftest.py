import pytest

import baracuda_torch as bt
from baracuda_torch._route import settings


@pytest.fixture(autouse=True)
def _switch_off_afterwards():
    yield
    bt.disable()


@pytest.fixture
def any_size(monkeypatch):
    """Drops every threshold, so that small inputs are routed on both devices."""
    least = dict.fromkeys(("cpu", "cuda"), (settings.Least(0),))
    monkeypatch.setattr(settings, "THRESHOLDS", dict.fromkeys(settings.THRESHOLDS, least))
