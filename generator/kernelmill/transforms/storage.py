"""Finds the weights and activations whose magnitudes a 16-bit storage type can represent.

Activations are unknown until the model runs, so a small sample of each one's elements is
propagated through the graph, starting from standard normal inputs. That exposes the scales that
the model's own constants cause, at a cost that does not depend on the activations' sizes.
"""

from math import prod

import numpy as np

from kernelmill.ir.graph import Graph, Node, Value
from kernelmill.ir.tensor import Array, DType
from kernelmill.ops.attention import Attention
from kernelmill.ops.conv import Conv, ConvTranspose
from kernelmill.ops.grid import AffineGrid, AffineSample, GridSample
from kernelmill.ops.matmul import MatMul
from kernelmill.ops.movement import Concat, Pad
from kernelmill.ops.norm import Norm
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.pooling import SumPool
from kernelmill.ops.reduce import Reduce, Softmax

SAMPLE_SIZE = 1024
OVERFLOW_MARGIN = 16  # A tensor's largest element exceeds the largest of a small sample.

# Trained weights correlate with their inputs, so a layer's estimated gain is inexact, and the error
# compounds with depth. A scale near 1 is therefore moved towards 1 by up to MAX_GAIN_ERROR.
MAX_GAIN_ERROR = 2
MAX_NORMAL_SCALE = 256


def is_representable(data: Array, dtype: DType) -> bool:
    """Whether `dtype` stores the finite elements with a relative L2 error of one rounding."""
    exact = np.asarray(data, np.float64)
    exact = exact[np.isfinite(exact)]
    with np.errstate(over="ignore"):
        error = exact.astype(dtype.numpy).astype(np.float64) - exact
        return bool(np.linalg.norm(error) <= dtype.precision[0] / 2 * np.linalg.norm(exact))


def assign_storage(graph: Graph, storage: DType | None) -> dict[Value, DType]:
    """Maps to `storage` the weights and f32 activations of an unfused `graph` in its range."""
    if storage is None:
        return {}
    sampler, dtypes = _Sampler(graph), {}
    for node in graph.nodes:
        if isinstance(node.op, Conv | ConvTranspose | MatMul):
            weight = node.inputs[1]
            if weight.data is not None and is_representable(weight.data, storage):
                dtypes[weight] = storage
        with np.errstate(all="ignore"):
            sample = sampler.propagate(node)
            is_in_range = all(is_representable(sample * n, storage) for n in (1, OVERFLOW_MARGIN))
        y = node.outputs[0]
        if is_in_range and y.type.dtype is DType.F32 and not _is_sampling_coordinate(graph, y):
            dtypes[y] = storage
    return dtypes


def _is_sampling_coordinate(graph: Graph, value: Value) -> bool:
    """Sampling multiplies the rounding error of a coordinate by the image's extent."""
    samplers = (n for n in graph.consumers[value] if isinstance(n.op, GridSample | AffineSample))
    is_grid = isinstance(graph.producer[value].op, AffineGrid)
    return is_grid or any(node.inputs[1] is value for node in samplers)


class _Sampler:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._random = np.random.RandomState(0)  # Its stream is the same in every NumPy version.
        self._samples = {value: self._draw_normal() for value in graph.inputs}

    def propagate(self, node: Node) -> Array:
        """A sample of the first output of `node`. Call this for each node in order."""
        sample = self._estimate_output(node, [self._get_sample(x) for x in node.inputs])
        sample = np.where(np.isfinite(sample), sample, 0)
        for value in node.inputs:
            if self._graph.consumers[value][-1] is node:
                self._samples.pop(value, None)
        self._samples.update(dict.fromkeys(node.outputs, sample))
        return sample

    def _estimate_output(self, node: Node, inputs: list[Array]) -> Array:
        op, x, shape = node.op, inputs[0], node.inputs[0].type.shape
        reduction_size = prod(shape) // node.outputs[0].type.size
        match op:
            case Pointwise():
                return op.compute_reference(inputs)[0]
            case Conv() | ConvTranspose() | MatMul():
                return self._estimate_product(node, *inputs)
            case Norm():
                weight, bias = op.get_weight_and_bias(inputs)
                y = (x - x.mean()) / np.sqrt(x.var() + op.eps)
                y *= 1 if weight is None else weight
                return np.asarray(y if bias is None else y + bias)
            case SumPool():
                return self._estimate_sum(x, prod(op.kernel_size))
            case Reduce(kind="sum"):
                return self._estimate_sum(x, reduction_size)
            case Reduce(kind="l2"):
                return np.asarray(np.sqrt(np.abs(self._estimate_sum(x * x, reduction_size))))
            case Softmax(log=False):
                weights = np.exp(x - x.max())
                return np.asarray(np.minimum(weights / weights.mean() / shape[op.axis], 1))
            case Attention():
                return inputs[2]
            case Concat():
                return self._draw_elements(np.concatenate(inputs))
            case Pad(mode="constant"):
                return np.append(x[:-1], op.value)
        return x  # The other operators select or interpolate elements of their first input.

    def _estimate_product(self, node: Node, x: Array, weight: Array, *bias: Array) -> Array:
        channel_axis = -1 if isinstance(node.op, MatMul) else 1
        shape = node.inputs[1].type.shape
        channel_count = node.outputs[0].type.shape[channel_axis]
        term_count = shape[-2] if isinstance(node.op, MatMul) else prod(shape) // channel_count
        data = node.inputs[1].data
        weight = weight if data is None else data.astype(np.float64)
        mean = term_count * weight.mean() * x.mean()
        deviation = np.sqrt(term_count * np.square(weight).mean() * np.square(x).mean())
        y = mean + deviation * self._draw_normal()
        scale = np.hypot(mean, deviation)
        if 1 / MAX_NORMAL_SCALE < scale < MAX_NORMAL_SCALE:
            y /= np.clip(scale, 1 / MAX_GAIN_ERROR, MAX_GAIN_ERROR)
        return np.asarray(y + sum(bias))

    def _estimate_sum(self, x: Array, term_count: int) -> Array:
        return np.asarray(term_count * x.mean() + np.sqrt(term_count) * (x - x.mean()))

    def _get_sample(self, value: Value) -> Array:
        return self._samples[value] if value.data is None else self._draw_elements(value.data)

    def _draw_elements(self, data: Array) -> Array:
        """Evenly spaced elements of `data`, and the finite one of the largest magnitude."""
        flat = data.ravel()
        indices = np.arange(SAMPLE_SIZE) * flat.size // SAMPLE_SIZE
        indices[0] = np.where(np.isfinite(flat), np.abs(flat), 0).argmax()
        return flat[indices].astype(np.float64)

    def _draw_normal(self) -> Array:
        return self._random.standard_normal(SAMPLE_SIZE)
