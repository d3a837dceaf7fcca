"""What only a process of its own can show: redirected output, signals, and a missing library."""

import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpunn
from tests.command.houses import houses
from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/stdout and unnamed files")
pytest.importorskip("pyarrow")

HOUSES = houses(60).drop(columns="id")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    HOUSES.to_csv("a.csv", index=False)
    gpunn.TabularRegressor(1, effort="fast").fit(HOUSES[["area"]], HOUSES["price"]).save("model")


def run(*arguments, stdout):
    return subprocess.run([sys.executable, "-m", "gpunn", *arguments], stdout=stdout, stderr=subprocess.PIPE)


def test_standard_output_by_name_is_appended_to():
    Path("log").write_text("earlier\n")
    Path("link").symlink_to("/dev/stdout")
    with open("log", "a") as log:
        run("predict", "model", "a.csv", "-o", "link", stdout=log)
    lines = Path("log").read_text().splitlines()
    assert (lines[:2], len(lines)) == (["earlier", "prediction"], 62)


def test_standard_output_may_not_be_the_input():
    before = Path("a.csv").read_bytes()
    with open("a.csv", "a") as table:
        assert b"would overwrite the input" in run("predict", "model", "a.csv", stdout=table).stderr
    assert Path("a.csv").read_bytes() == before


def test_a_model_on_standard_output_is_not_mixed_with_the_report():
    with open("piped", "wb") as file:
        done = run("fit", "a.csv", "--target", "price", "--effort", "fast", "-o", "/dev/stdout", stdout=file)
    assert b"Task: regression" in done.stderr
    assert gpunn.load("piped").score(HOUSES, HOUSES["price"]) > 0.9


@pytest.mark.parametrize(("stop", "status"), [("SIGKILL", -9), ("SIGTERM", 143)])
def test_a_stopped_command_leaves_no_file(stop, status, tmp_path):
    code = f"""if True:
        import os, signal
        from gpunn.command import main, output

        if {stop == "SIGTERM"}:
            os.O_TMPFILE = 0  # as on a file system that has no unnamed files
        output._write_csv = lambda *arguments: signal.raise_signal(signal.{stop})
        main(["predict", "model", "/dev/stdin", "--keep", "town", "-o", "out.csv"])
    """
    before, content = set(tmp_path.iterdir()), gzip.compress(Path("a.csv").read_bytes())
    done = subprocess.run(
        [sys.executable, "-c", code], input=content, env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert done.returncode == status
    assert set(tmp_path.iterdir()) == before


def test_without_pyarrow_the_extra_is_named(tmp_path):
    code = """
        import sys
        sys.modules["pyarrow"], sys.stderr = None, sys.stdout
        from gpunn.command import main
        try:
            main(["predict", "model", "a.csv"])
        except SystemExit:
            pass
    """
    assert 'pip install ".[files]"' in run_python(code, cwd=tmp_path)
