"""Elementwise expressions, which kernels fuse into their loads and stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Expr:
    """An operand, a constant, or a call of the SIMD layer's function `km_<function>`."""

    function: str
    args: tuple["Expr", ...] = ()
    index: int = 0
    literal: str = ""  # `float.hex`, so that -0.0 differs from 0.0 and a NaN equals itself
    size: int = field(default=1, compare=False)  # the node count, as a tree

    def __add__(self, other: "Expr | float") -> "Expr":
        if self.function == "mul":
            return make_call("fma", *self.args, other)
        return make_call("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return make_call("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return make_call("mul", self, other)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return make_call("div", self, other)

    def __neg__(self) -> "Expr":
        return make_call("neg", self)

    def substitute(self, operands: Sequence["Expr"]) -> "Expr":
        """This expression with operand i replaced by `operands[i]`."""
        if self.function == "operand":
            return operands[self.index]
        if not self.args:
            return self
        return make_call(self.function, *(arg.substitute(operands) for arg in self.args))


def make_operand(index: int) -> Expr:
    return Expr("operand", index=index)


def make_constant(value: float) -> Expr:
    return Expr("constant", literal=float(value).hex())


def make_call(function: str, *args: Expr | float) -> Expr:
    exprs = tuple(arg if isinstance(arg, Expr) else make_constant(arg) for arg in args)
    return Expr(function, exprs, size=1 + sum(arg.size for arg in exprs))


IDENTITY = make_operand(0)
