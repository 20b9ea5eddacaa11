"""Applies each node's rule in order, and reports all unsupported or invalid nodes in one error."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from kernelmill import limits
from kernelmill.errors import Error
from kernelmill.frontends.onnx import rules  # noqa: F401  (fills RULES)
from kernelmill.frontends.onnx.builder import Builder, Tensor
from kernelmill.frontends.onnx.call import RULES, NodeContext
from kernelmill.frontends.onnx.model import Model, OnnxNode
from kernelmill.ir.graph import Graph, Value, create_node
from kernelmill.ops.pointwise import Pointwise

_MAX_LISTED_NODES = 8  # for each error message


class Translator:
    """Creates a graph of `model` for each set of inputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.use_counts = Counter(name for node in model.nodes for name in node.inputs)
        self.use_counts.update(model.outputs)
        # Constants that do not depend on an input's shape are folded once, for all the graphs.
        self.shared_constants: dict[str, Tensor] = dict(model.constants)
        attributes = (value for node in model.nodes for value in node.attributes.values())
        values = (*model.constants.values(), *attributes)
        arrays = [value for value in values if isinstance(value, np.ndarray)]
        # The budget also covers one float64 copy of every weight.
        self.remaining_bytes = limits.MAX_FOLDED_BYTES + 4 * sum(array.nbytes for array in arrays)

    def translate(self, inputs: Sequence[Value]) -> Graph:
        builder = Builder(self.remaining_bytes)
        tensors = self.shared_constants | {value.name: value for value in inputs}
        errors: dict[tuple[str, str], list[str]] = defaultdict(list)
        for node in self.model.nodes:
            names = [name for name in node.inputs if name]
            if node.operator not in RULES:
                errors[node.operator, "the operator is not supported"].append(node.name)
            elif all(name in tensors for name in names) and not self._is_shared(node):
                try:
                    outputs = self._convert_node(builder, node, tensors)
                except Error as error:
                    errors[node.operator, str(error)].append(node.name)
                    continue
                tensors |= outputs
                if all(name in self.shared_constants for name in names):
                    self.shared_constants |= {
                        name: x for name, x in outputs.items() if not isinstance(x, Value)
                    }
        if errors:
            raise Error(_format_errors(errors))
        results = tuple(_add_output(builder, name, tensors[name]) for name in self.model.outputs)
        self.remaining_bytes = builder.remaining_bytes
        return Graph(tuple(inputs), results, tuple(builder.nodes))

    def _is_shared(self, node: OnnxNode) -> bool:
        return all(name in self.shared_constants for name in node.outputs)

    def _convert_node(
        self, builder: Builder, node: OnnxNode, tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        context = NodeContext(node, self.model.opset, [tensors.get(name) for name in node.inputs])
        context.check_schema()
        builder.layer_name = node.name
        try:
            with np.errstate(all="ignore"):
                result = RULES[node.operator](builder, context)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            # NumPy validates most constants: that shapes broadcast and that indices are in range.
            raise Error(f"the node is malformed ({error})") from None
        context.check_unread_attributes()
        results = result if isinstance(result, list) else [result]
        for i, name in enumerate(node.outputs[len(results) :], len(results)):
            if name and self.use_counts[name]:
                raise Error(f"output {i} is not supported")
        return {name: x for name, x in zip(node.outputs, results, strict=False) if name}


def _add_output(builder: Builder, name: str, x: Tensor) -> Value:
    """Returns a distinct value, even if `x` is an input, a constant or another output."""
    try:
        builder.nodes.append(create_node(Pointwise("identity"), builder.to_value(x), name=name))
    except Error as error:
        raise Error(f"output {name!r}: {error}") from None
    return builder.nodes[-1].outputs[0]


def _format_errors(errors: dict[tuple[str, str], list[str]]) -> str:
    lines = ["these nodes cannot be compiled:"]
    for (operator, message), names in errors.items():
        listed = ", ".join(map(repr, names[:_MAX_LISTED_NODES]))
        omitted_count = len(names) - _MAX_LISTED_NODES
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        lines.append(f"  {operator}: {message} ({listed}{suffix})")
    return "\n".join(lines)
