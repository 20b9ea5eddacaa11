"""Problem builders and target parametrization for the tests of single operators."""

from dataclasses import replace

import pytest

from kernelmill.ir.graph import Graph, Value, create_node
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import DType, Layout
from kernelmill.ops.pointwise import Pointwise
from kernelmill.targets.target import TARGETS, get_native_target
from support.kernel_runner import HOST_TARGETS

F32, F16, BF16 = DType
PLAIN, CHANNELS_LAST, BLOCKED = Layout.PLAIN, Layout.CHANNELS_LAST, Layout.BLOCKED

on_each_width = pytest.mark.parametrize(
    "target",
    dict.fromkeys([get_native_target(), TARGETS["portable"]]),
    ids=lambda target: target.name,
)
on_every_width = pytest.mark.parametrize("target", HOST_TARGETS, ids=lambda target: target.name)


def create_chain_problem(types, *ops, layout=None):
    """Applies `ops` in sequence; the first takes all inputs. A string names a pointwise op."""
    inputs = values = tuple(Value(f"input{i}", type) for i, type in enumerate(types))
    nodes = []
    for op in ops:
        nodes.append(
            create_node(Pointwise(op) if isinstance(op, str) else op, *values, name="node")
        )
        values = nodes[-1].outputs
    if layout:
        values = (Value("output", replace(values[0].type, layout=layout)),)
        nodes[-1] = replace(nodes[-1], outputs=values)
    name = f"{', '.join(map(str, ops))} of {', '.join(map(str, types))} to {values[0].type}"
    return Problem(name, "test", Graph(inputs, values, tuple(nodes)), inputs + values)
