"""Memory limits, from copies of the kernel's cgroup files; memory estimates; and snapshots."""

from unittest import mock

import numpy as np
import pytest
import torch

import kgfast
from kgfast import KgfastError
from kgfast.training.resources import cgroups, memory, snapshots

UNLIMITED_V1 = 9223372036854771712


@pytest.fixture
def mount_cgroup(tmp_path):
    """Writes /proc/self's two files, and returns their directory."""

    def mount_cgroup(membership, file_system, mount_root="/"):
        (tmp_path / "cgroup").write_text(membership)
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
            f"30 22 0:26 {mount_root} {tmp_path}/mount rw - {file_system} cgroup rw,memory\n"
        )
        return tmp_path

    return mount_cgroup


def write_cgroup(directory, version, limit, usage, counters=""):
    names = {1: ("limit_in_bytes", "usage_in_bytes", "stat"), 2: ("max", "current", "stat")}
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in zip(names[version], (limit, usage, counters), strict=True):
        (directory / f"memory.{name}").write_text(f"{content}")


def test_v2_takes_the_tightest_ancestor_and_counts_page_cache_as_free(mount_cgroup, tmp_path):
    proc_directory = mount_cgroup("0::/jobs/job7/task\n", "cgroup2")
    write_cgroup(tmp_path / "mount/jobs/job7/task", 2, "max\n", 100)
    assert cgroups.get_available_bytes(proc_directory) is None
    write_cgroup(tmp_path / "mount/jobs/job7", 2, 1000, 400, "active_file 50\ninactive_file 30\n")
    write_cgroup(tmp_path / "mount/jobs/job8", 2, 10, 0)
    assert cgroups.get_available_bytes(proc_directory) == 680
    write_cgroup(tmp_path / "mount/jobs", 2, 5000, 4800)
    assert cgroups.get_available_bytes(proc_directory) == 200


def test_v1_follows_the_memory_controller(mount_cgroup, tmp_path):
    proc_directory = mount_cgroup("5:cpu,cpuacct:/\n4:memory:/job/task\n0::/\n", "cgroup")
    write_cgroup(tmp_path / "mount/job/task", 1, UNLIMITED_V1, 100)
    write_cgroup(tmp_path / "mount/job", 1, 1000, 400, "active_file 1\ntotal_active_file 50\n")
    assert cgroups.get_available_bytes(proc_directory) == 650


def test_v1_in_a_container_that_mounts_only_its_own_cgroup(mount_cgroup, tmp_path):
    proc_directory = mount_cgroup("4:memory:/docker/abc\n", "cgroup", "/docker/abc")
    write_cgroup(tmp_path / "mount", 1, UNLIMITED_V1, 100, "hierarchical_memory_limit 900\n")
    assert cgroups.get_available_bytes(proc_directory) == 800


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert cgroups.get_available_bytes(tmp_path) is None


def test_local_processes_divide_the_cgroups_memory(monkeypatch):
    monkeypatch.setattr(cgroups, "get_available_bytes", lambda: 1000)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.get_free_bytes(torch.device("cpu")) == 250


def test_large_snapshots_are_memory_mapped(monkeypatch):
    monkeypatch.setattr(snapshots, "MAX_IN_MEMORY_BYTES", 0)
    state = {"table": torch.randn(70_000, 5), "count": torch.tensor(3)}
    with mock.patch("numpy.memmap", wraps=np.memmap) as memmap:
        snapshot, expected = snapshots.create_snapshot(state), state["table"].clone()
    state["table"].zero_()
    assert torch.equal(snapshot["table"], expected) and snapshot["count"] == 3
    assert memmap.call_count == 1


def test_a_job_that_cannot_fit_names_what_would(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 3_000_000)
    with pytest.raises(
        KgfastError,
        match=r'fit with `settings={"shared_negatives": 512}` and `dim=256`, or .* machines',
    ):
        kgfast.train("demo", "distmult", dim=2000)
    model = kgfast.train("demo", "distmult", dim=256, shared_negatives=512, epochs=1).model
    assert model.network.entities.shape[1] == 256
