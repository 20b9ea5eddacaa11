"""Seeded random ONNX models, for the operators and the fusions that a spec cannot express."""

from collections.abc import Callable
from math import prod, sqrt
from random import Random
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class _Network:
    """A chain of layers. Each `add_*` method appends to `output`, whose shape is `shape`."""

    def __init__(self, seed: int) -> None:
        self.choose = Random(seed).choice
        self.generator = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.output = "x"
        self.shape: list[int] = []

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    def create_constant(self, values: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def create_weight(self, *shape: int) -> str:
        values = self.generator.standard_normal(shape) / sqrt(prod(shape[1:]))
        return self.create_constant(values.astype(np.float32))

    def add_node(self, operator: str, *other_inputs: str, **attributes: Any) -> None:
        name = f"node{len(self.nodes)}"
        inputs = [self.output, *other_inputs]
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self.output = name

    def add_window(self, operator: str, *inputs: str, size: int, **attributes: Any) -> None:
        stride = self.choose([1, 1, 2])
        attributes |= {"kernel_shape": [size] * self.rank, "strides": [stride] * self.rank}
        self.add_node(operator, *inputs, pads=[size // 2] * 2 * self.rank, **attributes)
        self.shape[2:] = [(extent - 1) // stride + 1 for extent in self.shape[2:]]

    def add_conv(self) -> None:
        size, groups = self.choose([1, 3, 3]), self.choose([1, 1, 1, self.shape[1]])
        output_count = groups if groups > 1 else self.choose([3, 16, 20, 32])
        weight = self.create_weight(output_count, self.shape[1] // groups, *[size] * self.rank)
        self.add_window("Conv", weight, self.create_weight(output_count), size=size, group=groups)
        self.shape[1] = output_count

    def add_pool(self) -> None:
        self.add_window(self.choose(["MaxPool", "AveragePool"]), size=3)

    def add_norm_block(self) -> None:
        self.add_conv()
        parameters = [self.create_weight(self.shape[1]) for _ in range(2)]
        groups = self.choose([count for count in (1, 4, 16) if self.shape[1] % count == 0])
        self.add_node("GroupNormalization", *parameters, num_groups=groups)
        normalized = self.output
        self.add_node("Sigmoid")
        self.add_node("Mul", normalized)
        self.add_conv()

    def add_upsampling(self) -> None:
        mode = self.choose(["nearest", "nearest", "linear", "transposed", "transposed"])
        if mode == "transposed":
            padding = self.choose([0, 1])
            weight = self.create_weight(self.shape[1], 16, *[2 + 2 * padding] * self.rank)
            pads = [padding] * 2 * self.rank
            self.add_node("ConvTranspose", weight, strides=[2] * self.rank, pads=pads)
            self.shape[1] = 16
        else:
            scales = self.create_constant(np.array([1, 1] + [2] * self.rank, np.float32))
            self.add_node("Resize", "", scales, mode=mode)
        self.shape[2:] = [2 * extent for extent in self.shape[2:]]
        if mode == "nearest":
            self.add_conv()

    def add_skip_connection(self) -> None:
        skipped, channel_count = self.output, self.shape[1]
        weight = self.create_weight(channel_count, channel_count, *[3] * self.rank)
        self.add_node("Conv", weight, pads=[1] * 2 * self.rank)
        if self.choose([False, True]):
            self.add_node("Concat", skipped, axis=1)
            self.shape[1] *= 2
        else:
            self.add_node("Add", skipped)

    def add_channel_gate(self) -> None:
        gated = self.output
        self.add_node(self.choose(["GlobalAveragePool", "GlobalMaxPool"]))
        self.add_node("Sigmoid")
        self.add_node("Mul", gated)

    def add_activation(self) -> None:
        self.add_node(self.choose(["Relu", "Tanh", "Gelu", "HardSwish"]))

    def add_padding(self) -> None:
        pads = self.create_constant(([0] * (self.rank + 1) + [1]) * 2)
        self.add_node("Pad", pads, mode=self.choose(["constant", "edge"]))
        self.shape[-1] += 2

    def add_slice(self) -> None:
        axis = self.choose(range(1, len(self.shape)))
        start, step = self.shape[axis] // 4, self.choose([1, 2])
        bounds = (start, self.shape[axis], axis, step)
        self.add_node("Slice", *(self.create_constant([bound]) for bound in bounds))
        self.shape[axis] = len(range(start, self.shape[axis], step))

    def add_transpose(self) -> None:
        self.add_node("Transpose", perm=[0, 2, 1, 3])
        self.shape[1:3] = self.shape[2], self.shape[1]

    def add_matmul(self) -> None:
        column_count = self.choose([8, 24, 70])
        self.add_node("MatMul", self.create_weight(self.shape[-1], column_count))
        self.shape[-1] = column_count

    def add_attention(self) -> None:
        self.add_node("Attention", self.output, self.output, is_causal=self.choose([0, 1]))

    def add_layer_norm(self) -> None:
        self.add_node("LayerNormalization", *(self.create_weight(self.shape[-1]) for _ in range(2)))

    def add_softmax(self) -> None:
        self.add_node(self.choose(["Softmax", "LogSoftmax"]), axis=self.choose([1, -1]))

    def add_reduction(self) -> None:
        reduced, axes = self.output, self.create_constant([self.choose([1, 2, 3])])
        self.add_node(self.choose(["ReduceMean", "ReduceMax"]), axes)
        self.add_node("Sub", reduced)


_Layer = Callable[[_Network], None]
_IMAGE_LAYERS: tuple[_Layer, ...] = (
    *(_Network.add_conv, _Network.add_pool, _Network.add_norm_block, _Network.add_upsampling),
    *(_Network.add_skip_connection, _Network.add_channel_gate, _Network.add_activation),
    *(_Network.add_padding, _Network.add_slice),
)
_SEQUENCE_LAYERS: tuple[_Layer, ...] = (
    *(_Network.add_matmul, _Network.add_attention, _Network.add_layer_norm, _Network.add_softmax),
    *(_Network.add_reduction, _Network.add_transpose, _Network.add_activation),
)


def create_network(seed: int) -> onnx.ModelProto:
    network = _Network(seed)
    choose = network.choose
    if seed % 4 == 0:
        layers, shape = _SEQUENCE_LAYERS, [1, choose([1, 4]), choose([2, 19, 50]), choose([16, 40])]
    else:
        rank = choose([1, 2, 2, 2, 3])
        extents = [choose([4, 6, 9] if rank == 3 else [7, 16, 30]) for _ in range(rank)]
        layers, shape = _IMAGE_LAYERS, [choose([1, 1, 2]), choose([3, 16, 20]), *extents]
    network.shape = list(shape)
    for add_layer in Random(f"layers {seed}").sample(layers, 3):
        add_layer(network)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info(network.output, onnx.TensorProto.FLOAT, network.shape)
    graph = helper.make_graph(network.nodes, "network", [x], [y], network.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
