"""An output directory is updated atomically, and only files in its manifest are changed."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelmill import Error, output

OLD_FILES = {"a.c": "old a", "same.h": "same", "gone/deep/b.c": "old b"}
NEW_FILES = {"a.c": "new a", "same.h": "same", "new/c.bin": (b"\0\1", memoryview(b"\2"))}
RENAME_COUNT = 6  # The manifest twice, a.c out and in, c.bin in, b.c out.


def take_snapshot(directory):
    return {
        str(path.relative_to(directory)): path.is_file() and path.read_bytes()
        for path in directory.rglob("*")
    }


@pytest.fixture
def output_directory(tmp_path):
    output.write_files(tmp_path / "out", OLD_FILES)
    return tmp_path / "out"


@pytest.fixture
def expected_snapshot(tmp_path):
    output.write_files(tmp_path / "fresh", NEW_FILES)
    return take_snapshot(tmp_path / "fresh")


def inject_before_rename(monkeypatch, rename_index, action):
    replace, call_indices = os.replace, iter(range(1000))

    def replace_with_injection(source, target):
        if next(call_indices) == rename_index:
            action()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_with_injection)


def test_changed_files_are_written_and_stale_files_removed(output_directory, expected_snapshot):
    os.utime(output_directory / "same.h", (1, 1))
    assert output.write_files(output_directory, NEW_FILES) == ["a.c", "new/c.bin", "gone/deep/b.c"]
    assert take_snapshot(output_directory) == expected_snapshot
    assert expected_snapshot["new/c.bin"] == b"\0\1\2"
    assert (output_directory / "same.h").stat().st_mtime == 1
    assert output.write_files(output_directory, NEW_FILES) == []


def test_deleted_file_is_restored(output_directory):
    (output_directory / "a.c").unlink()
    assert output.write_files(output_directory, OLD_FILES) == ["a.c"]


def test_user_files_are_preserved(output_directory):
    (output_directory / "gone/notes.txt").write_text("user data")
    (output_directory / "gone/deep/b.c").write_text("edited")
    output.write_files(output_directory, NEW_FILES)
    assert (output_directory / "gone/notes.txt").read_text() == "user data"
    assert (output_directory / "gone/deep/b.c").read_text() == "edited"


@pytest.mark.parametrize("kind", ["foreign", "edited", "directory", "link", "dangling", "parent"])
def test_conflicting_path_is_rejected_without_changes(output_directory, tmp_path, kind):
    path = output_directory / "new/c.bin"
    if kind == "parent":
        path.parent.write_text("user data")
    elif kind == "edited":
        (output_directory / "a.c").write_text("edited")
    elif kind == "link":
        (output_directory / "a.c").rename(tmp_path / "elsewhere")
        (output_directory / "a.c").symlink_to(tmp_path / "elsewhere")
    else:
        path.parent.mkdir()
        creators = {
            "foreign": path.touch,
            "directory": path.mkdir,
            "dangling": lambda: path.symlink_to("x"),
        }
        creators[kind]()
    before = take_snapshot(tmp_path)
    with pytest.raises(Error, match=r"a\.c|new"):
        output.write_files(output_directory, NEW_FILES)
    assert take_snapshot(tmp_path) == before


@pytest.mark.parametrize("rename_index", range(RENAME_COUNT))
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_failure_at_any_rename_is_rolled_back(output_directory, monkeypatch, rename_index, error):
    def fail():
        raise error

    before = take_snapshot(output_directory)
    inject_before_rename(monkeypatch, rename_index, fail)
    with pytest.raises((KeyboardInterrupt, Error)):
        output.write_files(output_directory, NEW_FILES)
    assert take_snapshot(output_directory) == before


def test_failed_first_run_leaves_no_directory(tmp_path, monkeypatch):
    inject_before_rename(monkeypatch, 2, lambda: os.rmdir(tmp_path / "absent"))
    with pytest.raises(Error, match="cannot write"):
        output.write_files(tmp_path / "a/b", NEW_FILES)
    assert take_snapshot(tmp_path) == {}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("rename_index", range(RENAME_COUNT))
def test_next_run_recovers_from_sigkill(
    output_directory, expected_snapshot, monkeypatch, rename_index
):
    if (child_pid := os.fork()) == 0:
        try:
            inject_before_rename(
                monkeypatch, rename_index, lambda: os.kill(os.getpid(), signal.SIGKILL)
            )
            output.write_files(output_directory, NEW_FILES)
        finally:
            os._exit(0)
    assert os.WTERMSIG(os.waitpid(child_pid, 0)[1]) == signal.SIGKILL
    after_kill = take_snapshot(output_directory)
    assert not (after_kill.get("new/c.bin") and after_kill.get("gone/deep/b.c"))
    assert after_kill.get("a.c") != b"new a" or "gone/deep/b.c" not in after_kill
    output.write_files(output_directory, NEW_FILES)
    assert take_snapshot(output_directory) == expected_snapshot


def test_concurrent_writers_are_serialized(output_directory):
    versions = [{f"{i}/{k}": str(i) for k in range(20)} for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda files: output.write_files(output_directory, files), versions))
    assert {name for name, data in take_snapshot(output_directory).items() if data} - {
        output.MANIFEST
    } in [set(files) for files in versions]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        json.dumps({"version": 2, "files": {}}),
        json.dumps({"version": 1, "files": {"../victim": output.compute_digest("user data")}}),
    ],
)
def test_invalid_manifest_is_rejected(output_directory, tmp_path, text):
    (tmp_path / "victim").write_text("user data")
    (output_directory / output.MANIFEST).write_text(text)
    before = take_snapshot(tmp_path)
    with pytest.raises(Error, match="damaged"):
        output.write_files(output_directory, NEW_FILES)
    assert take_snapshot(tmp_path) == before
