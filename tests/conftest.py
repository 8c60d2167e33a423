import gc
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

from fusedet import ops
from fusedet.ops._convolution import winograd
from tests.standin.graphs import FakeCuda
from tests.targets import DEVICES, TARGETS, Target

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded_and_fused():
    """Under `auto`, a broken build would pass every test on the reference."""
    torch.manual_seed(0)
    with ops.backend("fused"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True, scope="session")
def _composed_once():
    """Hydra composes each command twice, first to look for a `hydra.mode` that no test sets."""
    with patch("hydra._internal.hydra.Hydra.get_mode", return_value=None):
        yield


@pytest.fixture(params=TARGETS)
def target(request):
    chosen = Target(request.param)
    with chosen.active():
        yield chosen


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["fused", "reference"])
def path(request):
    with ops.backend(request.param):
        yield request.param


@pytest.fixture(params=[*TARGETS, "reference"])
def everywhere(request):
    """Like `target`, with the reference as one more."""
    chosen = Target(request.param)
    with chosen.active(), ops.backend("reference" if chosen.name == "reference" else "fused"):
        yield chosen


@pytest.fixture
def fake_cuda():
    with FakeCuda().installed() as cuda:
        yield cuda


@pytest.fixture
def winograd_at_any_size(monkeypatch):
    """Tests are small, and by itself it would leave them to PyTorch."""
    monkeypatch.setattr(winograd, "pays_off", lambda pixels, *_: pixels > 0)


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return SHARED_DATA


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch and of the tests.
