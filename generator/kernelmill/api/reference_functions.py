"""The `ref_` functions: the same arguments, computed and returned in float64 by NumPy."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec

import numpy as np

from kernelmill.api import functions, ndarrays
from kernelmill.api.array_descriptors import ArrayDescriptor, DenseArraySpec, Tensor
from kernelmill.api.compiled_function import get_array_backend
from kernelmill.ir.layouts import from_storage, to_storage
from kernelmill.ir.tensor import Array, Layout, TensorType
from kernelmill.reference import evaluate_graph

P = ParamSpec("P")


def _create_reference(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    operator = functions.OPERATORS[function.__name__]

    def reference(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        tensors, settings = operator.bind_arguments(function, *args, **kwargs)
        backend = get_array_backend(operator.tensor_names[0], tensors[0])
        call = operator.resolve_call(
            [
                descriptor and _treat_float64_as_float32(descriptor)
                for descriptor in operator.describe_arrays(backend, tensors)
            ],
            settings,
        )
        graph = call.problem.graph
        arrays = [backend.to_numpy(tensor) for tensor in tensors if tensor is not None]
        inputs = [
            _to_logical_array(array, spec, value.type.with_batch(call.batch))
            for array, spec, value in zip(arrays, call.inputs, graph.inputs, strict=True)
        ]
        outputs = zip(evaluate_graph(graph, inputs), call.outputs, graph.outputs, strict=True)
        arrays = [_to_output_array(array, spec, value.type) for array, spec, value in outputs]
        return functions.format_outputs([backend.from_numpy(array) for array in arrays])

    reference.__name__ = reference.__qualname__ = f"ref_{function.__name__}"
    reference.__doc__ = f"The float64 reference for `{function.__name__}`."
    reference.__dict__["__signature__"] = inspect.signature(function)
    return reference


def _treat_float64_as_float32(descriptor: ArrayDescriptor) -> ArrayDescriptor:
    """Lets float64 pass validation, so that reference functions can be chained."""
    if descriptor.numpy_dtype != np.float64:
        return descriptor
    return replace(descriptor, numpy_dtype=np.dtype(np.float32))


def _to_logical_array(array: Array, spec: DenseArraySpec, type: TensorType) -> Array:
    return array if spec.is_channels_last else from_storage(array, type)


def _to_output_array(array: Array, spec: DenseArraySpec, type: TensorType) -> Array:
    result: Array = ndarrays.create_allocator(replace(spec, numpy_dtype=array.dtype))()[0]
    layout = Layout.PLAIN if spec.is_channels_last else type.layout
    result[...] = to_storage(array, layout).reshape(spec.shape)
    return result


ref_conv2d = _create_reference(functions.conv2d)
ref_conv2d_nhwc = _create_reference(functions.conv2d_nhwc)
ref_conv3d = _create_reference(functions.conv3d)
ref_conv3d_custom = _create_reference(functions.conv3d_custom)
ref_group_norm = _create_reference(functions.group_norm)
ref_fused_group_norm_silu = _create_reference(functions.fused_group_norm_silu)
ref_fused_group_norm_silu_nhwc = _create_reference(functions.fused_group_norm_silu_nhwc)
ref_affine_grid = _create_reference(functions.affine_grid)
ref_grid_sample = _create_reference(functions.grid_sample)
ref_affine_sample = _create_reference(functions.affine_sample)
ref_mhc_pre = _create_reference(functions.mhc_pre)
ref_mhc_sinkhorn = _create_reference(functions.mhc_sinkhorn)
ref_mhc_post = _create_reference(functions.mhc_post)
