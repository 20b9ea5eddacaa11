"""The call path from arrays to a kernel, shared by functions, `Prepared` and `Compiled`."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from kernelmill.api import ndarrays
from kernelmill.api.array_descriptors import (
    Allocator,
    ArrayBackend,
    ArrayDescriptor,
    DenseArraySpec,
    Tensor,
)
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.execution.forking import defer_forks

Descriptors = Sequence[ArrayDescriptor | None]
Tensors = tuple[Tensor, ...]
Settings = tuple[Any, ...]
Results = list[Tensor]
Runner = Callable[[list[int]], None]  # takes the addresses of the inputs, then of the outputs

MAX_BINDINGS = 4096  # bounds the cache: each mHC token count adds a binding

FUNCTION_REGISTRY: "WeakValueDictionary[str, CompiledFunction]" = WeakValueDictionary()


@cache
@defer_forks()
def _import_pytorch_backend() -> ArrayBackend:
    from kernelmill.api import pytorch

    return pytorch


def get_array_backend(name: str, tensor: Tensor) -> ArrayBackend:
    if isinstance(tensor, np.ndarray):
        return ndarrays
    if sys.modules.get("torch") and isinstance(tensor, sys.modules["torch"].Tensor):
        return _import_pytorch_backend()
    raise create_mismatch_error(name, "a NumPy array or a PyTorch tensor", type(tensor).__name__)


def convert_foreign_arrays(tensor_names: Sequence[str], tensors: Tensors) -> Tensors:
    """Replaces each array that is neither NumPy's nor PyTorch's with a NumPy view."""
    return tuple(map(ndarrays.view_as_ndarray, tensor_names, tensors))


def freeze_settings(settings: Settings) -> Settings:
    """Converts lists and arrays to tuples, so that `settings` is hashable."""
    values = [setting.tolist() if type(setting) is np.ndarray else setting for setting in settings]
    return tuple([tuple(setting) if type(setting) is list else setting for setting in values])


class CompiledFunction(ABC):
    """A function of tensors, which may be `None`, and of settings: its non-tensor arguments."""

    def __init__(
        self, display_name: str, tensor_names: Sequence[str], registry_key: str | None = None
    ) -> None:
        self.display_name = display_name
        self.tensor_names = tuple(tensor_names)
        self.registry_key = registry_key or display_name  # identifies it in PyTorch graphs
        FUNCTION_REGISTRY[self.registry_key] = self

    def apply(self, tensors: Tensors, settings: Settings = ()) -> Results:
        if isinstance(tensors[0], np.ndarray):
            return self.run(ndarrays, tensors, settings)
        # Detects a tensor without importing PyTorch. Its 2.8 compiler finds methods only on types.
        if not hasattr(type(tensors[0]), "is_neg"):
            tensors = convert_foreign_arrays(self.tensor_names, tensors)
            return self.run(get_array_backend(self.tensor_names[0], tensors[0]), tensors, settings)
        if not sys.modules["torch"].compiler.is_compiling():
            _import_pytorch_backend()
        # An import statement: `torch.compile` executes it, whereas it would trace a function call.
        import kernelmill.api.pytorch as pytorch

        return pytorch.call_function(self, tensors, settings)

    def describe_arrays(self, backend: ArrayBackend, tensors: Tensors) -> Descriptors:
        named = zip(self.tensor_names, tensors, strict=True)
        return [
            None if tensor is None else backend.describe_array(name, tensor)
            for name, tensor in named
        ]

    @abstractmethod
    def infer_outputs(
        self, descriptors: Descriptors, settings: Settings
    ) -> Sequence[DenseArraySpec]:
        """Returns the specs of the outputs of `run`. Extents may be symbolic PyTorch integers."""

    @abstractmethod
    def run(self, backend: ArrayBackend, tensors: Tensors, settings: Settings) -> Results: ...


class CallSignature(Protocol):
    """The arrays that a kernel requires. Absent optional tensors are omitted."""

    @property
    def inputs(self) -> Sequence[DenseArraySpec]: ...

    @property
    def outputs(self) -> Sequence[DenseArraySpec]: ...


SignatureT = TypeVar("SignatureT", bound=CallSignature)


@dataclass(frozen=True, slots=True)
class Binding(Generic[SignatureT]):
    """The cached state of all calls with the same descriptors and settings."""

    signature: SignatureT
    # For each input that the kernel cannot read in place: its argument index, its index among the
    # addresses, and the allocator of its dense copy.
    copies: Sequence[tuple[int, int, Allocator]]
    outputs: Sequence[Allocator]
    runner: Runner


class NativeFunction(CompiledFunction, Generic[SignatureT]):
    """Validates and compiles on the first call of a signature; later calls reuse the `Binding`."""

    def __init__(
        self, display_name: str, tensor_names: Sequence[str], registry_key: str | None = None
    ) -> None:
        super().__init__(display_name, tensor_names, registry_key)
        self._bindings: dict[object, Binding[SignatureT]] = {}
        self.listeners: Sequence[Callable[[SignatureT], None]] = ()

    @abstractmethod
    def resolve_call(self, descriptors: Descriptors, settings: Settings) -> SignatureT:
        """Raises `Error` for an invalid argument."""

    @abstractmethod
    def create_runner(self, signature: SignatureT) -> Runner: ...

    def infer_outputs(
        self, descriptors: Descriptors, settings: Settings
    ) -> Sequence[DenseArraySpec]:
        return self.resolve_call(descriptors, settings).outputs

    def run(self, backend: ArrayBackend, tensors: Tensors, settings: Settings) -> Results:
        if list in map(type, settings):
            settings = freeze_settings(settings)
        try:
            key, addresses = backend.scan_arrays(tensors)
            binding = self._bindings[key, settings]
        except (AttributeError, KeyError, RuntimeError, TypeError):
            binding = None
        if binding is None:
            tensors = convert_foreign_arrays(self.tensor_names, tensors)
            binding, addresses = self._bind(backend, tensors, freeze_settings(settings))
        for listener in self.listeners:
            listener(binding.signature)
        copies, outputs = [], []
        try:
            for argument_index, address_index, allocate in binding.copies:
                copy, addresses[address_index] = allocate()
                copy[...] = tensors[argument_index]
                copies.append(copy)  # its memory must outlive the run
            for allocate in binding.outputs:
                output, address = allocate()
                outputs.append(output)
                addresses.append(address)
        except MemoryError:
            shapes = ", ".join(str(list(spec.shape)) for spec in binding.signature.outputs)
            raise Error(f"out of memory: {self.display_name} returns {shapes}") from None
        binding.runner(addresses)
        return outputs

    @defer_forks()
    def _bind(
        self, backend: ArrayBackend, tensors: Tensors, settings: Settings
    ) -> tuple[Binding[SignatureT], list[int]]:
        """Returns the binding and the addresses of the inputs."""
        descriptors = self.describe_arrays(backend, tensors)
        key, addresses = backend.scan_arrays(tensors)
        with suppress(KeyError, TypeError):  # `resolve_call` reports an unhashable setting
            return self._bindings[key, settings], addresses
        signature = self.resolve_call(descriptors, settings)
        present = [
            (argument_index, descriptor)
            for argument_index, descriptor in enumerate(descriptors)
            if descriptor
        ]
        pairs = enumerate(zip(present, signature.inputs, strict=True))
        binding = Binding(
            signature,
            [
                (argument_index, i, backend.create_allocator(spec))
                for i, ((argument_index, descriptor), spec) in pairs
                if not descriptor.matches_spec(spec)
            ],
            [backend.create_allocator(spec) for spec in signature.outputs],
            self.create_runner(signature),
        )
        if len(self._bindings) >= MAX_BINDINGS:
            self._bindings.clear()
        self._bindings[key, settings] = binding
        return binding, addresses
