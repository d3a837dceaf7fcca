"""`pytest bench`: gpunn's rows a second on each workload, on whichever back end is there."""

from typing import Any

import pytest

from bench import machine
from bench.contenders.estimators import Gpunn
from bench.trials import CHECKED_ROWS, enough, timed
from bench.workloads import WORKLOADS, learned, load, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def host() -> dict[str, Any]:
    described = machine.describe()
    if machine.simulated(described):
        pytest.skip(f"{described['gpu']} is a simulated device, and its times mean nothing")
    return described


@pytest.mark.parametrize("name", WORKLOADS)
def test_throughput(
    name: str, host: dict[str, Any], benchmark: Any, capsys: pytest.CaptureFixture[str]
) -> None:
    workload = WORKLOADS[name]
    if workload.gpu_only and host["device"] == "cpu":
        pytest.skip("needs a GPU")
    X, y = load(workload)
    contender = Gpunn(workload, X, y, host["device"], "auto")
    contender.fit(1)
    epochs, _ = enough(contender.fit, 0.5, timed(contender.fit, 1))

    benchmark.pedantic(contender.fit, args=(epochs,), rounds=3)

    assert learned(relative_error(contender.outcome(CHECKED_ROWS), y[:CHECKED_ROWS]))
    if benchmark.enabled:
        rate = contender.rows * epochs / benchmark.stats["median"]
        benchmark.extra_info.update(rows_per_second=rate, epochs=epochs, engine=contender.note, machine=host)
        label = f"mnist ({host['mnist']})" if name == "mnist" else name
        with capsys.disabled():  # pytest-benchmark's own table has no column for it
            print(f"\n{label}: {rate:,.0f} rows/s, {contender.note} on {host['gpu'] or host['cpu']}")
