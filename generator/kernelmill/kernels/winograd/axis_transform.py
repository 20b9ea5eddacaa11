"""A Winograd transform along one axis, as one expression for each output vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from kernelmill.ir.expr import Expr
from kernelmill.ir.index_expr import Index, make_variable, min_index
from kernelmill.ir.tensor import C0, DType, ceil_div
from kernelmill.targets.target import Target


@dataclass(frozen=True)
class AxisTransform:
    """Strides are in elements."""

    formulas: tuple[Expr, ...]
    input_count: int
    source_stride: int
    destination_stride: int
    source_dtype: DType = DType.F32

    @property
    def output_count(self) -> int:
        return len(self.formulas)

    @property
    def is_identity(self) -> bool:
        """Whether each output equals the input with the same index."""
        return all(f.function == "operand" and f.index == i for i, f in enumerate(self.formulas))

    @property
    def used_inputs(self) -> list[int]:
        """The indices of the inputs that any formula reads."""
        return sorted(
            {e.index for e in _collect_subexpressions(self.formulas) if e.function == "operand"}
        )

    def estimate_cycles(self, target: Target) -> float:
        multiply_count, add_count = _count_operations(self.formulas)
        move_count = self.input_count + self.output_count
        if not target.is_hosted:
            return (
                (multiply_count + add_count) / target.fmas_per_cycle
                + move_count / target.loads_per_cycle
                + 4
            )
        return max(multiply_count / target.fmas_per_cycle, self.output_count, move_count / 2) + 1


def count_active_lanes(is_always_full: bool, remaining_count: Index) -> Index:
    vector_length = make_variable("KM_LANES")
    return vector_length if is_always_full else min_index(vector_length, remaining_count)


def pad_leading_dimension(target: Target, float_count: int) -> int:
    """Rounds a stride up to an odd number of cache lines, which avoids cache set conflicts."""
    return (ceil_div(float_count, C0) | 1) * C0 if target.l1_bytes else float_count


@cache
def _count_operations(formulas: tuple[Expr, ...]) -> tuple[int, int]:
    """Returns the counts of distinct multiplications (including FMAs) and of additions."""
    functions = [expr.function for expr in _collect_subexpressions(formulas) if expr.args]
    add_count = functions.count("add") + functions.count("sub")
    return len(functions) - add_count, add_count


def _collect_subexpressions(exprs: Sequence[Expr]) -> set[Expr]:
    return {inner for expr in exprs for inner in (expr, *_collect_subexpressions(expr.args))}
