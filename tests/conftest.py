import contextlib

import pytest

from gpunn.engines.cuda import tuning
from tests.support import DEVICES, PLACEMENTS, SIMULATED, gpu_missing

with contextlib.suppress(ModuleNotFoundError):  # the modules that need it are skipped
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "gpunn",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=2 if SIMULATED else 12,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
    settings.load_profile("gpunn")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_missing():
        if SIMULATED:
            pytest.fail(gpu_missing())
        pytest.skip(gpu_missing())


@pytest.fixture(autouse=True)
def auto_takes_the_gpu(request, monkeypatch):
    """In a GPU test, whose work is small, `device="auto"` would otherwise stay on the CPU."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(tuning, "is_worth_a_gpu", lambda *sizes: True)


@pytest.fixture(params=PLACEMENTS)
def placement(request):
    """Keywords for each engine on each device that it runs on."""
    return request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param
