"""The `ArrayBackend` for PyTorch, and the custom operator for autograd and `torch.compile`.

This module is imported only when the first tensor is passed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from kernelmill.api import pytorch as backend
from kernelmill.api.array_descriptors import Allocator, ArrayDescriptor, DenseArraySpec, Tensor
from kernelmill.api.compiled_function import (
    FUNCTION_REGISTRY,
    CompiledFunction,
    Results,
    freeze_settings,
)
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.tensor import Array, DType

# 2.8 introduced torch.Tag.needs_exact_strides. The suffix admits its pre-releases.
if torch.__version__ < "2.8.0.dev0":
    raise create_mismatch_error("PyTorch", "version 2.8 or later", torch.__version__)

_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]

# The operators take the first three; the layout converters and the references take more.
_DTYPE_NAMES = "float32 float16 bfloat16 float64 int64 int32 int16 int8 uint8 bool"
_DTYPES = {getattr(torch, name): name for name in _DTYPE_NAMES.split()}
_BFLOAT16 = DType.BF16.numpy  # imports ml_dtypes now, while forks are deferred


def scan_arrays(tensors: tuple[Tensor, ...]) -> tuple[object, list[int]]:
    key: list[object] = []
    addresses = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
        else:
            address = tensor.data_ptr()
            addresses.append(address)
            key += tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cpu, tensor.is_neg()
            key.append(address & 3)
    return tuple(key), addresses


def describe_array(name: str, tensor: Tensor, has_data: bool = True) -> ArrayDescriptor:
    _validate_tensor(name, tensor)
    try:
        is_aligned = not has_data or tensor.data_ptr() % tensor.itemsize == 0
    except RuntimeError:
        raise create_mismatch_error(
            name, "a tensor with memory", "one without, as under vmap"
        ) from None
    is_readable = is_aligned and not tensor.is_neg()
    numpy_dtype = _BFLOAT16 if tensor.dtype is torch.bfloat16 else np.dtype(_DTYPES[tensor.dtype])
    return ArrayDescriptor(name, tuple(tensor.shape), numpy_dtype, tensor.stride(), is_readable)


def _validate_tensor(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise create_mismatch_error(
            name, "a PyTorch tensor, as the first argument is", type(tensor).__name__
        )
    if tensor.device.type != "cpu":
        raise create_mismatch_error(name, "a tensor on the device cpu", tensor.device)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise create_mismatch_error(
            name, "a dense tensor", "a nested one" if tensor.is_nested else tensor.layout
        )
    if tensor.dtype not in _DTYPES:
        raise create_mismatch_error(name, "dtype float32, float16 or bfloat16", tensor.dtype)


def create_allocator(spec: DenseArraySpec) -> Allocator:
    shape, strides, dtype = spec.shape, spec.strides, getattr(torch, spec.numpy_dtype.name)

    def allocate() -> tuple[Tensor, int]:
        try:
            tensor = _empty_strided_cpu(shape, strides, dtype)  # as compiled graphs do: no dispatch
        except RuntimeError as error:
            raise MemoryError from error
        return tensor, tensor.data_ptr()

    return allocate


def to_numpy(tensor: Tensor) -> Array:
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(_BFLOAT16))
    return np.asarray(tensor.numpy())


def from_numpy(array: Array) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def call_function(
    function: CompiledFunction, tensors: tuple[Tensor, ...], settings: tuple[Any, ...]
) -> Results:
    """Bypasses the dispatcher, which is slower than a small kernel, unless PyTorch needs it."""
    if torch.compiler.is_compiling() or _needs_dispatcher(function, tensors):
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                _validate_tensor(function.tensor_names[index], tensor)
        encoded = _encode_settings(freeze_settings(settings))
        return list(torch.ops.kernelmill.call(function.registry_key, list(tensors), *encoded))
    return function.run(backend, tensors, settings)


def _needs_dispatcher(function: CompiledFunction, tensors: tuple[Tensor, ...]) -> bool:
    """Raises under JIT tracing and forward-mode AD, which would silently miss the call."""
    if torch._C._is_tracing():
        raise Error(f"{function.display_name} cannot run under torch.jit.trace; use torch.compile")
    if forward_ad._current_level >= 0:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and _get_tangent(tensor) is not None:
                raise Error(f"{function.display_name} has no forward-mode derivative")
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return bool(torch.overrides.has_torch_function(tensors))


def _get_tangent(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor).tangent  # type: ignore[no-untyped-call]


def _encode_settings(settings: tuple[Any, ...]) -> tuple[str, list[int], list[float]]:
    """Encodes `settings` in the types of an operator schema: type tags, integers and floats."""
    tags: list[str] = []
    integers: list[int] = []
    floats: list[float] = []
    for setting in settings:
        if isinstance(setting, str):
            tags.append("text " + setting.replace("\n", " "))
        elif setting is None:
            tags.append("none ")
        elif isinstance(setting, (tuple, list)):
            tags.append(f"tuple {len(setting)}")
            integers += [_validate_integer(item) for item in setting]
        elif isinstance(setting, (float, np.floating, torch.SymFloat)):
            tags.append("float ")
            floats.append(float(setting))
        else:
            tags.append("integer ")
            integers.append(_validate_integer(setting))
    return "\n".join(tags), integers, floats


def _validate_integer(value: Any) -> int:
    if not isinstance(value, (int, np.integer, np.bool_, torch.SymInt)):
        raise create_mismatch_error("arguments", "integers", repr(value))
    return int(value)


def _decode_settings(
    tags: str, integers: Sequence[int], floats: Sequence[float]
) -> tuple[Any, ...]:
    next_integer, next_float = map(int, integers).__next__, iter(floats).__next__

    def decode_setting(tag: str, payload: str) -> object:
        if tag == "tuple":
            return tuple(next_integer() for _ in range(int(payload)))
        if tag in ("integer", "float"):
            return next_integer() if tag == "integer" else next_float()
        return payload if tag == "text" else None

    return tuple(decode_setting(*line.split(" ", 1)) for line in tags.split("\n") if line)


def _run_operator(registry_key: str, tensors: Sequence[Tensor], *settings: Any) -> Results:
    return FUNCTION_REGISTRY[registry_key].run(backend, tuple(tensors), _decode_settings(*settings))


def _run_fake_operator(registry_key: str, tensors: Sequence[Tensor], *settings: Any) -> Results:
    function = FUNCTION_REGISTRY[registry_key]
    named = zip(function.tensor_names, tensors, strict=True)
    descriptors = [
        None if tensor is None else describe_array(name, tensor, has_data=False)
        for name, tensor in named
    ]
    return [
        tensors[0].new_empty_strided(
            spec.shape, spec.strides, dtype=getattr(torch, spec.numpy_dtype.name)
        )
        for spec in function.infer_outputs(descriptors, _decode_settings(*settings))
    ]


def _save_backward_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.display_name = FUNCTION_REGISTRY[inputs[0]].display_name
    ctx.input_types = [
        tensor if tensor is None else (tensor.shape, tensor.dtype) for tensor in inputs[1]
    ]
    ctx.setting_gradients = [None if len(numbers) else [] for numbers in inputs[3:]]


def _compute_gradients(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
    # `torch.compile` traces this even if no backward pass follows, so the error is deferred.
    deferred_error = torch.ops.kernelmill.backward(ctx.display_name, list(gradients))
    results = [type and deferred_error.to(type[1]).expand(type[0]) for type in ctx.input_types]
    return None, results, None, *ctx.setting_gradients


def _raise_backward_error(display_name: str, gradients: Sequence[Tensor]) -> Tensor:
    raise Error(
        f"{display_name} has no backward pass: kernelmill is for inference. "
        "Train with PyTorch's own operators, or detach the result."
    )


torch.library.define(
    "kernelmill::call",
    "(str key, Tensor?[] tensors, str tags, SymInt[] integers, float[] floats) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
torch.library.impl("kernelmill::call", "default", _run_operator)
torch.library.register_fake("kernelmill::call", _run_fake_operator)
torch.library.register_autograd(
    "kernelmill::call", _compute_gradients, setup_context=_save_backward_context
)

torch.library.define("kernelmill::backward", "(str name, Tensor[] gradients) -> Tensor")
torch.library.impl("kernelmill::backward", "default", _raise_backward_error)
torch.library.register_fake("kernelmill::backward", lambda _, grads: grads[0].new_empty(()))
