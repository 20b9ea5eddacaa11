"""Selects the toolchain for a library's targets, and lists the packages that it requires."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmill.errors import Error
from kernelmill.resources import RUNTIME_DIRECTORY
from kernelmill.targets import host_cpu
from kernelmill.targets.target import Target

HOST_ARCHITECTURE = host_cpu.get_architecture()


@dataclass(frozen=True)
class Platform:
    """A toolchain. Without `toolchain_file`, it is the host compiler."""

    toolchain_file: Path | None = None
    compilers: Mapping[str, str] = field(default_factory=dict)  # executable to Debian package
    libc_package: str = ""

    @property
    def packages(self) -> str:
        return " ".join([*self.compilers.values(), self.libc_package])


HOST_PLATFORM = Platform()


def _create_cross_platform(name: str, compilers: Mapping[str, str], libc_package: str) -> Platform:
    return Platform(RUNTIME_DIRECTORY / "toolchains" / f"{name}.cmake", compilers, libc_package)


CROSS_PLATFORMS = {
    "aarch64": _create_cross_platform(
        "neon", {"aarch64-linux-gnu-gcc": "gcc-aarch64-linux-gnu"}, "libc6-dev-arm64-cross"
    ),
    "riscv64": _create_cross_platform(
        "rvv",
        {"clang-19": "clang-19", "riscv64-linux-gnu-gcc": "gcc-riscv64-linux-gnu"},
        "libc6-dev-riscv64-cross",
    ),
    **{
        name: _create_cross_platform(
            name, {"arm-none-eabi-gcc": "gcc-arm-none-eabi"}, "picolibc-arm-none-eabi"
        )
        for name in ("cortex-m4", "cortex-m7", "cortex-m55")
    },
}


def get_platform(targets: Sequence[Target], toolchain: Path | None = None) -> Platform:
    """`toolchain`, the user's own CMake toolchain file, overrides the built-in ones."""
    if toolchain:
        if not toolchain.is_file():
            raise Error(f"{toolchain}: no such toolchain file")
        return Platform(toolchain.resolve())
    for target in targets:
        if target.architecture in ("any", HOST_ARCHITECTURE):
            continue
        if target.architecture not in CROSS_PLATFORMS:
            raise Error(f"target {target.name} needs a CMake toolchain file on this machine")
        return CROSS_PLATFORMS[target.architecture]
    return HOST_PLATFORM
