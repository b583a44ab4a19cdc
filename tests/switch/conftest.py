import pytest

import baracuda_torch as bt
from baracuda_torch._switch import thresholds


@pytest.fixture(autouse=True)
def _switch_off_afterwards():
    yield
    bt.disable()


@pytest.fixture
def any_size(monkeypatch):
    """Drops every threshold, so that small inputs are routed on both devices."""
    least = dict.fromkeys(("cpu", "cuda"), (thresholds.Least(0),))
    monkeypatch.setattr(thresholds, "THRESHOLDS", dict.fromkeys(thresholds.THRESHOLDS, least))


@pytest.fixture
def fresh_plans():
    """A function that forgets every trace. A class of layer gets only so many in a row."""
    from baracuda_torch._switch.pyg import traced

    traced._plans.cache_clear()
    return traced._plans.cache_clear
