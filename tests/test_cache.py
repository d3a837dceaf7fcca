import sys

import pytest

from gpunn import cache


def test_what_is_written_is_read_back(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUNN_CACHE_DIR", str(tmp_path / "new"))
    assert cache.read("a/b") is None
    assert cache.write("a/b", b"first") and cache.write("a/b", b"second")
    assert cache.read("a/b") == b"second"
    assert [path.name for path in (tmp_path / "new/a").iterdir()] == ["b"]


def test_a_place_that_cannot_be_written_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    monkeypatch.setenv("GPUNN_CACHE_DIR", str(tmp_path / "file"))
    assert not cache.write("a", b"") and cache.read("a") is None
    monkeypatch.setenv("GPUNN_CACHE_DIR", str(tmp_path))
    assert not cache.write("folder", b"") and cache.read("folder") is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]


@pytest.mark.skipif(sys.platform != "linux", reason="each system has a place of its own")
def test_the_folder_is_the_users(tmp_path, monkeypatch):
    monkeypatch.delenv("GPUNN_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "gpunn"
