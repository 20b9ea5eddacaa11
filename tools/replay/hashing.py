"""Hashes, and a directory that caches the expensive ones."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path


def hash_parts(parts: Iterable[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() + b"\0" if isinstance(part, str) else part)
    return digest.hexdigest()[:20]


@cache
def hash_c_files(directory: Path) -> str:
    return hash_parts(path.read_bytes() for path in sorted(directory.rglob("*.[ch]")))


def get_cached(directory: Path, key_parts: Iterable[str], compute_hash: Callable[[], str]) -> str:
    path = directory / hash_parts(key_parts)
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        temporary_path.write_text(compute_hash())
        temporary_path.replace(path)
    return path.read_text()
