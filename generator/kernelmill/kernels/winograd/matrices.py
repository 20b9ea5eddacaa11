"""Derives Winograd's matrices for one axis, and factors their arithmetic.

For inputs d and weights g, the outputs are A^T (repeat(G g) * (B^T d)), where B^T is
`input_matrix`, G is `weight_matrix` and A^T is `output_matrix`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from itertools import pairwise

import numpy as np

from kernelmill.ir.expr import Expr, make_call, make_constant, make_operand
from kernelmill.ir.index_expr import Index, clamp_index
from kernelmill.ir.tensor import Array, ceil_div

# The non-negative interpolation points for each alpha. Their negatives and infinity complete the
# set. Each set minimizes the error amplification among pairs +-p, which share subexpressions.
_INTERPOLATION_POINTS = {
    3: "1",
    4: "0 1",
    5: "3/8 5/4",
    6: "0 5/8 3/2",
    7: "1/4 7/8 7/4",
    8: "0 1/2 1 2",
    9: "1/4 5/8 5/4 9/4",
    10: "0 3/8 7/8 5/4 9/4",
}
# On an upsampled input, the transformed value at the point -1 is zero, so these sets include it.
_UPSAMPLING_POINTS = _INTERPOLATION_POINTS | {6: "0 1 2", 10: "0 1/2 1 3/2 5/2"}

MAX_ALPHA = max(_INTERPOLATION_POINTS)


@dataclass(frozen=True, eq=False)
class Transform:
    """F(output_size, kernel_size) along one axis, with `alpha` points. The matrices hold exact
    fractions."""

    input_matrix: Array  # alpha x input_size
    weight_matrix: Array  # weight_count x kernel_size
    weight_repeats: tuple[int, ...]  # for each weight row, the adjacent points that share it
    output_matrix: Array  # output_size x alpha
    input_step: int  # the input distance between adjacent tiles
    input_start: int  # the first input of the first tile
    phase_count: int  # equal groups of points, which are summed before the output transform

    @property
    def output_size(self) -> int:
        return int(self.output_matrix.shape[0])

    @property
    def alpha(self) -> int:
        return int(self.input_matrix.shape[0])

    @property
    def weight_count(self) -> int:
        return len(self.weight_repeats)

    @property
    def merged_alpha(self) -> int:
        """The point count after the phases are summed."""
        return self.alpha // self.phase_count

    @property
    def input_size(self) -> int:
        return int(self.input_matrix.shape[1])

    @property
    def kernel_size(self) -> int:
        return int(self.weight_matrix.shape[1])

    def get_weight_row(self, point: Index) -> Index:
        """Returns the row of `weight_matrix` that `point` multiplies."""
        row, first_point = point, 0
        for repeat_count in self.weight_repeats:
            if repeat_count > 1:
                row -= clamp_index(point - first_point, 0, repeat_count - 1)
            first_point += repeat_count
        return row

    @cached_property
    def amplification(self) -> float:
        """The outputs' relative error divided by that of each point's accumulator, for random
        weights."""
        return float(np.sqrt(self._error_variances.mean()))

    @cached_property
    def worst_amplification(self) -> float:
        """The maximum amplification over all outputs, for weights with a single non-zero tap."""
        return float(np.sqrt(self._error_variances.max()))

    @cached_property
    def corner_variances(self) -> Array:
        """The maximum squared amplification, indexed by (half of the outputs, tap). It occurs at
        the tile's first or last output."""
        halves = np.array_split(self._error_variances, min(2, self.output_size))
        return np.stack([half.max(axis=0) for half in halves])

    @cached_property
    def max_growth(self) -> float:
        """An upper bound of any intermediate value, divided by max|input| * sum|weight|."""
        matrices = self.input_matrix, self.weight_matrix, self.output_matrix
        return float(np.prod([max(1, abs(matrix).sum(axis=1).max()) for matrix in matrices]))

    @property
    def _error_variances(self) -> Array:
        weight = self.weight_matrix.repeat(self.weight_repeats, axis=0)
        a, b, g = (m.astype(float) ** 2 for m in (self.output_matrix, self.input_matrix, weight))
        return np.asarray(a * b.sum(1) @ g)

    @cached_property
    def input_formulas(self) -> tuple[Expr, ...]:
        return _factor_row_pairs(self.input_matrix)

    @cached_property
    def weight_formulas(self) -> tuple[Expr, ...]:
        return _factor_row_pairs(self.weight_matrix)

    @cached_property
    def output_formulas(self) -> tuple[Expr, ...]:
        return _factor_column_pairs(self.output_matrix[:, : self.merged_alpha])


@cache
def derive_transform(
    output_size: int,
    kernel_size: int,
    stride: int,
    upsample: int,
    padding_before: int,
    merges_phases: bool = False,
) -> Transform | None:
    """Decomposes a strided kernel into phases, each a shorter kernel of stride 1.

    If `merges_phases`, all phases use the points of the longest phase, so they share one output
    transform. With an `output_size` of 1, each tap is then a phase. Returns None if alpha would
    exceed MAX_ALPHA.
    """
    period = kernel_size if merges_phases and output_size == 1 else stride
    phases = [range(phase, kernel_size, period) for phase in range(min(period, kernel_size))]
    if output_size > 1 and output_size + len(phases[0]) - 1 > MAX_ALPHA:
        return None
    input_size = (output_size - 1) * stride + kernel_size
    blocks = []
    for phase in phases:
        points = _UPSAMPLING_POINTS if upsample > 1 else _INTERPOLATION_POINTS
        b, g, a = _derive_toom_cook(output_size, len(phases[0] if merges_phases else phase), points)
        wide_b = np.zeros((len(b), input_size), object)
        wide_g = np.zeros((len(g), kernel_size), object)
        phase_input_size = output_size + len(phase) - 1
        wide_b[:, phase.start :: period][:, :phase_input_size] = b[:, :phase_input_size]
        wide_g[:, phase.start :: period] = g[:, : len(phase)]
        blocks.append((wide_b, wide_g, a.T))
    b, g, a = (np.vstack(parts) for parts in zip(*blocks, strict=True))

    input_start = -ceil_div(padding_before, upsample)
    distinct_inputs = [
        i for i in range(input_size) if i == 0 or (i - padding_before) % upsample == 0
    ]
    b = np.add.reduceat(b, distinct_inputs, axis=1)  # merges the upsampled copies
    nonzero_rows = [i for i, row in enumerate(b) if row.any()]
    b, g, a = b[nonzero_rows], g[nonzero_rows], a[nonzero_rows]
    for i, row in enumerate(b):  # a unit coefficient saves a multiplication
        scale = row[np.flatnonzero(row)[-1]]
        b[i], g[i] = row / Fraction(scale), g[i] * scale
    # A phase of one tap has the same weight at all points. Merged phases must keep equal shapes.
    distinct_rows = [
        i for i in range(len(g)) if merges_phases or i == 0 or (g[i] != g[i - 1]).any()
    ]
    weight_repeats = tuple(end - first for first, end in pairwise([*distinct_rows, len(g)]))
    g = g[distinct_rows]
    input_step = output_size * stride // upsample
    return Transform(
        b, g, weight_repeats, a.T, input_step, input_start, len(phases) if merges_phases else 1
    )


def _derive_toom_cook(
    output_size: int, kernel_size: int, point_table: dict[int, str]
) -> tuple[Array, Array, Array]:
    alpha = output_size + kernel_size - 1
    if output_size == 1 or kernel_size == 1:  # no multiplication can be saved
        identity = np.eye(alpha, dtype=int).astype(object)
        ones = np.ones((alpha, 1), int).astype(object)
        return (identity, identity, ones.T) if output_size == 1 else (identity, ones, identity)
    magnitudes = [Fraction(text) for text in point_table[alpha].split()]
    points = list(dict.fromkeys(sign * p for p in magnitudes for sign in (1, -1)))

    def expand_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        """The coefficients of the polynomial with these roots, lowest first."""
        polynomial = [Fraction(1)] + [Fraction(0)] * (alpha - 1)
        for root in roots:
            shifted = [Fraction(0), *polynomial[:-1]]
            polynomial = [s - root * p for s, p in zip(shifted, polynomial, strict=True)]
        return polynomial

    def create_vandermonde(length: int) -> Array:
        rows = [[p**i for i in range(length)] for p in points]
        return np.array([*rows, [0] * (length - 1) + [1]], object)

    other_points = [[q for q in points if q != p] for p in points]
    b = np.array([*map(expand_roots, other_points), expand_roots(points)], object)
    g = create_vandermonde(kernel_size)
    for i, point in enumerate(points):
        for other in other_points[i]:
            g[i] /= point - other
    return b, g, create_vandermonde(output_size).T


def _find_mirrored_pairs(rows: Array) -> dict[int, int]:
    """Maps i to i + 1 for adjacent rows that differ only in signs, as the rows of +p and -p do."""
    pairs: dict[int, int] = {}
    for i in range(len(rows) - 1):
        first, second = rows[i], rows[i + 1]
        is_mirrored = (abs(first) == abs(second)).all() and (first + second).any()
        if i - 1 not in pairs and is_mirrored and (first - second).any():
            pairs[i] = i + 1
    return pairs


def _factor_row_pairs(matrix: Array) -> tuple[Expr, ...]:
    """A pair of rows is an even part plus and minus an odd part."""
    operands = [make_operand(i) for i in range(matrix.shape[1])]
    results = [_create_weighted_sum(row, operands) for row in matrix]
    for i, j in _find_mirrored_pairs(matrix).items():
        even, odd = (matrix[i] + matrix[j]) / 2, (matrix[i] - matrix[j]) / 2
        scale = odd[np.flatnonzero(odd)[-1]]
        parts = [_create_weighted_sum(even, operands), _create_weighted_sum(odd / scale, operands)]
        results[i] = _create_weighted_sum([1, scale], parts)
        results[j] = _create_weighted_sum([1, -scale], parts)
    return tuple(results)


def _factor_column_pairs(matrix: Array) -> tuple[Expr, ...]:
    """A pair of columns needs only the sum and the difference of its two operands."""
    matrix = matrix.copy()
    operands = [make_operand(i) for i in range(matrix.shape[1])]
    for i, j in _find_mirrored_pairs(matrix.T).items():
        first, second = matrix[:, i].copy(), matrix[:, j].copy()
        matrix[:, i], matrix[:, j] = (first + second) / 2, (first - second) / 2
        operands[i], operands[j] = operands[i] + operands[j], operands[i] - operands[j]
    return tuple(_create_weighted_sum(row, operands) for row in matrix)


def _create_weighted_sum(
    coefficients: Sequence[Fraction | int] | Array, operands: Sequence[Expr]
) -> Expr:
    terms = [(float(c), x) for c, x in zip(coefficients, operands, strict=True) if c]
    if not terms:
        return make_constant(0)
    (factor, total), *rest = sorted(terms, key=lambda term: (term[0] != 1, abs(term[0]) == 1))
    total = total if factor == 1 else make_call("mul", total, factor)
    for factor, x in rest:
        if abs(factor) == 1:
            total = make_call("add" if factor > 0 else "sub", total, x)
        else:
            total = make_call("fma" if factor > 0 else "fnma", x, abs(factor), total)
    return total
