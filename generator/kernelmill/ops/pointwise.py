"""Pointwise functions. Each has a float64 reference and an independent, fusible formula."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kernelmill.errors import create_mismatch_error
from kernelmill.ir.expr import Expr, make_call, make_constant, make_operand
from kernelmill.ir.graph import Op
from kernelmill.ir.tensor import Array, DType, TensorType


@dataclass(frozen=True)
class Function:
    """Both callables take the input tensors, then the node's parameters."""

    reference: Callable[..., Array]
    formula: Callable[..., Expr]


def _wrap_primitive(reference: Callable[..., Array], name: str) -> Function:
    return Function(reference, partial(make_call, name))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _clip(x: Expr, low: float, high: float) -> Expr:
    # x is the second operand, because `clamp_min` and `clamp_max` propagate a NaN only from it.
    if low > -math.inf:
        x = make_call("clamp_min", low, x)
    return make_call("clamp_max", high, x) if high < math.inf else x


def _replace_negative(x: Expr, negative: Expr) -> Expr:
    return make_call("select", make_call("less", x, 0), negative, x)


_erf = np.vectorize(math.erf, otypes=[float])
_TANH_SCALE = math.sqrt(2 / math.pi)

FUNCTIONS = {
    "identity": Function(lambda x: x, lambda x: x),
    "add": Function(np.add, lambda a, b: a + b),
    "sub": _wrap_primitive(np.subtract, "sub"),
    "mul": _wrap_primitive(np.multiply, "mul"),
    "div": _wrap_primitive(np.divide, "div"),
    "max": _wrap_primitive(np.maximum, "max"),
    "min": _wrap_primitive(np.minimum, "min"),
    "pow": _wrap_primitive(np.power, "pow"),
    "neg": _wrap_primitive(np.negative, "neg"),
    "abs": _wrap_primitive(np.abs, "abs"),
    "sqrt": _wrap_primitive(np.sqrt, "sqrt"),
    "floor": _wrap_primitive(np.floor, "floor"),
    "round": _wrap_primitive(np.rint, "round"),
    "exp": _wrap_primitive(np.exp, "exp"),
    "log": _wrap_primitive(np.log, "log"),
    "sin": _wrap_primitive(np.sin, "sin"),
    "cos": _wrap_primitive(np.cos, "cos"),
    "tanh": _wrap_primitive(np.tanh, "tanh"),
    "erf": _wrap_primitive(_erf, "erf"),
    "sigmoid": _wrap_primitive(_sigmoid, "sigmoid"),
    "silu": _wrap_primitive(lambda x: x * _sigmoid(x), "silu"),
    "ceil": Function(np.ceil, lambda x: -make_call("floor", -x)),
    "reciprocal": Function(np.reciprocal, lambda x: make_constant(1) / x),
    "clip": Function(lambda x, low, high: np.minimum(np.maximum(x, low), high), _clip),
    "relu": Function(lambda x: np.maximum(x, 0), lambda x: _clip(x, 0, math.inf)),
    "relu6": Function(lambda x: np.clip(x, 0, 6), lambda x: _clip(x, 0, 6)),
    # The slope is a parameter for LeakyRelu and a tensor for PRelu.
    "leaky_relu": Function(
        lambda x, slope: np.where(x < 0, x * slope, x),
        lambda x, slope: _replace_negative(x, x * slope),
    ),
    "elu": Function(
        lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        lambda x, alpha: _replace_negative(x, make_call("expm1", x) * alpha),
    ),
    "softplus": Function(
        lambda x: np.logaddexp(x, 0),
        lambda x: (
            _clip(x, 0, math.inf)
            + make_call("log1p_of_fraction", make_call("exp", -make_call("abs", x)))
        ),
    ),
    "hard_sigmoid": Function(
        lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1),
        lambda x, alpha, beta: _clip(x * alpha + beta, 0, 1),
    ),
    "hard_swish": Function(
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1), lambda x: x * _clip(x * (1 / 6) + 0.5, 0, 1)
    ),
    "expm1": _wrap_primitive(np.expm1, "expm1"),
    "log1p": _wrap_primitive(np.log1p, "log1p"),
    "where_positive": Function(
        lambda if_true, if_false, x: np.asarray(np.where(x > 0, if_true, if_false)),
        lambda if_true, if_false, x: make_call(
            "select", make_call("less", 0, x), if_true, if_false
        ),
    ),
    "gelu": Function(
        lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
        lambda x: x * make_call("sigmoid", make_call("normal_logit", x)),
    ),
    "gelu_tanh": Function(
        lambda x: x * (1 + np.tanh(_TANH_SCALE * (x + 0.044715 * x**3))) / 2,
        lambda x: x * make_call("sigmoid", x * (x * x * (0.08943 * _TANH_SCALE) + 2 * _TANH_SCALE)),
    ),
}


@dataclass(frozen=True)
class Pointwise(Op):
    """A function of FUNCTIONS, over inputs that broadcast as in NumPy."""

    function: str
    parameters: tuple[float, ...] = ()
    dtype: DType | None = None  # a cast; otherwise the result has the first input's type

    is_elementwise = True

    def infer_types(self, inputs: Sequence[TensorType]) -> tuple[TensorType, ...]:
        shapes = [type.shape for type in inputs]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise create_mismatch_error(
                "inputs", "shapes that broadcast", [list(s) for s in shapes]
            ) from None
        output_type = max(inputs, key=lambda type: type.shape == shape)
        return (replace(output_type, shape=shape, dtype=self.dtype or inputs[0].dtype),)

    def compute_reference(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        y = np.asarray(FUNCTIONS[self.function].reference(*inputs, *self.parameters))
        return (y.astype(self.dtype.numpy).astype(np.float64) if self.dtype else y,)

    def create_expr(self, arity: int) -> Expr:
        return FUNCTIONS[self.function].formula(*map(make_operand, range(arity)), *self.parameters)
