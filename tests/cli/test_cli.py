"""End-to-end tests of the commands."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import typer

from kernelmill.cli.commands import app
from kernelmill.execution import harness
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets.target import get_native_target
from kernelmill.toolchain.process import run_process
from support import models
from support.command import EXAMPLES, ROOT, run_cli

SPEC = """
[[kernel]]
name = "[bold]norm\\u001b[2J"
operator = "group_norm"
input = ["N", 8, 5, 5]
groups = 2
"""
MODEL = "(float[n, 4, 6, 6] x) => (float[n, 4, 4, 4] y) { c = Conv(x, w)\n y = Relu(c) }"
CNN = EXAMPLES / "cortex_m" / "shapes.onnx"


@pytest.fixture
def spec(tmp_path):
    path = tmp_path / "my spec é.toml"
    path.write_text(SPEC)
    return path


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "net.onnx"
    path.write_bytes(models.parse_model(MODEL, w=(4, 4, 3, 3)).SerializeToString())
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def remove_from_path(program, tmp_path, monkeypatch):
    """Sets PATH to a directory that links to everything in /usr/bin except `program`."""
    directory = tmp_path / "bin"
    directory.mkdir()
    for entry in os.scandir("/usr/bin"):
        if entry.name != program:
            (directory / entry.name).symlink_to(entry.path)
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.delenv("CC", raising=False)


def test_help_does_not_import_the_generator():
    imports = run_process([sys.executable, "-X", "importtime", "-m", "kernelmill", "--help"])
    assert "generate" in imports
    assert not re.search(r"\| +(jinja2|onnx|pydantic|kernelmill.transforms)$", imports, re.M)


def test_manual_documents_every_command_and_option():
    manual = (ROOT / "docs/cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"`kernelmill {name} SOURCE" in manual
        flags = [flag for option in command.params for flag in option.opts if flag[0] == "-"]
        assert [flag for flag in flags if f"`{flag}`" not in manual] == []


def test_generate_takes_every_option(model, tmp_path):
    options = ["--name", "My Net", "--dim", "n=1,2", "--storage", "F16", "--weights", "file"]
    targets = ["--target", "portable", "--target", "NEON"]
    result = run_cli("generate", model, "-o", tmp_path / "out", *options, *targets)
    assert "my_net, 4 specialization" in result.out
    assert {path.name for path in (tmp_path / "out/kernels").iterdir()} == {"portable", "neon"}
    assert (tmp_path / "out/weights/my_net.weights").is_file()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--dim", "n"], "--dim: expected a name and integers"),
        (["--dim", "n=1", "--dim", "n=2"], "given twice"),
        (["--dim", "n=1", "--target", "avx3"], "target: expected one of native, avx512"),
        (["--dim", "n=1", "-t", "avx2", "-t", "neon"], "for different processors"),
        (["--dim", "n=1", "--ram-budget", "lots"], "--ram-budget: expected bytes"),
        (["--dim", "n=1", "--toolchain", "absent.cmake"], "no such toolchain file"),
        ([], "--dim"),
    ],
)
def test_invalid_option_is_reported_and_nothing_is_written(arguments, cause, model, tmp_path):
    assert cause in run_cli("build", model, "-o", tmp_path / "out", *arguments, status=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["absent.toml", "absent.onnx", "notes.txt", "."])
def test_invalid_source_error_names_the_path(name, tmp_path):
    source = tmp_path / name
    assert str(source) in run_cli("generate", source, "-o", tmp_path / "out", status=1).err


@pytest.mark.parametrize("option", [["--storage", "f16"], ["--dim", "N=1"]])
def test_spec_rejects_model_options(option, spec):
    assert "only an ONNX model" in run_cli("verify", spec, *option, status=1).err


def test_invalid_source_does_not_modify_the_output_directory(spec, tmp_path):
    directory = tmp_path / "out"
    run_cli("generate", spec, "-o", directory)
    original = read_files(directory)
    spec.write_text(SPEC.replace("groups = 2", "groups = 3"))
    message = run_cli("build", spec, "-o", directory, status=1).err
    assert spec.name in message and "groups" in message
    assert read_files(directory) == original


def test_failed_build_preserves_previous_header_and_archive(spec, tmp_path, monkeypatch):
    def read_output_files():
        return {p: data for p, data in read_files(directory).items() if ".kernelmill" not in str(p)}

    directory = tmp_path / "out"
    arguments = ["build", spec, "-o", directory, "--target", "cortex-m4", "--name"]
    run_cli(*arguments, "first")
    original = read_output_files()
    with monkeypatch.context() as patch:
        patch.setenv("CFLAGS", "-Dkm_plan=")
        assert "cmake failed" in run_cli(*arguments, "second", status=1).err
        run_cli("build", spec, "-o", tmp_path / "new", status=1)
    assert read_output_files() == original and not (tmp_path / "new").exists()

    (directory / "lib/libsecond.a").write_text("mine")
    assert "will not overwrite lib/libsecond.a" in run_cli(*arguments, "second", status=1).err
    (directory / "lib/libsecond.a").unlink()
    run_cli(*arguments, "second")
    assert {path.stem for path in directory.glob("lib/*")} == {"libsecond", "libkernelmill_runtime"}


def test_a_build_keeps_large_weights_only_in_their_file_and_the_archive(tmp_path):
    source, directory = tmp_path / "net.onnx", tmp_path / "out"
    text = "(float[1, 2000000] x) => (float[1, 2000000] y) { y = Add(x, w) }"
    for value in (1.5, 1.5, 2.5):
        weights = np.full(2_000_000, value, np.float32)
        source.write_bytes(models.parse_model(text, w=weights).SerializeToString())
        run_cli("build", source, "-o", directory, "--target", "portable")
        large_files = {
            p.name: data for p, data in read_files(directory).items() if len(data) > weights.nbytes
        }
        assert sum(map(len, read_files(directory).values())) < 2.5 * weights.nbytes
        assert large_files.keys() == {"net.weights", "libnet.a"}
        assert all(weights.tobytes() in data for data in large_files.values())


def test_ram_budget_error_reports_a_feasible_minimum(tmp_path):
    arguments = ["generate", CNN, "-o", tmp_path, "--target", "cortex-m4", "--ram-budget"]
    error_message = run_cli(*arguments, "1K", status=1).err
    min_bytes = re.search(r"in 1024 bytes.*the minimum is (\d+) bytes", error_message)[1]
    run_cli(*arguments, min_bytes)
    arena = re.search(r"ARENA_BYTES (\d+)", (tmp_path / "include/shapes.h").read_text())[1]
    assert int(arena) <= int(min_bytes)


def test_build_prints_memory_and_follows_a_change_of_toolchain(spec, tmp_path):
    directory = tmp_path / "out put é"
    toolchain_file = tmp_path / "own.cmake"
    toolchain_file.write_text(
        f'include("{RUNTIME_DIRECTORY}/toolchains/cortex-m4.cmake")\n'
        'string(REPLACE "=hard" "=softfp" CMAKE_C_FLAGS_INIT "${CMAKE_C_FLAGS_INIT}")\n'
    )
    for toolchain, passes_floats_in_registers in (
        ([], True),
        (["--toolchain", toolchain_file], False),
    ):
        out = run_cli(
            "build", spec, "-o", directory, "-t", "cortex-m4", "--name", "n", *toolchain
        ).out
        assert re.search(r"flash +RAM\n.*libn\.a +[1-9][\d,]+ +0\n", out, re.S)
        assert re.search(r"stack +0 +2,048", out)
        attributes = run_process(["readelf", "-A", directory / "lib/libn.a"])
        assert ("Tag_ABI_VFP_args: VFP registers" in attributes) == passes_floats_in_registers


def test_verify_runs_default_batch_sizes_and_escapes_names(spec):
    out = run_cli("verify", spec).out
    assert re.findall(r"N=(\d+)", out) == ["1", "3", "37"]
    assert r"[bold]norm\x1b[2J" in out and "\x1b" not in out
    assert f"{get_native_target().name}: 3 of 3 passed, on this processor" in out


def test_model_names_are_escaped_in_c_and_cmake(tmp_path, monkeypatch):
    text = '*/ #error "??/\n\\ ${X};%s\0 ядро'
    model = models.parse_model(MODEL, w=(4, 4, 3, 3))
    convolution, relu = model.graph.node
    convolution.name = relu.name = text
    convolution.input[0] = model.graph.input[0].name = text
    convolution.input[1] = model.graph.initializer[0].name = f"{text} w"
    relu.output[0] = model.graph.output[0].name = f"{text}/*"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n */"
    source = tmp_path / '-a "b" ${c};#\\ 核.onnx'
    source.write_bytes(model.SerializeToString())
    monkeypatch.setenv("CFLAGS", "-Wall -Wextra -Werror")
    run_cli("build", source, "-o", tmp_path / "out", "--dim", "n */=1", "--weights", "linked")
    assert "a_b_c_run" in run_process(["nm", tmp_path / "out/lib/liba_b_c.a"])


def test_verify_accepts_16_bit_storage(model):
    assert "2 of 2 passed" in run_cli("verify", model, "--dim", "n=1,2", "--storage", "bf16").out


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("y[5] += 0.01f;", "outside the accuracy bound"),
        ("y[-1] = 0;", "a byte outside a buffer was written"),
        ("((float *)call->tensors[0])[0] = 7;", "input was changed"),
        ("y[0] += 1e-6f * (float)call->threads.count;", "depends on the threads"),
        ("__builtin_trap(); (void)y;", "harness failed"),
    ],
)
def test_verify_detects_a_corrupt_kernel(statement, message, spec, monkeypatch):
    def generate_corrupt_files(*arguments, library_files=harness.generate_library_files):
        files = library_files(*arguments)
        (name,) = (name for name in files if name.endswith("_programs.c"))
        body, _, rest = files[name].rpartition("}")
        return files | {name: f"{body} float *y = call->tensors[3]; {statement} }}{rest}"}

    monkeypatch.setattr(harness, "generate_library_files", generate_corrupt_files)
    result = run_cli("verify", spec, "--batch", 1, "--target", "portable", status=1)
    assert message in result.err and "0 of 1 passed" in result.out


@pytest.mark.parametrize(
    ("target", "program", "package"),
    [
        ("cortex-m55", "arm-none-eabi-gcc", "gcc-arm-none-eabi picolibc-arm-none-eabi"),
        ("rvv", "clang-19", "clang-19 gcc-riscv64-linux-gnu"),
        ("cortex-m4", "qemu-system-arm", "qemu-system-arm"),
        ("native", "cc", "build-essential"),
        ("native", "cmake", "cmake"),
    ],
)
def test_a_missing_tool_skips_the_target_and_names_its_package(
    target, program, package, spec, tmp_path, monkeypatch
):
    remove_from_path(program, tmp_path, monkeypatch)
    out = run_cli("verify", spec, "--target", target, status=3).out
    assert "skipped" in out and f"apt-get install {package}" in out and "passed" not in out


def test_bench_lists_each_layer_with_its_roofline_efficiency():
    out = run_cli("bench", CNN, "--threads", 2).out
    assert len(re.findall(r"^  \S.* [um]s +\d+% +(FMA peak|copy)$", out, re.M)) >= 5
    assert re.search(r"FMA peak \d+ GFLOP/s on 2", out)


def test_bench_counts_instructions_on_a_cortex_m():
    out = run_cli("bench", CNN, "--target", "cortex-m4").out
    *layers, total = (int(n.replace(",", "")) for n in re.findall(r" ([\d,]+)$", out, re.M))
    multiply_adds = 9 * (8 * 12**2 + 8 * 16 * 6**2 + 16 * 16 * 3**2)
    assert multiply_adds < total < 4 * multiply_adds
    assert sum(layers) == pytest.approx(total, rel=0.02)


def test_bench_and_tune_reject_emulated_targets(spec):
    foreign_target = "rvv" if get_native_target().name == "neon" else "neon"
    assert (
        "emulated timings are not valid"
        in run_cli("bench", spec, "-t", foreign_target, status=1).err
    )
    assert (
        f"cannot run {foreign_target}" in run_cli("tune", spec, "-t", foreign_target, status=1).err
    )


def test_tune_writes_a_record_that_the_next_command_reads(model):
    run_cli("tune", model, "--dim", "n=1")
    (record,) = model.parent.glob("*.json")
    run_cli("generate", model, "--dim", "n=1", "-o", model.parent / "out")
    record.write_text("{")
    assert record.name in run_cli("verify", model, "--dim", "n=1", status=1).err


def test_report_writes_html_and_does_not_overwrite_the_source(tmp_path):
    source = shutil.copy(CNN, tmp_path)
    run_cli("report", source, "-o", tmp_path / "pages/cnn.html")
    assert "<html" in (tmp_path / "pages/cnn.html").read_text()
    assert ".html" in run_cli("report", source, "-o", source, status=1).err


def test_ctrl_c_leaves_no_traceback_and_no_temporary_files(spec, tmp_path):
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()
    child = subprocess.Popen(
        [sys.executable, "-m", "kernelmill", "verify", spec],
        env={**os.environ, "TMPDIR": str(temporary_directory)},
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while child.poll() is None and not list(temporary_directory.glob("kernelmill-*/*/Makefile")):
        time.sleep(0.01)
    os.killpg(child.pid, signal.SIGINT)
    assert child.communicate()[1].strip() == b""
    assert child.returncode == 130
    assert not list(temporary_directory.glob("kernelmill-*"))
