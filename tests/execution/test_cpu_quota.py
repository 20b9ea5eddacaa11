"""The default thread count under simulated cgroups."""

import pytest

import kernelmill as km
from kernelmill import toolchain
from kernelmill.execution import cpu_quota, threads

CORE_COUNT = 64
V2_MOUNT = "30 24 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNT = "31 24 0:27 {} /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct"


def create_v1_files(path, quota):
    directory = f"cg/cpu,cpuacct/{path}"
    return {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000}


@pytest.fixture
def get_default_count(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_quota, "FILESYSTEM_ROOT", tmp_path)
    monkeypatch.setattr(toolchain, "get_core_count", lambda: CORE_COUNT)
    monkeypatch.setattr(threads, "_thread_count", 0)
    for name in ("KERNELMILL_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def get_count(cgroup, mounts, files):
        process_files = {"proc/self/cgroup": cgroup, "proc/self/mountinfo": mounts}
        for name, content in (process_files | files).items():
            if content is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(f"{content}\n")
        return km.get_num_threads()

    return get_count


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("/", {"cg/cpu.max": "200000 100000"}, 2),
        ("/", {"cg/cpu.max": "250000 100000"}, 3),
        ("/", {"cg/cpu.max": "1000 100000"}, 1),
        ("/", {"cg/cpu.max": "max 100000"}, CORE_COUNT),
        ("/", {"cg/cpu.max": "9900000 100000"}, CORE_COUNT),
        ("/", {"cg/cpu.max": "100000 0"}, CORE_COUNT),
        ("/a/b:c/d", {"cg/a/cpu.max": "3 1", "cg/a/b:c/cpu.max": "8 1"}, 3),
        ("/a/b", {"cg/a/cpu.max": "max 1", "cg/a/b/cpu.max": "5 1", "cg/c/cpu.max": "1 1"}, 5),
        ("/../outside", {"cg/cpu.max": "2 1"}, CORE_COUNT),
    ],
)
def test_cgroup_v2(cgroup, files, expected, get_default_count):
    assert get_default_count(f"0::{cgroup}", V2_MOUNT, files) == expected


@pytest.mark.parametrize(
    ("mount_root", "files", "expected"),
    [
        (r"/docker/a\040b", create_v1_files(".", 200000), 2),
        ("/", create_v1_files("docker", 400000) | create_v1_files("docker/a b", -1), 4),
        ("/", create_v1_files("docker/a b", -1), CORE_COUNT),
        ("/other", create_v1_files(".", 200000), CORE_COUNT),
    ],
)
def test_cgroup_v1(mount_root, files, expected, get_default_count):
    cgroups = "4:cpu,cpuacct:/docker/a b\n3:cpuset:/\n0::/"
    mounts = f"{V2_MOUNT}\n{V1_MOUNT.format(mount_root)}"
    assert get_default_count(cgroups, mounts, files) == expected


@pytest.mark.parametrize("content", [None, "malformed"])
def test_unreadable_proc_gives_all_cores(content, get_default_count):
    assert get_default_count(content, content, {}) == CORE_COUNT


@pytest.mark.parametrize(
    ("name", "value"), [("KERNELMILL_NUM_THREADS", "3"), ("OMP_NUM_THREADS", "3,1")]
)
def test_environment_overrides_the_quota(name, value, get_default_count, monkeypatch):
    monkeypatch.setenv(name, value)
    assert get_default_count("0::/", V2_MOUNT, {"cg/cpu.max": "2 1"}) == 3
