"""Reads the CPU quota of this process's Linux control groups, as `docker --cpus` sets it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from kernelmill.ir.tensor import ceil_div

FILESYSTEM_ROOT = Path("/")
# By filesystem type: the files that hold the quota and then the period.
_QUOTA_FILES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def read_cpu_quota() -> int | None:
    """Returns the minimum quota of this process's cgroups and their ancestors, in whole CPUs."""
    cpu_counts = []
    with suppress(OSError, ValueError):  # not Linux, or an unknown format
        for filesystem, directory in _list_cgroup_directories():
            with suppress(OSError, ValueError):  # no such file, or "max" for no quota
                text = " ".join((directory / name).read_text() for name in _QUOTA_FILES[filesystem])
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    cpu_counts.append(ceil_div(quota, period))
    return min(cpu_counts, default=None)


def _list_cgroup_directories() -> Iterator[tuple[str, Path]]:
    """Each cgroup that contains the process and is visible under a mount, with its filesystem."""
    cgroups = {}
    for line in _read_process_file("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_process_file("mountinfo"):
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem = filesystem_fields.split(" ")[0]
        if filesystem not in cgroups:
            continue
        mount_root, mount_point = map(_unescape_path, mount_fields.split(" ")[3:5])
        cgroup = cgroups[filesystem]
        if cgroup.is_relative_to(mount_root) and ".." not in cgroup.parts:
            relative = cgroup.relative_to(mount_root)
            for ancestor in (relative, *relative.parents):
                yield filesystem, FILESYSTEM_ROOT / mount_point.lstrip("/") / ancestor


def _read_process_file(name: str) -> list[str]:
    return os.fsdecode((FILESYSTEM_ROOT / "proc/self" / name).read_bytes()).splitlines()


def _unescape_path(path: str) -> str:
    """mountinfo writes whitespace and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
