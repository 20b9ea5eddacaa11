"""Networks for microcontrollers, with random weights. DS-CNN and ResNet-8 are MLPerf Tiny's."""

from collections.abc import Callable, Sequence
from math import prod, sqrt
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def add_constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def add_weight(self, *shape: int) -> str:
        scale = sqrt(2 / prod(shape[1:])) if len(shape) > 1 else 0.2
        return self.add_constant(self.random.standard_normal(shape, np.float32) * scale)

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def add_conv(self, x: str, shape: Sequence[int], stride: int = 1, group: int = 1) -> str:
        """A convolution with its batch norm folded in, as exporters produce it."""
        return self.add_node(
            "Conv",
            x,
            self.add_weight(*shape),
            self.add_weight(shape[0]),
            strides=[stride] * (len(shape) - 2),
            group=group,
            auto_pad="SAME_UPPER",
        )

    def add_classifier(self, x: str, channel_count: int, class_count: int) -> None:
        x = self.add_node("Flatten", self.add_node("GlobalAveragePool", x))
        x = self.add_node(
            "Gemm",
            x,
            self.add_weight(class_count, channel_count),
            self.add_weight(class_count),
            transB=1,
        )
        self.add_node("Softmax", x)

    def build_model(
        self, input_shape: Sequence[int], output_shape: Sequence[int]
    ) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, input_shape)
        y = helper.make_tensor_value_info(self.nodes[-1].name, onnx.TensorProto.FLOAT, output_shape)
        graph = helper.make_graph(self.nodes, "network", [x], [y], self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def create_ds_cnn() -> onnx.ModelProto:
    """Keyword spotting on 49 frames of 10 coefficients."""
    builder = _Builder()
    x = builder.add_node("Relu", builder.add_conv("x", (64, 1, 10, 4), stride=2))
    for _ in range(4):
        x = builder.add_node("Relu", builder.add_conv(x, (64, 1, 3, 3), group=64))
        x = builder.add_node("Relu", builder.add_conv(x, (64, 64, 1, 1)))
    builder.add_classifier(x, 64, 12)
    return builder.build_model((1, 1, 49, 10), (1, 12))


def create_resnet8() -> onnx.ModelProto:
    builder = _Builder()
    x = builder.add_node("Relu", builder.add_conv("x", (16, 3, 3, 3)))
    for input_channel_count, output_channel_count, stride in (
        (16, 16, 1),
        (16, 32, 2),
        (32, 64, 2),
    ):
        y = builder.add_node(
            "Relu", builder.add_conv(x, (output_channel_count, input_channel_count, 3, 3), stride)
        )
        y = builder.add_conv(y, (output_channel_count, output_channel_count, 3, 3))
        if stride > 1:
            x = builder.add_conv(x, (output_channel_count, input_channel_count, 1, 1), stride)
        x = builder.add_node("Relu", builder.add_node("Add", y, x))
    builder.add_classifier(x, 64, 10)
    return builder.build_model((1, 3, 32, 32), (1, 10))


def create_block3d() -> onnx.ModelProto:
    """A residual block of a 3-D U-Net or video VAE: twice group norm, SiLU and convolution."""
    builder = _Builder()
    x = "x"
    for _ in range(2):
        scale, shift = (
            builder.add_constant(np.linspace(0.5, 1.5, 16, dtype=np.float32)),
            builder.add_weight(16),
        )
        x = builder.add_node("GroupNormalization", x, scale, shift, num_groups=4)
        x = builder.add_conv(
            builder.add_node("Mul", x, builder.add_node("Sigmoid", x)), (16, 16, 3, 3, 3)
        )
    builder.add_node("Add", x, "x")
    return builder.build_model((1, 16, 8, 8, 8), (1, 16, 8, 8, 8))


NETWORKS: dict[str, Callable[[], onnx.ModelProto]] = {
    "ds_cnn": create_ds_cnn,
    "resnet8": create_resnet8,
    "block3d": create_block3d,
}
