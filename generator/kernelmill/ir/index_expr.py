"""Integer expressions for indices, extents and offsets that are known only at run time.

An `Index` is an `int` wherever its value is known, so the same arithmetic lowers constant and
run-time extents. `//` and `%` print as C's operators, so their dividends must not be negative.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import TypeAlias

Index: TypeAlias = "int | IndexExpr"


@dataclass(frozen=True)
class _Operation:
    """A term that is not affine. `pattern` is its C text, with a field for each operand."""

    pattern: str
    operands: tuple[Index, ...] = ()
    is_infix: bool = False  # with the precedence of a product
    is_compound: bool = False  # C text that needs parentheses in any product

    def __str__(self) -> str:
        if not self.is_infix:
            return self.pattern.format(*self.operands) if self.operands else self.pattern
        left, right = self.operands
        return self.pattern.format(_format_factor(left, is_leftmost=True), _format_factor(right))


@dataclass(frozen=True)
class IndexExpr:
    """The sum of `constant` and of terms with non-zero coefficients, in order of first use."""

    terms: tuple[tuple[_Operation, int], ...]
    constant: int = 0

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return IndexExpr(self.terms, self.constant + other)
        coefficients = dict(self.terms)
        for term, coefficient in other.terms:
            coefficients[term] = coefficients.get(term, 0) + coefficient
        terms = tuple((term, value) for term, value in coefficients.items() if value)
        constant = self.constant + other.constant
        return IndexExpr(terms, constant) if terms else constant

    def __radd__(self, other: int) -> Index:
        return self + other

    def __neg__(self) -> "IndexExpr":
        return IndexExpr(tuple((term, -value) for term, value in self.terms), -self.constant)

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: Index) -> Index:
        """A sum stays in parentheses, which reads better than its distributed form."""
        if isinstance(other, IndexExpr):
            return _create_term("{} * {}", self, other, is_infix=True)
        if other in (-1, 0, 1):
            return (-self, 0, self)[other + 1]
        if len(self.terms) > 1 or self.constant:
            return IndexExpr(((_Operation("({})", (self,)), other),))
        ((term, coefficient),) = self.terms
        return IndexExpr(((term, coefficient * other),))

    def __rmul__(self, other: int) -> Index:
        return self * other

    def __floordiv__(self, divisor: Index) -> Index:
        return self if divisor == 1 else _create_term("{} / {}", self, divisor, is_infix=True)

    def __rfloordiv__(self, dividend: int) -> Index:
        return dividend and _create_term("{} / {}", dividend, self, is_infix=True)

    def __mod__(self, divisor: Index) -> Index:
        return 0 if divisor == 1 else _create_term("{} % {}", self, divisor, is_infix=True)

    def __rmod__(self, dividend: int) -> Index:
        return dividend and _create_term("{} % {}", dividend, self, is_infix=True)

    def __str__(self) -> str:
        """The C text, without outer parentheses."""
        signed = [(value, _format_term(term, value)) for term, value in self.terms]
        if self.constant:
            is_minuend = signed[0][0] < 0 < self.constant  # "8 - x" reads better than "-x + 8"
            signed.insert(
                0 if is_minuend else len(signed), (self.constant, str(abs(self.constant)))
            )
        text = " ".join(f"{'-' if value < 0 else '+'} {term}" for value, term in signed)
        return text[2:] if text[0] == "+" else f"-{text[2:]}"


def _create_term(pattern: str, *operands: Index, is_infix: bool = False) -> IndexExpr:
    return IndexExpr(((_Operation(pattern, operands, is_infix), 1),))


def _format_term(term: _Operation, coefficient: int) -> str:
    """Without the sign of `coefficient`."""
    is_grouped = (term.is_compound and coefficient != 1) or (term.is_infix and coefficient < 0)
    text = f"({term})" if is_grouped else str(term)
    return text if abs(coefficient) == 1 else f"{text} * {abs(coefficient)}"


def _format_factor(index: Index, is_leftmost: bool = False) -> str:
    """C's products associate to the left, so only the leftmost factor may itself be one."""
    if isinstance(index, int):
        return str(index)
    (term, coefficient), *others = index.terms
    is_primary = coefficient == 1 and not term.is_infix
    is_sum = bool(others or index.constant) or (term.is_compound and coefficient == 1)
    return f"({index})" if is_sum or not (is_primary or is_leftmost) else str(index)


def make_variable(name: str) -> IndexExpr:
    """`name` is a C variable, a member or an array element."""
    return _create_term(name)


def wrap_text(text: str) -> IndexExpr:
    """An opaque term, for an index that a template spells as C text."""
    depths = accumulate((character == "(") - (character == ")") for character in text)
    is_compound = (" ", 0) in zip(text, depths, strict=True)
    return IndexExpr(((_Operation(text, is_compound=is_compound), 1),))


def make_variables(names: str) -> tuple[IndexExpr, ...]:
    """One for each name in a space-separated list."""
    return tuple(map(make_variable, names.split()))


def min_index(first: Index, second: Index) -> Index:
    if isinstance(first, int) and isinstance(second, int):
        return min(first, second)
    return first if first == second else _create_term("km_min_index({}, {})", first, second)


def max_index(first: Index, second: Index) -> Index:
    if isinstance(first, int) and isinstance(second, int):
        return max(first, second)
    return first if first == second else _create_term("km_max_index({}, {})", first, second)


def clamp_index(index: Index, lower: Index, upper: Index) -> Index:
    if isinstance(index, int) and isinstance(lower, int) and isinstance(upper, int):
        return max(lower, min(index, upper))
    return _create_term("km_clamp_index({}, {}, {})", index, lower, upper)


def ceil_div_index(total: Index, size: int) -> Index:
    if isinstance(total, int):
        return -(-total // size)
    return total if size == 1 else _create_term("km_ceil_div({}, {})", total, size)


def divmod_unsigned(index: Index, divisor: int) -> tuple[Index, Index]:
    """Tells the compiler that `index` is not negative, so a power of two is a shift and a mask."""
    if isinstance(index, int):
        return divmod(index, divisor)
    unsigned = _create_term(f"(size_t){_format_factor(index)}")
    quotient, remainder = (
        _create_term("(km_index)({})", part) for part in (unsigned // divisor, unsigned % divisor)
    )
    return quotient, remainder


def multiply_indices(factors: Iterable[Index]) -> Index:
    """With the constant factors folded into one, which comes last."""
    factors = list(factors)
    product: Index = 1
    for factor in factors:
        if isinstance(factor, IndexExpr):
            product = product * factor
    return product * prod(factor for factor in factors if isinstance(factor, int))


def linearize_index(indices: Iterable[Index], strides: Iterable[Index]) -> Index:
    total: Index = 0
    for index, stride in zip(indices, strides, strict=True):
        total = total + index * stride
    return total


def delinearize_index(index: Index, extents: Sequence[Index]) -> list[Index]:
    """The coordinates of a row-major `index`, which is less than the product of `extents`."""
    coordinates: list[Index] = []
    for axis, extent in enumerate(extents):
        coordinate = index // multiply_indices(extents[axis + 1 :])
        is_outermost = multiply_indices(extents[:axis]) == 1
        coordinates.append(
            0 if extent == 1 else coordinate if is_outermost else coordinate % extent
        )
    return coordinates


def clamp_tile_extent(total: Index, tile_size: int, start: Index) -> Index:
    """The extent of the tile at `start`, which is a multiple of `tile_size` below `total`."""
    if isinstance(total, int) and (total <= tile_size or total % tile_size == 0):
        return min(total, tile_size)
    return min_index(tile_size, total - start)
