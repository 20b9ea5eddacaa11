"""Reads an ONNX file into Python values, and runs the checks that do not depend on shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.tensor import Array, DType

MIN_OPSET = 13
MAX_OPSET = 29  # the latest opset whose specification the rules were checked against

DTYPES = {dtype.numpy: dtype for dtype in DType}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: DType
    shape: tuple[int | str, ...]  # a string is the name of a symbolic dimension


@dataclass(frozen=True, eq=False)
class OnnxNode:
    """A node of the file. An omitted input or output has the empty name."""

    name: str
    operator: str  # prefixed with its domain, except for the default domain
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Model:
    opset: int
    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Array]
    nodes: tuple[OnnxNode, ...]  # only those that an output depends on


def _parse_model(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"cannot be read: {error.strerror}") from None
    except DecodeError:
        raise Error("not an ONNX model, or a truncated one") from None


def list_data_locations(path: Path) -> list[str]:
    graph, reader = _parse_model(path).graph, _TensorReader(path.parent)
    tensors = [*graph.initializer, *(item.t for node in graph.node for item in node.attribute)]
    locations = {
        _get_external_entries(t).get("location", "") for t in tensors if uses_external_data(t)
    }
    return sorted(locations, key=reader.resolve_file)  # The key raises for an invalid location.


def read_model(path: Path) -> Model:
    """The result holds no reference to the protobuf, so that weights are in memory only once."""
    proto = _parse_model(path)
    graph = proto.graph
    opsets = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if not opsets or not graph.output:
        raise Error("not an ONNX model, or a truncated one: it has no opset or no output")
    max_opset = min(MAX_OPSET, onnx.defs.onnx_opset_version())
    if not MIN_OPSET <= opsets[0] <= max_opset:
        raise create_mismatch_error(
            "opset", f"a version from {MIN_OPSET} to {max_opset}", opsets[0]
        )
    if len(graph.node) > limits.MAX_NODES:
        raise create_mismatch_error("graph", f"at most {limits.MAX_NODES} nodes", len(graph.node))
    if graph.sparse_initializer:
        raise Error("sparse initializers are not supported")

    reader = _TensorReader(path.parent)
    constants = {
        _decode_text(tensor.name): reader.read_array(tensor) for tensor in graph.initializer
    }
    inputs = tuple(
        _read_input(info) for info in graph.input if _decode_text(info.name) not in constants
    )
    outputs = tuple(_decode_text(info.name) for info in graph.output)
    nodes = [_read_node(node, reader) for node in graph.node]
    _check_names([*constants, *(input.name for input in inputs)], nodes, outputs)
    return Model(opsets[0], inputs, outputs, constants, _remove_dead_nodes(nodes, outputs))


def get_numpy_dtype(code: int) -> np.dtype[Any]:
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise Error(f"element type {code} is unknown")
    return onnx.helper.tensor_dtype_to_np_dtype(code)


class _TensorReader:
    """Reads the tensors of a model in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.remaining_bytes: dict[Path, int] = {}  # the read budget of each data file

    def read_array(self, tensor: onnx.TensorProto) -> Array:
        try:
            dtype = get_numpy_dtype(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise create_mismatch_error("shape", "no negative extent", list(tensor.dims))
            if uses_external_data(tensor):
                return self._read_external(tensor, dtype).reshape(tensor.dims)
            return numpy_helper.to_array(tensor)
        except (Error, OSError, TypeError, ValueError) as error:
            raise Error(f"tensor {tensor.name!r}: {error}") from None

    def resolve_file(self, location: str) -> Path:
        try:
            file = (self.directory / location).resolve()
            exists = file.is_file()
        except (OSError, RuntimeError, ValueError):  # too long, a symlink loop, a null character
            raise Error(f"external data {location!r} is not a valid file name") from None
        if not file.is_relative_to(self.directory):
            raise Error(f"external data {location!r} is outside the model's directory")
        if not exists:
            raise Error(f"external data {location!r} is missing: keep that file beside the model")
        return file

    def _read_external(self, tensor: onnx.TensorProto, dtype: np.dtype[Any]) -> Array:
        entries = _get_external_entries(tensor)
        location = entries.get("location", "")
        file = self.resolve_file(location)
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            byte_range = f"bytes {offset} to {offset + length}"
            raise Error(f"external data {location!r} is truncated: it has {size}, not {byte_range}")
        # Tensors may overlap, but the total is limited so that a small file cannot exhaust memory.
        self.remaining_bytes[file] = (
            self.remaining_bytes.get(file, size + limits.MAX_FOLDED_BYTES) - length
        )
        if self.remaining_bytes[file] < 0:
            raise Error(f"external data {location!r} is named by too many overlapping tensors")
        return np.fromfile(file, dtype, length // dtype.itemsize, offset=offset)


def _get_external_entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: _decode_text(entry.value) for entry in tensor.external_data}


def _decode_text(text: str | bytes) -> str:
    """Protobuf returns bytes for a string that is not valid UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="backslashreplace")


def _read_input(info: onnx.ValueInfoProto) -> Input:
    name, tensor = _decode_text(info.name), info.type.tensor_type
    if not tensor.HasField("shape"):
        raise create_mismatch_error(f"input {name!r}", "a tensor of known rank", "none")
    dtype = get_numpy_dtype(tensor.elem_type)
    if dtype not in DTYPES:
        raise create_mismatch_error(f"input {name!r}", "float32, float16 or bfloat16", dtype)
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else _decode_text(dim.dim_param) or f"{name}.{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return Input(name, DTYPES[dtype], shape)


def _read_node(node: onnx.NodeProto, reader: _TensorReader) -> OnnxNode:
    inputs, outputs = tuple(map(_decode_text, node.input)), tuple(map(_decode_text, node.output))
    domain = "" if node.domain in ("", "ai.onnx") else f"{_decode_text(node.domain)}."
    attributes = {_decode_text(item.name): _read_attribute(item, reader) for item in node.attribute}
    name = _decode_text(node.name) or next(iter(outputs), "")
    return OnnxNode(name, domain + _decode_text(node.op_type), inputs, outputs, attributes)


def _read_attribute(item: onnx.AttributeProto, reader: _TensorReader) -> object:
    """Returns None for the attribute types that no supported operator has, such as graphs."""
    if item.type == item.TENSOR:
        return reader.read_array(item.t)
    return convert_attribute(item)


def convert_attribute(item: onnx.AttributeProto) -> object:
    values: dict[int, object] = {
        item.FLOAT: item.f,
        item.INT: item.i,
        item.STRING: _decode_text(item.s),
        item.FLOATS: list(item.floats),
        item.INTS: tuple(item.ints),
    }
    return values.get(item.type)


def _check_names(input_names: list[str], nodes: list[OnnxNode], outputs: tuple[str, ...]) -> None:
    defined = {""}

    def define_name(name: str) -> None:
        if name in defined:
            raise Error(f"tensor {name!r} is defined twice")
        defined.add(name)

    for name in input_names:
        define_name(name)
    for node in nodes:
        for name in node.inputs:
            if name not in defined:
                raise Error(f"node {node.name!r} reads {name!r} before it is defined")
        for name in filter(None, node.outputs):
            define_name(name)
    for name in outputs:
        if not name or name not in defined:
            raise Error(f"output {name!r} is not defined")


def _remove_dead_nodes(nodes: list[OnnxNode], outputs: tuple[str, ...]) -> tuple[OnnxNode, ...]:
    names, live_nodes = set(outputs), []
    for node in reversed(nodes):
        if names.intersection(node.outputs):
            names.update(filter(None, node.inputs))
            live_nodes.append(node)
    return tuple(reversed(live_nodes))
