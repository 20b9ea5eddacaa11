"""`kernelmill.compile`: an ONNX model or a spec as a Python callable."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

from kernelmill.api.array_descriptors import ArrayDescriptor, DenseArraySpec, Tensor
from kernelmill.api.compiled_function import Descriptors, NativeFunction, Runner, Settings
from kernelmill.api.operator_calls import validate_algorithm
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.execution import native
from kernelmill.execution.forking import defer_forks
from kernelmill.execution.threads import validate_thread_count
from kernelmill.ir.tensor import DType, TensorType
from kernelmill.options import Options

_MAX_LISTED_ALTERNATIVES = 5  # in an error message


@defer_forks()
def compile(
    source: str | PathLike[str],
    *,
    target: str | Sequence[str] = "native",
    threads: int | None = None,
    dims: Mapping[str, int | Sequence[int]] | None = None,
    storage: str | None = None,
    algorithm: str | None = None,
) -> "Compiled":
    """Generates, compiles and loads an `.onnx` model or a `.toml` spec, through the cache.

    `dims` gives each symbolic dimension of a model its value or values. `storage`, "f16" or
    "bf16", is the type of its weights and inner activations. `algorithm`, such as "direct", is
    used for every convolution that it supports.
    """
    from kernelmill.execution import build  # lazy, to keep `import kernelmill` fast

    if not isinstance(source, str | PathLike):
        raise create_mismatch_error(
            "source", "the path of a .toml spec or an .onnx model", type(source).__name__
        )
    targets: Sequence[Any] = target if isinstance(target, tuple | list) else [target]
    if not targets or not all(isinstance(name, str) for name in targets):
        raise create_mismatch_error("target", "a target's name, or several", repr(target))
    if storage not in (None, *map(str, DType)):
        raise create_mismatch_error(
            "storage", f"one of {', '.join(map(str, DType))}", repr(storage)
        )
    threads = None if threads is None else validate_thread_count("threads", threads)
    options = Options(DType(storage) if storage else None, algorithm=validate_algorithm(algorithm))
    directory = build.build_source(Path(source), targets, _normalize_dims(dims), options)
    return _load_compiled(directory, threads)


def _normalize_dims(dims: object) -> dict[str, tuple[int, ...]]:
    if isinstance(dims := {} if dims is None else dims, Mapping):
        lists = {
            name: values if isinstance(values, Sequence) else [values]
            for name, values in dims.items()
        }
        if all(
            values and all(isinstance(n, Integral) for n in values) for values in lists.values()
        ):
            return {str(name): tuple(map(int, values)) for name, values in lists.items()}
    raise create_mismatch_error("dims", 'integers by name, as in {"batch": [1, 4]}', repr(dims))


@dataclass(frozen=True)
class Match:
    specialization: native.Specialization
    batch: int
    inputs: Sequence[DenseArraySpec]
    outputs: Sequence[DenseArraySpec]


class Compiled(NativeFunction[Match]):
    """Call it with the inputs in order. Their shapes and dtypes select one of its kernels.

    It is thread-safe, and its pickle contains the sources and weights that another machine needs.
    """

    def __init__(
        self, kernels: Sequence[native.Specialization], sources: bytes, threads: int | None
    ) -> None:
        longest = max((_get_parameters(kernel, is_output=False) for kernel in kernels), key=len)
        super().__init__(
            kernels[0].name, [parameter.name for parameter in longest], f"compiled {uuid4()}"
        )
        self._kernels, self._sources, self._threads = kernels, sources, threads

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not 0 < len(inputs) <= len(self.tensor_names):
            raise create_mismatch_error(
                "inputs", f"{len(self.tensor_names)} ({', '.join(self.tensor_names)})", len(inputs)
            )
        outputs = self.apply(inputs + (None,) * (len(self.tensor_names) - len(inputs)))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __getitem__(self, key: str | int) -> "Compiled":
        """Selects the kernels of a spec by name, or one kernel by index."""
        kernels = [kernel for i, kernel in enumerate(self._kernels) if key in (i, kernel.name)]
        if not kernels:
            names = ", ".join(dict.fromkeys(repr(kernel.name) for kernel in self._kernels))
            raise create_mismatch_error(
                "kernel", f"an index below {len(self)}, or one of {names}", repr(key)
            )
        return Compiled(kernels, self._sources, self._threads)

    def __len__(self) -> int:
        return len(self._kernels)

    def __iter__(self) -> Iterator["Compiled"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return "\n".join(map(_format_signature, self._kernels))

    def __reduce__(self) -> tuple[Any, ...]:
        constants = self._kernels[0].library.constants.array.tobytes()
        all_kernels = self._kernels[0].library.select_specializations()
        selected = {kernel.index for kernel in self._kernels}
        indices = [i for i, kernel in enumerate(all_kernels) if kernel.index in selected]
        return _restore, (self._sources, constants, self._threads, indices)

    def resolve_call(self, descriptors: Descriptors, settings: Settings) -> Match:
        present = [descriptor for descriptor in descriptors if descriptor]
        attempts = [_match_inputs(kernel, present) for kernel in self._kernels]
        matches = [attempt for attempt in attempts if isinstance(attempt, Match)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            names = ", ".join(
                repr(match.specialization.name) for match in matches[:_MAX_LISTED_ALTERNATIVES]
            )
            raise Error(
                f"inputs: expected one matching kernel, got {len(matches)} ({names}); "
                "select one by name or index, as in compiled[0](...)"
            )
        raise Error(
            "\nor ".join(list(dict.fromkeys(map(str, attempts)))[:_MAX_LISTED_ALTERNATIVES])
        )

    def create_runner(self, signature: Match) -> Runner:
        return signature.specialization.create_plan(signature.batch, self._threads).run


def _get_parameters(kernel: native.Specialization, is_output: bool) -> list[native.Parameter]:
    return [tensor for tensor in kernel.tensors if tensor and tensor.is_output == is_output]


def _format_array_type(type: TensorType) -> str:
    """Formats the dtype and storage shape that the caller's array must have."""
    extents = ["N" if type.batched and i == 0 else n for i, n in enumerate(type.storage_shape)]
    return f"{type.dtype.numpy}[{', '.join(map(str, extents))}]"


def _format_signature(kernel: native.Specialization) -> str:
    inputs, outputs = (
        ", ".join(
            f"{parameter.name}: {_format_array_type(parameter.type)}"
            for parameter in _get_parameters(kernel, is_output)
        )
        for is_output in (False, True)
    )
    return f"{kernel.name}({inputs}) -> {outputs}"


def _match_inputs(
    kernel: native.Specialization, descriptors: Sequence[ArrayDescriptor]
) -> Match | Error:
    inputs = _get_parameters(kernel, is_output=False)
    if len(inputs) != len(descriptors):
        return create_mismatch_error(
            "inputs",
            f"{len(inputs)} ({', '.join(parameter.name for parameter in inputs)})",
            len(descriptors),
        )
    batch = max((1, *descriptors[0].shape[:1])) if inputs[0].type.batched else 1

    def create_spec(type: TensorType) -> DenseArraySpec:
        spec = DenseArraySpec(type.storage_shape, type.dtype.numpy)
        return replace(spec, shape=(batch, *spec.shape[1:])) if type.batched else spec

    for parameter, descriptor in zip(inputs, descriptors, strict=True):
        if descriptor.get_dense_spec() != create_spec(parameter.type):
            actual = f"{descriptor.numpy_dtype}{list(descriptor.shape)}"
            return create_mismatch_error(parameter.name, _format_array_type(parameter.type), actual)
    outputs = [create_spec(parameter.type) for parameter in _get_parameters(kernel, is_output=True)]
    return Match(
        kernel, batch, [descriptor.get_dense_spec() for descriptor in descriptors], outputs
    )


def _load_compiled(directory: Path, threads: int | None, indices: Sequence[int] = ()) -> Compiled:
    # A separate workspace, so that the model's arena is freed with the model.
    kernels = native.Library(directory, native.Workspace()).select_specializations()
    kernels = [kernels[index] for index in indices] or kernels
    return Compiled(kernels, (directory / native.SOURCES_FILE).read_bytes(), threads)


@defer_forks()
def _restore(
    sources: bytes, constants: bytes, threads: int | None, indices: Sequence[int]
) -> Compiled:
    """Stored pickles refer to this function by name."""
    from kernelmill.execution import build

    return _load_compiled(build.restore_library(sources, constants), threads, indices)
