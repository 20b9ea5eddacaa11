"""The per-user cache: atomically created directories, each named by a hash of its inputs."""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
from filelock import FileLock

from kernelmill import resources
from kernelmill.errors import Error

MAX_UNUSED_SECONDS = 30 * 24 * 3600  # an entry that is unused for longer is removed
_LOCK_DIGITS = 2  # entries share 256 locks, so that lock files never need removing
MANIFEST = "checksums.json"  # in each entry: the size and CRC-32 of its other files
_READ_BYTES = 2**18


def get_root_directory() -> Path:
    override = os.environ.get("KERNELMILL_CACHE")
    return Path(override).absolute() if override else platformdirs.user_cache_path("kernelmill")


def compute_digest(parts: Iterable[str | bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="backslashreplace") if isinstance(part, str) else part
        hasher.update(hashlib.sha256(data).digest())
    return hasher.hexdigest()[:32]


@cache
def compute_generator_digest() -> str:
    """Hashes the package's own files, so that an upgrade never loads an older version's code."""
    files = [
        *Path(resources.__file__).parent.rglob("*.py"),
        *resources.TEMPLATE_DIRECTORY.rglob("*.j2"),
        *resources.RUNTIME_DIRECTORY.rglob("*.[ch]"),
    ]
    return compute_digest(file.read_bytes() for file in sorted(files))


def get_or_build_entry(kind: str, key: str, build_entry: Callable[[Path], None]) -> Path:
    """Returns the directory for `key`. If it is missing or corrupt, one process builds it.

    `build_entry` runs under a lock: it may request an entry of another `kind`, but not of its own.
    """
    directory = get_root_directory() / f"kernelmill-{kind}" / key
    try:
        if _is_intact(directory):
            with suppress(OSError):  # a cache may be read-only
                os.utime(directory)
            return directory
        directory.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(directory.parent / f"{key[:_LOCK_DIGITS]}.lock"):
            if not _is_intact(directory):
                _remove_stale_entries(directory)
                if directory.is_dir():
                    _remove_entry(directory)
                _create_entry(directory, build_entry)
    except OSError as error:
        raise Error(
            f"cannot write to the cache {get_root_directory()}: {error.strerror}; "
            "KERNELMILL_CACHE selects another directory"
        ) from error
    return directory


def _is_intact(directory: Path) -> bool:
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        return isinstance(manifest, dict) and all(
            _compute_checksum(directory / name) == expected for name, expected in manifest.items()
        )
    except (OSError, ValueError):
        return False


def _compute_checksum(path: Path) -> str:
    """CRC-32 detects accidental corruption, and is faster than a cryptographic hash."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
        return f"{file.tell()} {checksum:08x}"


def _create_entry(directory: Path, build_entry: Callable[[Path], None]) -> None:
    with TemporaryDirectory(".partial", directory.name, directory.parent) as temporary_directory:
        temporary_entry = Path(temporary_directory, "entry")
        temporary_entry.mkdir()
        build_entry(temporary_entry)
        checksums = {file.name: _compute_checksum(file) for file in temporary_entry.iterdir()}
        (temporary_entry / MANIFEST).write_text(json.dumps(checksums))
        for file in temporary_entry.iterdir():  # a power failure must not leave empty files
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        temporary_entry.rename(directory)


def _remove_stale_entries(directory: Path) -> None:
    """Removes partial and long-unused entries among those that share the lock of `directory`."""
    for other in directory.parent.glob(f"{directory.name[:_LOCK_DIGITS]}*/"):
        if other.suffix == ".partial":
            shutil.rmtree(other, ignore_errors=True)
        elif other.is_dir() and time.time() - other.stat().st_mtime > MAX_UNUSED_SECONDS:
            _remove_entry(other)


def _remove_entry(directory: Path) -> None:
    """Renames `directory` first, so that the entry disappears atomically."""
    shutil.rmtree(directory.rename(directory.with_suffix(".partial")), ignore_errors=True)
