import re

import numpy as np
import pytest
import scipy

from gpunn.command import main
from tests.support import run_python


def test_info_gives_the_cure_where_there_is_no_gpu():
    code = """
        import sys
        sys.modules["cupy"] = None
        from gpunn import command
        from gpunn.engines import backend
        backend.driver_version = lambda: 0
        command.main(["info"])
    """
    printed = run_python(code, GPUNN_BACKEND="")
    assert all(
        text in printed
        for text in ("CuPy is not installed", "device    CPU", "numpy 2.", 'pip install ".[cuda13]"')
    )


@pytest.mark.gpu
def test_info_names_the_gpu(capsys):
    main(["info"])
    printed = capsys.readouterr().out
    assert re.search(r"back end  cupy\n.*\ndevice .* sm_\d+", printed)
    assert "for a GPU" not in printed


def test_info_reports_the_copy_that_imports_despite_leftover_records(tmp_path, monkeypatch, capsys):
    (tmp_path / "scipy-0.1.dist-info").mkdir()  # with no METADATA, as a failed uninstall leaves
    (tmp_path / "numpy-0.1.dist-info").mkdir()
    (tmp_path / "numpy-0.1.dist-info" / "METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    main(["info"])
    assert f"numpy {np.__version__}, scipy {scipy.__version__}," in capsys.readouterr().out
