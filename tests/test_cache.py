import os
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


needs_modes = pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
PARTS = ["above", "above/cache", "above/cache/a", "above/cache/a/b"]


@pytest.fixture
def filled(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUNN_CACHE_DIR", str(tmp_path / "above/cache"))
    before = os.umask(0)  # what we create must be private all the same
    try:
        assert cache.write("a/b", b"code")
    finally:
        os.umask(before)
    assert cache.read("a/b") == b"code" and cache.obstacle("a") is None
    return tmp_path


@needs_modes
@pytest.mark.parametrize("mode", [0o720, 0o702])
@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_read_or_written_where_others_can_write(part, mode, filled):
    (filled / part).chmod(mode)
    assert cache.read("a/b") is None
    assert cache.write("a/c", b"") == (filled / "above/cache/a/c").exists() == (part == PARTS[-1])


@needs_modes
@pytest.mark.parametrize("part", PARTS)
def test_nothing_is_read_that_another_user_owns(part, filled, monkeypatch):
    lstat = type(filled).lstat

    def as_anothers(path):  # only root could really give a file away
        status = lstat(path)
        return os.stat_result((*status[:4], status.st_uid + (path == filled / part), *status[5:]))

    monkeypatch.setattr(type(filled), "lstat", as_anothers)
    assert cache.read("a/b") is None


@needs_modes
def test_a_private_folder_inside_a_sticky_one_is_used(filled):
    (filled / "above").chmod(0o1777)
    assert cache.read("a/b") == b"code"
    (filled / PARTS[-1]).chmod(0o1666)
    assert cache.read("a/b") is None


@needs_modes
def test_a_link_is_judged_by_where_it_leads(filled, monkeypatch):
    (filled / "link").symlink_to(filled / "above/cache")
    monkeypatch.setenv("GPUNN_CACHE_DIR", str(filled / "link"))
    assert cache.read("a/b") == b"code"
    (filled / "above").chmod(0o777)
    assert cache.read("a/b") is None
