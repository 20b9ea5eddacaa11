"""Each rewrite applies to its pattern only, and preserves the result."""

import numpy as np
import pytest

from kernelmill import reference
from kernelmill.transforms.simplify import simplify
from support import kernel_runner, models

IMAGE = "(float[2,6,4,5] x) => (y)"
TOKENS = "(float[2,7,4] q, float[2,4,9] k, float[2,9,3] v, float[7,9] m) => (y)"
THETA = "(float[2,3,4,5] x, float[2,2,3] t) => (y)"
NORM = "a = Reshape(x, groups) n = InstanceNormalization(a, three, three) g = Reshape(n, whole)"
UPSAMPLE = 'u = Resize<mode="nearest">(x, , twice)'

CONSTANTS = {
    "w": (6, 6, 3, 3),
    "halves": (6, 3, 3, 3),
    "matrix": (5, 8),
    "six": (6,),
    "three": (3,),
    "eight": (8,),
    "channels": (6, 1, 1),
    "columns": (5,),
    "variance": np.linspace(0.5, 2, 6),
    "zero": 0.0,
    "one": 1.0,
    "half": 0.5,
    "root2": 2**0.5,
    "huge": 3e38,
    "groups": [2, 3, -1],
    "whole": [2, 6, 4, 5],
    "size": [2, 3, 6, 7],
    "spatial": [0, 0, 0, 1, 0, 0, 2, 1],
    "twice": [1.0, 1.0, 2.0, 2.0],
    "uneven": [1.0, 1.0, 1.5, 2.0],
    "doubled": [0, 0, 1, 1, 2, 2, 3, 3],
}

# The signature, the nodes, and the operators that are expected after simplification.
CASES = [
    (IMAGE, "a = Div(x, one) b = Add(zero, a) c = Relu(b) y = Identity(c)", "relu"),
    (IMAGE, "y = Sub(zero, x)", "sub"),
    (IMAGE, "y = Mul(x, one)", "identity"),
    (IMAGE, "a = Transpose(x) b = Transpose(a) y = Relu(b)", "relu"),
    (IMAGE, "a = Reshape(x, groups) b = Reshape(a, whole) y = Relu(b)", "relu"),
    (IMAGE, "a = GlobalMaxPool(x) b = Expand(a, whole) y = Div(x, b)", "Reduce div"),
    (IMAGE, "a = GlobalMaxPool(x) b = Expand(a, whole) y = Exp(b)", "Reduce Expand exp"),
    (IMAGE, "s = Sigmoid(x) y = Mul(s, x)", "silu"),
    (IMAGE, "r = Relu(x) s = Sigmoid(r) y = Mul(x, s)", "relu sigmoid mul"),
    (IMAGE, "a = Div(x, root2) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)", "gelu"),
    (IMAGE, "a = Div(x, root2) e = Erf(a) g = Add(one, e) p = Mul(half, g) y = Mul(x, p)", "gelu"),
    (IMAGE, "a = Div(x, root2) e = Erf(a) g = Add(e, one) y = Mul(x, g)", "div erf add mul"),
    (IMAGE, f"{NORM} s = Mul(g, channels) y = Add(s, channels)", "GroupNorm"),
    (IMAGE, f"{NORM} y = Mul(g, columns)", "GroupNorm mul"),
    (IMAGE, "c = Conv(x, w) y = BatchNormalization(c, six, six, six, variance)", "Conv"),
    (IMAGE, "c = ConvTranspose<group=2>(x, halves, six) y = Div(c, channels)", "ConvTranspose"),
    (IMAGE, "c = Conv(x, w) y = Div(channels, c)", "Conv div"),
    (IMAGE, "c = Conv(x, w) y = Mul(c, huge)", "Conv mul"),
    (IMAGE, "c = Conv(x, w) s = Mul(c, channels) y = Add(s, c)", "Conv mul add"),
    (IMAGE, "p = MatMul(x, matrix) s = Mul(p, eight) y = Add(s, eight)", "MatMul add"),
    (IMAGE, "p = Pad(x, spatial) y = Conv<pads=[1,0,0,1]>(p, w)", "Conv"),
    (IMAGE, "p = Pad(x, spatial, one) y = Conv(p, w)", "Pad Conv"),
    (IMAGE, 'p = Pad<mode="edge">(x, spatial) y = Conv(p, w)', "Pad Conv"),
    (IMAGE, f"{UPSAMPLE} p = Pad(u, spatial) y = Conv(p, w)", "Conv"),
    (IMAGE, f"p = Pad(x, spatial) {UPSAMPLE.replace('(x', '(p')} y = Conv(u, w)", "Pad Conv"),
    (IMAGE, f"{UPSAMPLE} y = Conv<strides=[2,1]>(u, w)", "Resize Conv"),
    (IMAGE, f"{UPSAMPLE} y = Conv<group=2>(u, halves)", "Resize Conv"),
    (IMAGE, f"{UPSAMPLE} c = Conv<pads=[1,1,1,1]>(u, w) y = Add(c, u)", "Resize Conv add"),
    (IMAGE, f"{UPSAMPLE.replace('twice', 'uneven')} y = Conv(u, w)", "Resize Conv"),
    (IMAGE, f"{UPSAMPLE.replace('nearest', 'linear')} y = Conv(u, w)", "Resize Conv"),
    (
        IMAGE,
        "a = Transpose(x) g = Gather<axis=1>(a, doubled) u = Transpose(g) y = Conv(u, w)",
        "Conv",
    ),
    (THETA, "g = AffineGrid(t, size) y = GridSample(x, g)", "AffineSample"),
    (
        THETA,
        "g = AffineGrid<align_corners=1>(t, size) y = GridSample(x, g)",
        "AffineGrid GridSample",
    ),
    (
        TOKENS,
        "h = Mul(q, half) p = MatMul(h, k) s = Div(p, root2) a = Add(m, s) e = Softmax(a)"
        " y = MatMul(e, v)",
        "Transpose Reshape Reshape Reshape Reshape Attention Reshape",
    ),
    (TOKENS, "p = MatMul(q, k) e = Softmax<axis=1>(p) y = MatMul(e, v)", "MatMul Softmax MatMul"),
    (TOKENS, "p = MatMul(q, k) e = LogSoftmax(p) y = MatMul(e, v)", "MatMul Softmax MatMul"),
    (
        IMAGE.replace("(y)", "(c, y, z)"),
        "c = Conv(x, w) y = Mul(c, half) z = Identity(y)",
        "Conv mul identity",
    ),
]


@pytest.mark.parametrize(
    ("signature", "nodes", "expected_ops"), CASES, ids=[case[1] for case in CASES]
)
def test_rewrite(signature, nodes, expected_ops):
    problem = models.parse_problem(f"{signature} {{ {nodes} }}", **CONSTANTS)
    before, after = problem.graph, simplify(problem.graph)
    assert [
        getattr(n.op, "function", type(n.op).__name__) for n in after.nodes
    ] == expected_ops.split()
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    inputs = kernel_runner.create_random_inputs(problem)
    for pair in zip(
        *(reference.evaluate_graph(graph, inputs) for graph in (after, before)), strict=True
    ):
        assert models.compute_relative_l2(*pair) < 1e-6
