"""Updates the generated files in an output directory, and modifies no other file.

A manifest records the hash of each generated file. Changed files are written to a temporary
directory and then renamed to their destinations. If a rename fails, all are rolled back.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from filelock import lock_descriptor

from kernelmill.errors import Error

# A large file is a tuple of views of existing memory, which are written in order.
Content = str | bytes | tuple[bytes | memoryview, ...]

MANIFEST = ".kernelmill-files"
_TEMPORARY_DIRECTORY = ".kernelmill-staging"
_MANIFEST_VERSION = 1

_Hashes = dict[str, list[str]]  # by path: the hashes of the contents that we may have written


def write_files(directory: Path, files: Mapping[str, Content]) -> list[str]:
    """Returns the changed paths. Unchanged files keep their mtime, so builds skip them."""
    directory = Path(directory)
    with create_output_directory(directory), _lock_directory(directory):
        return _update_directory(directory, files)


@contextmanager
def create_output_directory(directory: Path) -> Iterator[None]:
    """Creates `directory`, and removes it again if the block raises and leaves it empty."""
    try:
        with ExitStack() as rollback:
            _make_directory(directory, rollback)
            yield
            rollback.pop_all()
    except OSError as error:
        raise Error(f"cannot write {error.filename or directory}: {error.strerror}") from None


def compute_digest(content: Content) -> str:
    hasher = hashlib.sha256()
    for chunk in _get_chunks(content):
        hasher.update(chunk)
    return hasher.hexdigest()


def _get_chunks(content: Content) -> Sequence[bytes | memoryview]:
    if isinstance(content, str):
        return [content.encode()]
    return [content] if isinstance(content, bytes) else content


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Locks the directory's own descriptor, so that no lock file is left in it."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        lock_descriptor(descriptor)
        yield
    finally:
        os.close(descriptor)


def _update_directory(directory: Path, files: Mapping[str, Content]) -> list[str]:
    old_hashes = _read_manifest(directory / MANIFEST)
    new_hashes = {name: [compute_digest(content)] for name, content in files.items()}
    disk_hashes = {name: _hash_file(directory / name) for name in old_hashes | new_hashes}
    changed = [name for name in new_hashes if disk_hashes[name] not in new_hashes[name]]
    owned = {name for name in old_hashes if disk_hashes[name] in old_hashes[name]}
    owned -= {name for name in owned if (directory / name).is_symlink()}
    if foreign := [name for name in changed if disk_hashes[name] and name not in owned]:
        raise Error(
            f"{directory}: will not overwrite {', '.join(foreign)}, which kernelmill did not write "
            "or which changed since; move those files, or choose another directory"
        )
    if not changed and old_hashes == new_hashes:
        return []
    stale = sorted(owned - new_hashes.keys())
    # Until the last rename the manifest lists both hashes, so a killed run can be resumed.
    interim_hashes = new_hashes | {
        name: [*old_hashes[name], *new_hashes.get(name, ())] for name in owned
    }
    steps: list[tuple[str, Content | None]] = [
        (MANIFEST, _format_manifest(interim_hashes)),
        # Remove all old files first: after a kill, files are missing but versions are not mixed.
        *((name, None) for name in changed + stale),
        *((name, files[name]) for name in changed),
        (MANIFEST, _format_manifest(new_hashes)),
    ]
    _apply_steps(directory, steps)
    for name in old_hashes.keys() - new_hashes.keys():
        for parent in PurePosixPath(name).parents[:-1]:
            _remove_if_empty(directory / parent)
    return changed + stale


def _apply_steps(directory: Path, steps: Sequence[tuple[str, Content | None]]) -> None:
    """Writes each path's content, or removes the path for None. Rolls back on failure."""
    temporary_directory = directory / _TEMPORARY_DIRECTORY
    shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a killed run
    with ExitStack() as rollback:
        temporary_directory.mkdir()
        rollback.callback(shutil.rmtree, temporary_directory)
        for index, (name, content) in enumerate(steps):
            if content is not None:
                _make_directory((directory / name).parent, rollback)
                with (temporary_directory / f"new{index}").open("wb") as file:
                    file.writelines(_get_chunks(content))
        for index, (name, content) in enumerate(steps):
            path, backup = directory / name, temporary_directory / f"old{index}"
            if not path.exists():
                rollback.callback(path.unlink, missing_ok=True)
            else:
                rollback.callback(_restore_backup, backup, path)
                # The manifest is copied, not moved, so that it always exists.
                (shutil.copy2 if name == MANIFEST else os.replace)(path, backup)
            if content is not None:
                os.replace(temporary_directory / f"new{index}", path)
        rollback.pop_all()
    shutil.rmtree(temporary_directory)


def _restore_backup(backup: Path, path: Path) -> None:
    if backup.exists():
        os.replace(backup, path)


def _make_directory(directory: Path, rollback: ExitStack) -> None:
    for path in reversed([directory, *directory.parents]):
        if not path.is_dir():
            path.mkdir(exist_ok=True)
            rollback.callback(_remove_if_empty, path)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def _hash_file(path: Path) -> str | None:
    if not path.is_file():
        return "not a file" if os.path.lexists(path) else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _format_manifest(hashes: _Hashes) -> str:
    files = {name: " ".join(hashes[name]) for name in sorted(hashes)}
    return json.dumps({"version": _MANIFEST_VERSION, "files": files}, indent=1) + "\n"


def _read_manifest(path: Path) -> _Hashes:
    if not os.path.lexists(path):
        return {}
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        manifest = json.loads(path.read_bytes())
        hashes = {name: text.split() for name, text in manifest["files"].items()}
        are_paths_inside = (
            not name.startswith("/") and ".." not in name.split("/") for name in hashes
        )
        if manifest["version"] == _MANIFEST_VERSION and all(are_paths_inside):
            return hashes
    raise Error(f"{path} is damaged, or from a later kernelmill; choose an empty directory")
