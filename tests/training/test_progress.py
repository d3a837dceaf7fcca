import io
import sys
import types

import pytest

from gpunn import Network
from gpunn.training import progress
from tests.support import problem


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("place", ["terminal", "notebook", "file"])
def test_the_bar_shows_only_where_someone_watches(place, monkeypatch, capsys):
    stream = Terminal() if place == "terminal" else io.StringIO()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    Network([3, 2], device="cpu").fit(*problem(50, 3, 2, "cross_entropy"), epochs=3)
    assert capsys.readouterr().out == ""
    if place == "file":
        assert stream.getvalue() == ""
    else:
        assert all(word in stream.getvalue() for word in (" rows/s", " left", "epoch 2, loss "))
