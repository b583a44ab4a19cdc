"""Fixtures, markers and settings that every test file shares."""

import atexit
import os
import shutil
import sys
import tempfile
import typing
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

# Inductor's disk cache outlives a change to a backward formula, so each process gets its own.
os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="baracuda-inductor-")
atexit.register(shutil.rmtree, os.environ["TORCHINDUCTOR_CACHE_DIR"], ignore_errors=True)

# For the processes of pytest-xdist, whose spinning threads would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
# PyTorch Geometric 2.8 fails under PyTorch 2.16, where it scripts two classes on import, and under
# Python 3.15, where it calls a private function. With both mended here, its layers test the switch.
if not HAS_TORCHSCRIPT and find_spec("torch_geometric"):
    with mock.patch.object(torch.jit, "script", lambda x: x, create=True):
        import torch_geometric
if sys.version_info >= (3, 15) and find_spec("torch_geometric"):
    import torch_geometric

    torch_geometric.inspector.eval_type = lambda x, names: typing._eval_type(x, names, None, ())

pytest.register_assert_rewrite("support")

_PATIENT = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("ci", _PATIENT, max_examples=100, derandomize=True)
settings.register_profile("long", _PATIENT, max_examples=5000, derandomize=False, print_blob=True)
settings.load_profile("ci")  # `--hypothesis-profile long` overrides this


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="run the tests that need an 80 GB GPU")
    parser.addoption("--family", help="give every_operator/ only the records of this family")


def pytest_configure(config):
    if family := config.getoption("--family"):
        os.environ["BARACUDA_TEST_FAMILY"] = family
    config.addinivalue_line("markers", "huge: needs an 80 GB GPU, and runs only with --huge")
    if profile := config.getoption("--hypothesis-profile", None):
        settings.load_profile(profile)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker(pytest.mark.cuda)
        if item.get_closest_marker("huge") and not config.getoption("--huge"):
            item.add_marker(pytest.mark.skip(reason="needs --huge"))
        if item.get_closest_marker("torchscript") and not HAS_TORCHSCRIPT:
            item.add_marker(pytest.mark.skip(reason="needs TorchScript"))
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Runs the test once on each device."""
    return request.param


@pytest.fixture
def cuda():
    """The device of a test that only makes sense on a GPU."""
    return "cuda"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
