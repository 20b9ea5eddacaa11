"""The cache, threads and processes."""

import ctypes
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kernelmill as km
from kernelmill import resources, toolchain
from kernelmill.execution import abi, cache, native
from support import models
from support.tensors import (
    assert_within_bound,
    create_conv_case,
    create_random_tensor,
    start_python,
    wait_for_process,
)

AFFINE_GRID_PROGRAM = """
    import numpy as np, kernelmill
    print(kernelmill.affine_grid(np.ones((1, 2, 3), np.float32), (1, 1, 2, 2), True).max())
"""


def list_cache_entries(directory, kind):
    return sorted(path.name for path in directory.glob(f"kernelmill-{kind}/*/"))


def test_ctypes_declarations_match_the_headers(tmp_path):
    assertions = [
        f"KM_ABI_VERSION == {abi.VERSION} && KM_POOL_MAX_THREADS == {abi.MAX_THREADS}",
        f"sizeof(km_plan) <= {abi.PLAN_BYTES} && sizeof(km_error) <= {abi.ERROR_BYTES}",
        f"sizeof(km_pool) <= {abi.POOL_BYTES} && sizeof(km_context) == {abi.CONTEXT.size}",
        *(f"KM_{flag.name} == {flag.value}" for flag in abi.Flag),
    ]
    for i, member in enumerate(
        ["workspace", "workspace_bytes", "weights", "weights_bytes", "threads"]
    ):
        assertions.append(f"offsetof(km_context, {member}) == {i} * sizeof(void *)")
    for name, structure in (
        ("km_tensor_type", abi.TensorType),
        ("km_specialization", abi.Specialization),
        ("km_library", abi.Library),
    ):
        assertions.append(f"sizeof({name}) == {ctypes.sizeof(structure)}")
        for member, _ in structure._fields_:
            assertions.append(f"offsetof({name}, {member}) == {getattr(structure, member).offset}")
    lines = [
        '#include "kernelmill/pool.h"',
        *(f'_Static_assert({assertion}, "{assertion}");' for assertion in assertions),
    ]
    (tmp_path / "assertions.c").write_text("\n".join(lines))
    include = f"-I{resources.RUNTIME_DIRECTORY / 'include'}"
    command = [*toolchain.find_host_compiler(), "-fsyntax-only", include, tmp_path / "assertions.c"]
    assert toolchain.process.run_process(command) == ""


def test_processes_share_entries_and_upgrade_invalidates_them(tmp_path):
    directory = tmp_path / "a cache ü"
    processes = [start_python(AFFINE_GRID_PROGRAM, KERNELMILL_CACHE=directory) for _ in range(3)]
    assert [wait_for_process(process) for process in processes] == ["3.0"] * 3
    code = list_cache_entries(directory, "code")
    assert (len(list_cache_entries(directory, "libraries")), len(code)) == (
        1,
        2,
    )  # the kernel and the runtime

    release = tmp_path / "release"
    shutil.copytree(os.path.dirname(km.__file__), release / "kernelmill")
    for data in (resources.TEMPLATE_DIRECTORY, resources.RUNTIME_DIRECTORY):
        shutil.copytree(data, release / "kernelmill" / data.name, dirs_exist_ok=True)
    with (release / "kernelmill/templates/library/table.c.j2").open("a") as template:
        template.write("/* new */\n")
    assert (
        wait_for_process(
            start_python(AFFINE_GRID_PROGRAM, KERNELMILL_CACHE=directory, PYTHONPATH=release)
        )
        == "3.0"
    )
    assert len(list_cache_entries(directory, "libraries")) == 2
    assert len(set(list_cache_entries(directory, "code")) - set(code)) == 1


def test_kill_during_build_leaves_no_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELMILL_CACHE", str(tmp_path))
    program = """
        import os, signal
        from kernelmill.execution import cache

        def build_entry(directory):
            (directory / "file").write_text("half")
            os.kill(os.getpid(), signal.SIGKILL)

        cache.get_or_build_entry("code", "abc", build_entry)
    """
    with start_python(program) as process:
        assert process.wait() == -9
    assert list_cache_entries(tmp_path, "code")[0].endswith(".partial")
    directory = cache.get_or_build_entry(
        "code", "abc", lambda directory: (directory / "file").write_text("whole")
    )
    assert (directory / "file").read_text() == "whole"
    assert list_cache_entries(tmp_path, "code") == ["abc"]


def zero_second_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("name", ["file", cache.MANIFEST])
@pytest.mark.parametrize("corrupt_file", [zero_second_half, truncate_file, os.unlink])
def test_corrupt_entry_is_rebuilt_once(corrupt_file, name, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELMILL_CACHE", str(tmp_path))
    content, builds = b"kernel" * 100_000, []

    def build_entry(directory):
        builds.append((directory / "file").write_bytes(content))

    corrupt_file(cache.get_or_build_entry("code", "abc", build_entry) / name)
    for _ in range(2):
        assert (
            cache.get_or_build_entry("code", "abc", build_entry) / "file"
        ).read_bytes() == content
    assert len(builds) == 2
    assert list_cache_entries(tmp_path, "code") == ["abc"]


def test_model_runs_after_all_cached_files_are_corrupted(tmp_path):
    source, directory = tmp_path / "net.onnx", tmp_path / "cache"
    text = "(float[1, 9000] x) => (float[1, 9000] y) { y = Add(x, w) }"
    source.write_bytes(
        models.parse_model(text, w=np.arange(9000, dtype=np.float32)).SerializeToString()
    )
    program = """
        import sys, numpy as np, kernelmill
        print(kernelmill.compile(sys.argv[1])(np.ones((1, 9000), np.float32))[0, -1])
    """
    assert wait_for_process(start_python(program, source, KERNELMILL_CACHE=directory)) == "9000.0"
    for path in directory.glob("*/*/*"):
        if path.name != cache.MANIFEST:
            zero_second_half(path)
    assert wait_for_process(start_python(program, source, KERNELMILL_CACHE=directory)) == "9000.0"


def test_unused_entries_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELMILL_CACHE", str(tmp_path))
    expired_time = time.time() - cache.MAX_UNUSED_SECONDS - 60
    for directory in [cache.get_or_build_entry("code", key, os.listdir) for key in ("ab1", "ab2")]:
        os.utime(directory, (expired_time, expired_time))
    for key in ("ab2", "ab3"):
        cache.get_or_build_entry("code", key, os.listdir)
    assert list_cache_entries(tmp_path, "code") == ["ab2", "ab3"]


def test_unwritable_cache_error_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNELMILL_CACHE", str(tmp_path / "file"))
    with pytest.raises(km.Error, match=r"cannot write to the cache .*KERNELMILL_CACHE"):
        km.group_norm(create_random_tensor(1, 2, 977), 1, None, None)


@pytest.fixture
def restore_threads():
    original = km.get_num_threads()
    yield
    km.set_num_threads(original)


def test_concurrent_calls_are_bitwise_equal_for_any_thread_count(restore_threads):
    weight, inputs = (
        create_random_tensor(32, 32, 3, 3),
        [create_random_tensor(1, 32, 40, 40) for _ in range(4)],
    )
    km.set_num_threads(1)
    expected = [km.conv2d(x, weight) for x in inputs]
    assert_within_bound(expected[0], torch.conv2d(inputs[0].double(), weight.double()))
    km.set_num_threads(3)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: km.conv2d(x, weight), inputs * 20))
    assert all(map(torch.equal, results, expected * 20))


def test_the_gil_is_released():
    km.conv2d(*create_conv_case()[:3], padding=1)
    assert not native._load_runtime().km_run._flags_ & ctypes._FUNCFLAG_PYTHONAPI


def test_a_forked_worker_does_not_hang():
    program = """
        import multiprocessing, threading
        import numpy as np, kernelmill

        def work(_):
            x, weight = np.ones((1, 32, 40, 40), np.float32), np.ones((32, 32, 3, 3), np.float32)
            return round(kernelmill.conv2d(x, weight).max())

        work(0)
        busy = threading.Thread(target=lambda: list(map(work, range(300))))
        busy.start()
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(kernelmill.get_num_threads(), pool.map_async(work, range(3)).get(60))
    """
    assert wait_for_process(start_python(program, KERNELMILL_NUM_THREADS=3)) == "3 [288, 288, 288]"


@pytest.mark.parametrize("module", ["kernelmill.execution.build", "kernelmill.transforms.pipeline"])
def test_fork_during_first_call_does_not_deadlock(module, tmp_path):
    """The first module is imported before the cache entry is locked, and the second after."""
    program = """
        import os, signal, sys, threading, time
        import numpy as np, kernelmill

        def compute_grid():
            return kernelmill.affine_grid(np.ones((1, 2, 3), np.float32), (1, 1, 2, 2), True).max()

        def delay_import(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith(path):
                importing.set()
                time.sleep(0.2)

        importing, path = threading.Event(), sys.argv[1].replace(".", os.sep) + ".py"
        sys.addaudithook(delay_import)
        threading.Thread(target=compute_grid).start()
        assert importing.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(compute_grid()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    with start_python(program, module, KERNELMILL_CACHE=tmp_path) as process:
        assert process.communicate(timeout=120) == ("3\n", "")


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_unused_thread_pools_are_stopped():
    program = """
        import os
        import numpy as np, kernelmill

        initial_count = len(os.listdir("/proc/self/task"))
        for thread_count in [*range(20, 1, -1), 3]:
            kernelmill.set_num_threads(thread_count)
            grid = kernelmill.affine_grid(np.ones((1, 2, 3), np.float32), (1, 1, 2, 2), True)
            assert grid.max() == 3
        print(len(os.listdir("/proc/self/task")) - initial_count)
    """
    assert int(wait_for_process(start_python(program))) == 1 + 2 + 3 + 4
