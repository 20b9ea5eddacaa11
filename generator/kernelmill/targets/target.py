"""The target descriptions: one for each instruction set."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.tensor import Layout
from kernelmill.targets import host_cpu

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str  # targets of one architecture can share a library; "any" can join all
    header: str  # in runtime/include/kernelmill/simd
    flags: tuple[str, ...]  # for the kernels alone; the toolchain file has those of the processor
    vector_length: int
    register_count: int  # vector registers
    splat_registers: int  # how many of them an FMA's scalar operand takes
    fmas_per_cycle: float  # vector FMAs, for one core
    loads_per_cycle: float
    fma_latency: int
    l1_bytes: int  # data caches, for one core; 0 where there is none
    l2_bytes: int
    l3_bytes: int
    stack_bytes: int  # bounds one run in an optimised build, on each thread
    cpu: str = "KM_CPU_ANY"  # what the runtime checks before it selects this target
    features: tuple[str, ...] = ()  # the same, as NumPy names them
    layout: Layout = Layout.BLOCKED  # of the activations inside a model
    is_hosted: bool = True  # has an operating system: threads, files and plenty of memory
    pointer_bits: int = 64
    has_memory_broadcast: bool = False  # an FMA can load its scalar operand itself
    has_two_source_shuffle: bool = False  # one instruction selects any lanes of two vectors

    @property
    def alignment(self) -> int:
        """Of buffers: a cache line, on hosted targets."""
        return 64 if self.is_hosted else 8

    @property
    def is_runnable_on_host(self) -> bool:
        """Whether this machine's processor and operating system can run the target's code."""
        if not self.features:
            return self.is_hosted
        is_host_architecture = self.architecture == host_cpu.get_architecture()
        return is_host_architecture and host_cpu.get_features().issuperset(self.features)


_AVX2 = Target(
    "avx2",
    "x86_64",
    "avx2.h",
    ("-mavx2", "-mfma", "-mf16c"),
    vector_length=8,
    register_count=16,
    splat_registers=1,
    fmas_per_cycle=2,
    loads_per_cycle=2,
    fma_latency=4,
    l1_bytes=32 * KIB,
    l2_bytes=512 * KIB,
    l3_bytes=16384 * KIB,
    stack_bytes=32 * KIB,
    cpu="KM_CPU_AVX2",
    features=("AVX2", "FMA3", "F16C"),
)

_AVX512 = replace(
    _AVX2,
    name="avx512",
    header="avx512.h",
    flags=(*_AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    vector_length=16,
    register_count=32,
    l2_bytes=1024 * KIB,
    has_memory_broadcast=True,
    has_two_source_shuffle=True,
    cpu="KM_CPU_AVX512",
    features=(*_AVX2.features, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL"),
)

# Compilers load several scalars ahead of the FMAs that take them by lane.
_NEON = Target(
    "neon",
    "aarch64",
    "neon.h",
    (),
    vector_length=4,
    register_count=32,
    splat_registers=4,
    fmas_per_cycle=2,
    loads_per_cycle=2,
    fma_latency=4,
    l1_bytes=64 * KIB,
    l2_bytes=512 * KIB,
    l3_bytes=4096 * KIB,
    stack_bytes=32 * KIB,
    cpu="KM_CPU_NEON",
    features=("ASIMD",),
)

# A vector is a group of two registers of the minimum length that the V extension allows.
# Of the 16 groups, clang needs two for itself.
_RVV = Target(
    "rvv",
    "riscv64",
    "rvv.h",
    ("-march=rv64gcv", "-fno-math-errno"),
    vector_length=8,
    register_count=14,
    splat_registers=0,
    fmas_per_cycle=1,
    loads_per_cycle=1,
    fma_latency=4,
    l1_bytes=32 * KIB,
    l2_bytes=512 * KIB,
    l3_bytes=0,
    stack_bytes=32 * KIB,
    cpu="KM_CPU_RVV",
    features=("RVV",),
)

_CORTEX_M4 = Target(
    "cortex-m4",
    "cortex-m4",
    "cortex_m.h",
    ("-fno-math-errno",),
    vector_length=1,
    register_count=32,
    splat_registers=1,
    fmas_per_cycle=0.5,
    loads_per_cycle=0.5,
    fma_latency=1,
    l1_bytes=0,
    l2_bytes=0,
    l3_bytes=0,
    stack_bytes=2 * KIB,
    layout=Layout.CHANNELS_LAST,
    is_hosted=False,
    pointer_bits=32,
)

_CORTEX_M7 = replace(
    _CORTEX_M4,
    name="cortex-m7",
    architecture="cortex-m7",
    fmas_per_cycle=1,
    loads_per_cycle=1,
    fma_latency=3,
)

# Helium's FMA takes its scalar from a general register.
_CORTEX_M55 = replace(
    _CORTEX_M4,
    name="cortex-m55",
    architecture="cortex-m55",
    header="helium.h",
    vector_length=4,
    register_count=8,
    splat_registers=0,
    stack_bytes=4 * KIB,
)

_PORTABLE = replace(
    _AVX2,
    name="portable",
    architecture="any",
    header="portable.h",
    flags=(),
    vector_length=1,
    splat_registers=2,  # one more for the product, where it is not fused
    cpu="KM_CPU_ANY",
    features=(),
)

# In order of preference.
TARGETS = {
    target.name: target
    for target in (_AVX512, _AVX2, _NEON, _RVV, _CORTEX_M55, _CORTEX_M7, _CORTEX_M4, _PORTABLE)
}
NATIVE = "native"

# Runs avx512's schedules on generic vectors, as no emulator has its instructions.
AVX512_EMULATED = replace(
    _AVX512, header="avx512_emulated.h", flags=("-Wno-psabi",), cpu="KM_CPU_ANY", features=()
)


def get_native_target() -> Target:
    """The best target that this machine runs."""
    return next(target for target in TARGETS.values() if target.is_runnable_on_host)


def get_target(name: str) -> Target:
    key = str(name).strip().lower().replace("_", "-")
    if key == NATIVE:
        return get_native_target()
    if key not in TARGETS:
        raise create_mismatch_error("target", f"one of {', '.join([NATIVE, *TARGETS])}", repr(name))
    return TARGETS[key]


def get_targets(names: Iterable[str] = ()) -> tuple[Target, ...]:
    """In order of preference, and each once. No name means `native`."""
    requested = {get_target(name) for name in names} or {get_native_target()}
    return tuple(target for target in TARGETS.values() if target in requested)


def get_library_targets(names: Iterable[str] = ()) -> tuple[Target, ...]:
    """The targets of one library."""
    targets = get_targets(names)
    if len({target.architecture for target in targets} - {"any"}) > 1:
        listed = ", ".join(target.name for target in targets)
        raise Error(f"targets {listed} are for different processors: make a library for each")
    return targets
