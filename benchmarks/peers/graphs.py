"""Converts a problem to an ONNX model for ONNX Runtime, OpenVINO and ncnn."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kernelmill.frontends.operators import get_attributes
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import DType

_CONSTANTS = ("weight", "bias")
_OPSET = 20  # Has AffineGrid and 3-D GridSample.


def create_model(problem: Problem, arrays: Mapping[str, np.ndarray]) -> onnx.ModelProto | None:
    """Returns an f32 model for any dtype, or None if these peers lack the operator."""
    if problem.operator not in _NODE_BUILDERS:
        return None
    constants = {name: array for name, array in arrays.items() if name in _CONSTANTS}
    output = problem.graph.outputs[0].type
    nodes = _NODE_BUILDERS[problem.operator](get_attributes(problem), constants, output.shape)
    element_type = helper.np_dtype_to_tensor_dtype(DType.F32.numpy)
    graph = helper.make_graph(
        nodes,
        problem.operator,
        [
            helper.make_tensor_value_info(name, element_type, array.shape)
            for name, array in arrays.items()
            if name not in _CONSTANTS
        ],
        [helper.make_tensor_value_info("output", element_type, output.shape)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", _OPSET)])


def _make_node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), [output], **attributes)


def _make_conv_nodes(attributes, constants, shape):
    settings = {
        "kernel_shape": constants["weight"].shape[2:],
        "strides": attributes["stride"],
        "pads": attributes["padding_before"] + attributes["padding_after"],
        "dilations": attributes["dilation"],
        "group": attributes["groups"],
    }
    return [_make_node("Conv", "input weight bias", "output", **settings)]


def _make_group_norm_silu_nodes(attributes, constants, shape):
    """The subgraph that PyTorch exports, which ONNX Runtime and OpenVINO both pattern-match."""
    groups = attributes["groups"]
    constants |= {
        name: array.reshape(-1, *[1] * len(shape[2:])) for name, array in constants.items()
    }
    constants |= {"grouped": np.array([0, groups, -1]), "whole": np.array(shape)}
    constants |= {"ones": np.ones(groups, np.float32), "zeros": np.zeros(groups, np.float32)}
    return [
        _make_node("Reshape", "input grouped", "a"),
        _make_node("InstanceNormalization", "a ones zeros", "b", epsilon=attributes["eps"]),
        _make_node("Reshape", "b whole", "c"),
        _make_node("Mul", "c weight", "d"),
        _make_node("Add", "d bias", "e"),
        _make_node("Sigmoid", "e", "f"),
        _make_node("Mul", "e f", "output"),
    ]


def _make_grid_node(attributes, output):
    return _make_node("AffineGrid", "theta size", output, align_corners=attributes["align_corners"])


def _make_grid_sample_nodes(attributes, constants, shape):
    settings = attributes | {"mode": attributes["mode"].removeprefix("bi")}
    return [_make_node("GridSample", "input grid", "output", **settings)]


def _make_affine_grid_nodes(attributes, constants, shape):
    constants["size"] = np.array([shape[0], 1, *shape[1:-1]])
    return [_make_grid_node(attributes, "output")]


def _make_affine_sample_nodes(attributes, constants, shape):
    constants["size"] = np.array(shape)
    return [
        _make_grid_node(attributes, "grid"),
        *_make_grid_sample_nodes(attributes, constants, shape),
    ]


_NODE_BUILDERS = {
    "conv2d": _make_conv_nodes,
    "conv3d": _make_conv_nodes,
    "group_norm": _make_group_norm_silu_nodes,
    "affine_grid": _make_affine_grid_nodes,
    "grid_sample": _make_grid_sample_nodes,
    "affine_sample": _make_affine_sample_nodes,
}
