import pytest

from gpunn.engines.memory import host_memory

MB = 1 << 20


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 64 * MB}),  # a container
        ("0::/job/step", {"job/memory.max": 64 * MB, "job/step/memory.max": "max"}),  # a scheduler's job
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 64 * MB}),  # version 1
    ],
)
def test_a_control_group_s_limit_counts(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory(tmp_path) == 64 * MB
    assert host_memory(tmp_path / "no groups") > 64 * MB
