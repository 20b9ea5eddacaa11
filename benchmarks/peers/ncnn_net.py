"""ncnn, through a translation of the few ONNX operators that 2-D convolutions and TAESD need."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import ncnn
import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.timing import Contender

_ARITHMETIC = {"Add": 0, "Sub": 1, "Mul": 2, "Div": 3}
_SUPPORTED_OPERATORS = {"Conv", "Relu", "Tanh", "Resize", *_ARITHMETIC}
_F32_TAG = bytes(4)  # Precedes a layer's weights.
_VECTOR_LENGTH = 8


def create_contender(
    model: Path | bytes, inputs: Sequence[np.ndarray], threads: int
) -> Contender | None:
    graph = (onnx.load(model) if isinstance(model, Path) else onnx.load_from_string(model)).graph
    if inputs[0].ndim != 4 or not {node.op_type for node in graph.node} <= _SUPPORTED_OPERATORS:
        return None
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    with TemporaryDirectory() as directory:
        parameters, weights = Path(directory, "param"), Path(directory, "bin")
        text, data = _translate_graph(graph, inputs[0].shape)
        parameters.write_text(text)
        weights.write_bytes(data)
        if net.load_param(str(parameters)) or net.load_model(str(weights)):
            raise RuntimeError("ncnn failed to load the translated model")

    # ncnn has no batch axis. Input and output are in its packed layout, as between two layers.
    images = [_convert_packing(ncnn.Mat(image).clone(), _VECTOR_LENGTH) for image in inputs[0]]
    input_name, output_name = graph.input[0].name, graph.output[0].name

    def run():
        results = [ncnn.Mat() for _ in images]
        for image, result in zip(images, results, strict=True):
            extractor = net.create_extractor()
            extractor.input(input_name, image)
            extractor.extract(output_name, result, 1)
        return results

    return Contender(
        run, lambda mats: [np.stack([np.array(_convert_packing(mat, 1)) for mat in mats])]
    )


def _convert_packing(mat, vector_length):
    result = ncnn.Mat()
    ncnn.convert_packing(mat, result, vector_length)
    return result


def _translate_graph(graph, shape) -> tuple[str, bytes]:
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    consumer_counts = Counter(name for node in graph.node for name in node.input)
    relus = {
        n.input[0]: n
        for n in graph.node
        if n.op_type == "Relu" and consumer_counts[n.input[0]] == 1
    }
    layers, weights, blob_names = [], [], {}

    def add_layer(layer_type, sources, name, parameters):
        """An ncnn blob has one consumer, so a value with several goes through a Split layer."""
        layers.append(
            (layer_type, [blob_names[source].pop() for source in sources], [name], parameters)
        )
        blob_names[name] = [name]
        if consumer_counts[name] > 1:
            blob_names[name] = [f"{name}.{i}" for i in range(consumer_counts[name])]
            layers.append(("Split", [name], list(blob_names[name]), {}))

    add_layer("Input", [], graph.input[0].name, {0: shape[3], 1: shape[2], 2: shape[1]})
    for node in graph.node:
        sources = [name for name in node.input if name and name not in constants]
        constant_inputs = [constants[name] for name in node.input if name in constants]
        output = node.output[0]
        if node.op_type == "Conv":
            layer_type, parameters = _translate_conv(node, *constant_inputs)
            weights += [_F32_TAG, *(array.tobytes() for array in constant_inputs)]
            if output in relus:
                output, parameters[9] = relus[output].output[0], 1
            add_layer(layer_type, sources, output, parameters)
        elif node.op_type in _ARITHMETIC:
            scalar = {1: 1, 2: f"{constant_inputs[0].item():e}"} if constant_inputs else {}
            add_layer("BinaryOp", sources, output, {0: _ARITHMETIC[node.op_type], **scalar})
        elif node.op_type == "Resize":
            add_layer("Interp", sources, output, {0: 1, 1: "2.0", 2: "2.0"})  # Nearest, scale 2.
        elif output not in blob_names:
            add_layer({"Relu": "ReLU", "Tanh": "TanH"}[node.op_type], sources, output, {})

    lines = ["7767517", f"{len(layers)} {sum(len(layer[2]) for layer in layers)}"]
    for index, (layer_type, sources, results, parameters) in enumerate(layers):
        settings = [f"{key}={value}" for key, value in parameters.items()]
        fields = [
            layer_type,
            f"layer{index}",
            len(sources),
            len(results),
            *sources,
            *results,
            *settings,
        ]
        lines.append(" ".join(map(str, fields)))
    return "\n".join(lines) + "\n", b"".join(weights)


def _translate_conv(node, weight, bias=None):
    attributes = {
        attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    parameters = {0: len(weight), 5: int(bias is not None), 6: weight.size}
    pairs = weight.shape[2:], attributes["dilations"], attributes["strides"], attributes["pads"][:2]
    for key, (height, width) in enumerate(pairs, 1):
        parameters |= {key: width, key + 10: height}
    if attributes["group"] == 1:
        return "Convolution", parameters
    return "ConvolutionDepthWise", parameters | {7: attributes["group"]}
