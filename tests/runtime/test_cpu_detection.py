"""`native` and the runtime select a target that can run, on simulated machines."""

from types import SimpleNamespace

import pytest

from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets import host_cpu
from kernelmill.targets.target import TARGETS, get_native_target
from support.libraries import ROOT, run_command

SIMULATIONS = ROOT / "tests/c/simulated"
AVX512 = TARGETS["avx512"].features
HWPROBE_V = 1 << 2


@pytest.fixture
def simulate_host(monkeypatch):
    def simulate(machine, features, bits=64, system="linux", release="6.6.0", hwprobe_value=None):
        def call_hwprobe(number, key_and_value, *_):
            assert (number.value, key_and_value[0]) == (258, 4)
            key_and_value[1] = hwprobe_value or 0
            return -1 if hwprobe_value is None else 0

        platform = SimpleNamespace(machine=lambda: machine, release=lambda: release)
        monkeypatch.setattr(host_cpu, "platform", platform)
        sys = SimpleNamespace(platform=system, maxsize=2 ** (bits - 1) - 1)
        monkeypatch.setattr(host_cpu, "sys", sys)
        monkeypatch.setattr(host_cpu, "__cpu_features__", dict.fromkeys(features, True))
        monkeypatch.setattr("ctypes.CDLL", lambda _: SimpleNamespace(syscall=call_hwprobe))

    for name in ("get_architecture", "get_features"):
        monkeypatch.setattr(host_cpu, name, getattr(host_cpu, name).__wrapped__)  # uncached
    return simulate


@pytest.mark.parametrize(
    ("machine", "features", "details", "expected"),
    [
        ("aarch64", ["ASIMD"], {}, "neon"),
        ("arm64", ["ASIMD"], {"system": "darwin", "release": "20.1.0"}, "neon"),
        ("armv7l", ["ASIMD"], {"bits": 32}, "portable"),
        ("aarch64", ["ASIMD"], {"bits": 32}, "portable"),
        ("x86_64", AVX512, {"bits": 32}, "portable"),
        ("AMD64", AVX512, {"system": "win32", "release": "10"}, "avx512"),
        ("x86_64", AVX512, {"system": "darwin", "release": "21.2.0"}, "avx2"),
        ("x86_64", AVX512, {"system": "darwin", "release": "21.3.0"}, "avx512"),
        ("riscv64", ["RVV"], {}, "portable"),
        ("riscv64", ["RVV"], {"hwprobe_value": 3}, "portable"),
        ("riscv64", ["RVV"], {"hwprobe_value": 3 | HWPROBE_V}, "rvv"),
    ],
)
def test_native_target(simulate_host, machine, features, details, expected):
    simulate_host(machine, features, **details)
    assert get_native_target().name == expected


def compile_simulation(compiler, name, directory, *flags):
    sources = SIMULATIONS / f"{name}.c", RUNTIME_DIRECTORY / "src/cpu.c"
    flags = "-O2", "-Wall", "-Wextra", "-Werror", f"-I{RUNTIME_DIRECTORY / 'include'}", *flags
    run_command(compiler, *flags, *sources, "-o", directory / name)
    return directory / name


@pytest.mark.skipif(host_cpu.get_architecture() != "x86_64", reason="compiles for x86-64")
def test_runtime_on_darwin_with_lazy_avx512_state(tmp_path):
    """Haswell's XCR0 lacks the AVX-512 state, as that of a new thread on Darwin does."""
    program = compile_simulation("gcc", "darwin", tmp_path, "-D__APPLE__", f"-I{SIMULATIONS}")
    for release, has_avx512, expected in (
        ("21.3.0", 1, "avx512"),
        ("22.1.0", 1, "avx512"),
        ("21.2.0", 1, "avx2"),
        ("22.1.0", 0, "avx2"),
    ):
        stdout = run_command("qemu-x86_64", "-cpu", "Haswell", program, release, has_avx512)
        assert stdout.splitlines()[-1] == expected


def test_runtime_rejects_rvv_0_7_1(tmp_path):
    flags = "-static", "-Wl,--wrap=getauxval"
    program = compile_simulation("riscv64-linux-gnu-gcc", "rvv_draft", tmp_path, *flags)
    assert run_command("qemu-riscv64", "-cpu", "rv64,v=false", program) == "rvv: 0, emulated: 1\n"
    ratified = "rv64,v=true,vext_spec=v1.0"
    assert run_command("qemu-riscv64", "-cpu", ratified, program) == "rvv: 1, emulated: 0\n"
