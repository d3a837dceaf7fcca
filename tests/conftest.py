import pytest
from hypothesis import HealthCheck, settings

from tests.support import DEVICES, PLACEMENTS, SIMULATED, gpu_missing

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


@pytest.fixture(params=PLACEMENTS)
def placement(request):
    """Keywords for each engine on each device that it runs on."""
    return request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param
