"""The cost terms that all kernels' estimates share, in cycles of one core."""

from dataclasses import dataclass
from itertools import pairwise
from math import hypot

from kernelmill.ir.expr import Expr
from kernelmill.ir.view import AccessPattern, Operand
from kernelmill.targets.target import Target

Rates = tuple[float, float, float]

# Cycles per byte loaded from L2, from L3 and from memory: when the core stalls on the load, and
# when a prefetch overlaps it with arithmetic. All rates are fitted to timed candidates.
STALL_RATES, PREFETCHED_RATES = (1 / 70, 1 / 20, 1 / 8), (1 / 64, 1 / 40, 1 / 14)
# Weights are read continuously, with no idle time in which prefetches could catch up.
WEIGHT_RATES = 1 / 64, 1 / 28, 1 / 7
CALL_CYCLES = 6  # to enter and leave a loop of register tiles
MOVE_OVERLAP_FACTOR = 0.6  # data movement and transform loops overlap with adjacent loops

# Below this cycle count, waking a thread takes longer than the work.
CYCLES_PER_WORKER = 20_000

_TRANSCENDENTAL = frozenset(
    ["exp", "expm1", "log", "log1p", "pow", "sin", "cos", "tanh", "erf", "sigmoid", "silu"]
)


@dataclass
class CostEstimate:
    """Accumulates the cost terms of one kernel."""

    target: Target
    arithmetic_cycles: float = 0.0
    call_count: float = 0.0
    move_cycles: float = 0.0
    stall_cycles: float = 0.0
    overlapped_cycles: float = 0.0

    def add_arithmetic(self, cycles: float, call_count: float) -> None:
        self.arithmetic_cycles += cycles
        self.call_count += call_count

    def add_moves(self, cycles: float) -> None:
        self.move_cycles += cycles

    def add_memory_traffic(
        self, nbytes: float, working_set_bytes: float, is_prefetched: bool = False
    ) -> None:
        """Adds `nbytes` of loads or stores, out of a working set of `working_set_bytes`."""
        if is_prefetched:
            self.overlapped_cycles += nbytes * _get_cycles_per_byte(
                self.target, working_set_bytes, PREFETCHED_RATES
            )
        else:
            self.stall_cycles += nbytes * _get_cycles_per_byte(
                self.target, working_set_bytes, STALL_RATES
            )

    def add_weight_traffic(self, nbytes: float, working_set_bytes: float) -> None:
        self.overlapped_cycles += estimate_weight_cycles(self.target, nbytes, working_set_bytes)

    def add_eviction_stalls(self, nbytes: float, working_set_bytes: float) -> None:
        """Adds the L2 misses of `nbytes` prefetched bytes, in a set of `working_set_bytes`."""
        self.stall_cycles += (
            nbytes * estimate_miss_rate(working_set_bytes, self.target.l2_bytes) * STALL_RATES[1]
        )

    @property
    def cycles(self) -> float:
        move_cycles = self.move_cycles * (MOVE_OVERLAP_FACTOR if self.target.is_hosted else 1)
        busy_cycles = overlap_cycles(self.arithmetic_cycles, self.overlapped_cycles)
        return busy_cycles + self.call_count * CALL_CYCLES + move_cycles + self.stall_cycles


def estimate_weight_cycles(target: Target, nbytes: float, working_set_bytes: float) -> float:
    """Cycles to prefetch `nbytes` of weights, out of a working set of `working_set_bytes`."""
    return nbytes * _get_cycles_per_byte(target, working_set_bytes, WEIGHT_RATES)


def _get_cycles_per_byte(target: Target, working_set_bytes: float, rates: Rates) -> float:
    if not target.l2_bytes:
        return 0.0
    cache_sizes = target.l1_bytes, target.l2_bytes, max(target.l2_bytes, target.l3_bytes)
    miss_rates = [*(estimate_miss_rate(working_set_bytes, size) for size in cache_sizes), 0.0]
    return sum(
        rate * (inner_rate - outer_rate)
        for rate, (inner_rate, outer_rate) in zip(rates, pairwise(miss_rates), strict=True)
    )


def estimate_miss_rate(working_set_bytes: float, cache_bytes: int) -> float:
    """The miss rate rises linearly from the point where the cache is 60% full."""
    return min(max(working_set_bytes / cache_bytes - 0.6, 0.0), 1.0)


def overlap_cycles(first_cycles: float, second_cycles: float) -> float:
    """Cycles of two concurrent activities: the maximum, plus more the closer they are."""
    return hypot(first_cycles, second_cycles)


def estimate_memory_cycles(
    target: Target, nbytes: float, working_set_bytes: float | None = None
) -> float:
    """Cycles of a kernel that only transfers `nbytes`, out of `working_set_bytes`."""
    estimate = CostEstimate(target)
    estimate.add_memory_traffic(
        nbytes, nbytes if working_set_bytes is None else working_set_bytes, is_prefetched=True
    )
    return estimate.cycles


def is_transcendental(expr: Expr) -> bool:
    return expr.function in _TRANSCENDENTAL or any(map(is_transcendental, expr.args))


def estimate_expr_cycles(target: Target, expr: Expr) -> float:
    """Cycles to evaluate `expr` on one vector."""
    operation_count = 12 if expr.function in _TRANSCENDENTAL else bool(expr.args)
    return operation_count / target.fmas_per_cycle + sum(
        estimate_expr_cycles(target, arg) for arg in expr.args
    )


def estimate_operand_cycles(
    target: Target, operand: Operand, axis: int, is_transposed: bool = False
) -> float:
    """Cycles to load or store one vector of `operand` along `axis`, with its fused expression."""
    access_count = sum(
        target.vector_length if view.get_access_pattern(axis) is AccessPattern.STRIDED else 1
        for view in operand.views
    )
    return (2 + access_count + 5 * is_transposed) / target.loads_per_cycle + estimate_expr_cycles(
        target, operand.expr
    )


def estimate_imbalance_cycles(
    target: Target, cycles: float, task_count: int, repeated_cycles: float = 0.0
) -> float:
    """The cost of load imbalance in the last tasks, and of work that every thread repeats.

    The thread count is unknown at this stage, so the result is a fraction of the loss on two
    threads plus a smaller fraction of the loss on eight.
    """
    if not target.is_hosted or cycles < 2 * CYCLES_PER_WORKER:
        return 0.0
    idle_task_count = 0.5 * (-task_count % 2) + 0.02 * (-task_count % 8)
    return cycles * idle_task_count / task_count + 0.5 * repeated_cycles
