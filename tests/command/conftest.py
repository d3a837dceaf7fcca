import pytest

from gpunn.command import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `gpunn` in an empty folder, and gives its status, output and messages."""
    pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
