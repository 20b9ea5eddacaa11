"""Loop fission: when to split a loop into passes that exchange a few vectors through memory."""

from kernelmill.ir.view import OutputOperand
from kernelmill.kernels.common.cost import estimate_expr_cycles
from kernelmill.targets.target import Target

_FISSION_VECTOR_COUNT = 16
_MIN_CHAIN_LENGTH = 10  # dependent operations in the epilogue


def get_fission_size(target: Target, y: OutputOperand) -> int:
    """The element count of the first pass, before the epilogue of `y` runs; 0 for no fission.

    An out-of-order core overlaps a limited number of iterations. If each iteration is one long
    dependency chain, two loops with shorter chains are faster.
    """
    is_long_chain = (
        estimate_expr_cycles(target, y.expr) * target.fmas_per_cycle >= _MIN_CHAIN_LENGTH
    )
    return (
        _FISSION_VECTOR_COUNT * target.vector_length
        if is_long_chain and target.is_hosted and target.vector_length > 1
        else 0
    )


def get_row_tile(target: Target, length: int) -> int:
    """The number of rows that each pass processes together: 1, or one per lane for short rows.

    For a short row, the scalar work between passes dominates, and a row tile vectorizes that work.
    """
    is_short_row = 4 * length * target.vector_length <= target.l1_bytes // 4
    return target.vector_length if is_short_row else 1
