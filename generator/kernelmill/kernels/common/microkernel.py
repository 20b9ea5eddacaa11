"""The micro-kernel: a register tile of accumulators, and the reduction loops around it."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from math import prod

from kernelmill.ir.tensor import DType, ceil_div
from kernelmill.kernels.common.microkernel_lowering import MicrokernelLowering
from kernelmill.kernels.common.prefetch import CACHE_LINE_BYTES, PrefetchSchedule
from kernelmill.targets.target import Target
from kernelmill.tuning.schedule import Schedule

MAX_MR = 8  # if each row needs a pointer in a general-purpose register
MAX_NR = 8
LANE_REDUCTION_FACTOR = 1.3  # measured: each step loads whole cache lines of both operands
LANE_REDUCTION_CYCLES = 2  # for one pairwise addition of two vectors
# Terms per accumulator. A longer sum exceeds the tolerance if all additions round the same way.
MAX_SUMMATION_LENGTH = 640


class VectorizedAxis(Enum):
    """The axis along which the lanes of an accumulator lie."""

    OUTPUTS = "outputs"  # output channels: scalar inputs, vector weights
    WIDTH = "width"  # pixels: vector inputs, scalar weights
    GROUPS = "groups"  # depthwise channels: vector inputs, vector weights
    INPUTS = "inputs"  # input channels, reduced at the end: for few output channels
    PAIRS = "pairs"  # output channels with kr = 2, so that half a vector of them is enough


_VECTORIZED_AXES = {
    VectorizedAxis.OUTPUTS: "output_channels",
    VectorizedAxis.WIDTH: "width",
    VectorizedAxis.GROUPS: "depthwise",
    VectorizedAxis.INPUTS: "input_channels",
    VectorizedAxis.PAIRS: "output_channels",
}


@dataclass(frozen=True)
class RegisterTile:
    """`mr` input operands by `nr` weight operands, with one accumulator for each pair.

    `mr` and `nr` count registers. `shape` is the size in elements: BLIS's MR and NR.
    """

    target: Target
    vectorized_axis: VectorizedAxis
    mr: int
    nr: int

    def __str__(self) -> str:
        return f"{self.pixel_count}x{self.output_channel_count}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixel_count, self.output_channel_count

    def create_schedule(self, algorithm: str) -> Schedule:
        """A schedule with the parameters that describe this register tile."""
        axis = _VECTORIZED_AXES[self.vectorized_axis]
        schedule = Schedule(algorithm, {"vectorized_axis": axis, "register_tile": self.shape})
        return (
            schedule.with_parameters(kr=2)
            if self.vectorized_axis is VectorizedAxis.PAIRS
            else schedule
        )

    @property
    def broadcasts_pixels(self) -> bool:
        return self.vectorized_axis is VectorizedAxis.OUTPUTS

    @property
    def broadcasts_weights(self) -> bool:
        return self.vectorized_axis is VectorizedAxis.WIDTH

    @property
    def is_depthwise(self) -> bool:
        return self.vectorized_axis is VectorizedAxis.GROUPS

    @property
    def reduces_lanes(self) -> bool:
        """Whether each column is one output channel, so a row reduces to one vector."""
        return self.vectorized_axis is VectorizedAxis.INPUTS

    @property
    def result_vector_count(self) -> int:
        return ceil_div(self.nr, self.kr)

    @property
    def kr(self) -> int:
        """The input channels that one reduction step consumes."""
        return (
            self.target.vector_length
            if self.reduces_lanes
            else 2
            if self.vectorized_axis is VectorizedAxis.PAIRS
            else 1
        )

    @property
    def lane_reduction_widths(self) -> list[int]:
        """The accumulator count of a row before each pairwise step of the lane reduction."""
        return [ceil_div(self.nr, 2**i) for i in range(self.kr.bit_length() - 1)]

    @property
    def pixels_per_m(self) -> int:
        return self.target.vector_length if self.broadcasts_weights else 1

    @property
    def channels_per_n(self) -> int:
        return 1 if self.broadcasts_weights else self.target.vector_length

    @property
    def pixel_count(self) -> int:
        return self.mr * self.pixels_per_m

    @property
    def channel_count(self) -> int:
        if self.vectorized_axis is VectorizedAxis.PAIRS:
            return self.nr * self.channels_per_n // 2
        return self.result_vector_count * self.channels_per_n

    @property
    def output_channel_count(self) -> int:
        """How many of the `channel_count` channels are computed."""
        return self.nr if self.reduces_lanes else self.channel_count

    @property
    def is_input_stationary(self) -> bool:
        """Whether a step holds all `mr` inputs in registers and loads one weight at a time."""
        return not self.is_depthwise and self._count_registers(True) < self._count_registers(False)

    @property
    def register_count(self) -> int:
        return self._count_registers(self.is_input_stationary)

    @property
    def has_register_operands(self) -> bool:
        """Whether each FMA takes two full vectors from registers. An operand with a single use is
        better as a memory operand."""
        is_single_use = min(self.mr, self.nr) == 1
        prefers_memory_operand = self.is_depthwise or (
            is_single_use and self.target.has_memory_broadcast
        )
        return (
            self.target.splat_registers == 1 < self.target.vector_length
            and not prefers_memory_operand
        )

    def _count_registers(self, is_input_stationary: bool) -> int:
        input_register_count = self.target.splat_registers if self.broadcasts_pixels else 1
        weight_register_count = self.target.splat_registers if self.broadcasts_weights else 1
        operand_register_count = (
            input_register_count * self.mr + weight_register_count
            if is_input_stationary
            else input_register_count + weight_register_count * self.nr
        )
        return self.mr * self.nr + operand_register_count

    @property
    def step_cycles(self) -> float:
        """Cycles for one reduction step of all accumulators."""
        fma_count = self.mr * self.nr
        load_count = self.nr + (fma_count if self.is_depthwise else self.mr)
        load_count += self.mr * self.broadcasts_weights  # unaligned loads often cross a cache line
        issue_cycles = (
            fma_count / self.target.fmas_per_cycle,
            load_count / self.target.loads_per_cycle,
        )
        if not self.target.is_hosted:
            return sum(issue_cycles) + 1
        # The FMA and load units overlap imperfectly when both are near saturation.
        return max(*issue_cycles, 1.15 * self.target.fma_latency) + 0.2 * max(
            0, issue_cycles[1] - 0.3 * issue_cycles[0]
        )


def select_register_tiles(
    target: Target,
    vectorized_axis: VectorizedAxis,
    pixel_count: int,
    channel_count: int,
    max_count: int,
    max_mr: int = MAX_MR,
) -> list[RegisterTile]:
    """The `max_count` fastest tiles for an output of `pixel_count` by `channel_count`."""

    def get_cost(tile: RegisterTile) -> tuple[float, int]:
        count = ceil_div(pixel_count, tile.pixel_count) * ceil_div(
            channel_count, tile.channel_count
        )
        return count * (tile.step_cycles + 0.05), tile.nr

    def select_best_mr(nr: int, min_mr: int) -> list[RegisterTile]:
        candidates = (
            RegisterTile(target, vectorized_axis, mr, nr) for mr in range(min_mr, max_mr + 1)
        )
        fitting = [tile for tile in candidates if tile.register_count <= target.register_count]
        is_useful = fitting and (nr - 1) * fitting[0].channel_count < nr * channel_count
        return [min(fitting, key=get_cost)] if is_useful else []

    # With a small mr, the tile would consume weights faster than L2 delivers them.
    is_l2_bound = target.l2_bytes and vectorized_axis in (
        VectorizedAxis.OUTPUTS,
        VectorizedAxis.PAIRS,
    )
    tiles = [
        tile
        for nr in range(1, MAX_NR + 1)
        for tile in select_best_mr(nr, max(1, min(pixel_count, nr - 1)) if is_l2_bound else 1)
    ]
    best = sorted(tiles, key=get_cost)[:max_count]
    # Unused lanes cost more than a small mr, so also consider the nr that covers all channels.
    nr = ceil_div(channel_count, RegisterTile(target, vectorized_axis, 1, 1).channel_count)
    exact = select_best_mr(nr, 2) if is_l2_bound and nr <= MAX_NR else []
    return best + [tile for tile in exact if get_cost(tile) < get_cost(best[0])]


def select_lane_reduction_tiles(
    target: Target, input_channel_count: int, output_channel_count: int
) -> list[RegisterTile]:
    """The lane-reducing tile with the largest mr, if the outputs fill at most half a vector."""
    if (
        output_channel_count > min(target.vector_length // 2, MAX_NR)
        or input_channel_count % target.vector_length
    ):
        return []
    candidates = (
        RegisterTile(target, VectorizedAxis.INPUTS, mr, output_channel_count)
        for mr in range(MAX_MR, 0, -1)
    )
    return [next(tile for tile in candidates if tile.register_count <= target.register_count)]


@dataclass(frozen=True)
class ReductionLoop:
    """Strides are in elements."""

    trip_count: int
    pixel_stride: int
    weight_stride: int
    has_dynamic_bounds: bool = False  # each tile has its own start and stop
    # If not 0, `pixel_stride` applies to pairs of iterations, and odd iterations add this offset.
    odd_offset: int = 0


@dataclass(frozen=True)
class LoopPrefetch:
    """Prefetches `bytes_per_iteration` for a later call, in each iteration of the outer loop."""

    # The base is the caller's `prefetch_address`; otherwise it is the tile's first input row.
    uses_caller_address: bool
    distance_bytes: int
    bytes_per_iteration: int

    @property
    def offsets(self) -> range:
        return range(
            self.distance_bytes, self.distance_bytes + self.bytes_per_iteration, CACHE_LINE_BYTES
        )


@dataclass(frozen=True)
class Microkernel:
    """Computes register tiles along the M dimension, for one panel of weights."""

    tile: RegisterTile
    loops: tuple[ReductionLoop, ...]  # outermost first
    row_stride: int | None  # between the inputs of a tile's rows, if it is constant
    # In the accumulator buffer: between rows, and between columns.
    accumulator_strides: tuple[int, int]
    reduction_op: str = "fma"  # or, with no weights, "add" or "max"
    weight_dtype: DType = DType.F32
    pixel_step: int = 1  # between the lanes of a pixel vector: 1 or 2
    column_stride: int = 1  # between a step's weights, in vectors
    has_constant_trip_count: bool = True  # otherwise the caller passes the outer loop's trip count
    prefetches: tuple[LoopPrefetch, ...] = ()
    prefetch_schedule: PrefetchSchedule | None = None
    # A table gives the input offset of each row or, with a `row_stride`, of a tile's first row.
    uses_offset_table: bool = False
    reload_inputs: bool = False  # each step loads its inputs, even if an earlier step did
    is_inlined: bool = False  # a call computes one tile, and is inlined into the caller's loop
    # The caller's hook sets the row pointers in each outer iteration, or skips the iteration.
    skips_padding: bool = False
    is_cold: bool = False  # optimized for code size

    @cached_property
    def lowering(self) -> MicrokernelLowering:
        return MicrokernelLowering(self)

    @property
    def has_weights(self) -> bool:
        return self.reduction_op == "fma"

    @property
    def takes_prefetch_address(self) -> bool:
        return any(prefetch.uses_caller_address for prefetch in self.prefetches)

    @property
    def peel_first_iteration(self) -> bool:
        """Whether the first step initializes the accumulators with a multiply instead of an FMA.

        Zeroing the accumulators would idle the FMA units for as long as two steps.
        """
        is_eligible = self.has_weights and not (
            self.is_cold or self.skips_padding or self.accumulator_flush
        )
        target = self.tile.target
        return (
            is_eligible
            and self.unrolled_loops[-1]
            and target.is_hosted
            and target.vector_length > 1
        )

    @property
    def dynamic_loop_count(self) -> int:
        return sum(loop.has_dynamic_bounds for loop in self.loops)

    @property
    def unrolled_loops(self) -> tuple[bool, ...]:
        """Whether each loop is unrolled: the innermost are, while the body fits the micro-op cache.

        One loop always remains, because otherwise gcc reorders the FMAs and spills their operands.
        """
        trip_counts = [loop.trip_count for loop in self.loops]
        max_step_count = 0 if self.is_cold else get_unroll_limit(self.tile.target)
        return tuple(
            prod(trip_counts[i:]) <= max_step_count
            and (self.is_inlined or prod(trip_counts[:i]) > 1)
            and not any(loop.has_dynamic_bounds for loop in self.loops[i:])
            for i in range(len(trip_counts))
        )

    @property
    def accumulator_flush(self) -> tuple[int, int] | None:
        """For blocked summation: the level of the loop that flushes the accumulators to memory, and
        the flush interval in iterations. None if the reduction is short enough."""
        trip_counts = [loop.trip_count for loop in self.loops]
        if prod(trip_counts) <= MAX_SUMMATION_LENGTH or self.reduction_op == "max":
            return None
        level = next(
            i for i in range(len(trip_counts)) if prod(trip_counts[i + 1 :]) <= MAX_SUMMATION_LENGTH
        )
        return level, MAX_SUMMATION_LENGTH // prod(trip_counts[level + 1 :])

    def estimate_cycles(self, step_fraction: float = 1) -> float:
        """Cycles for one tile that executes `step_fraction` of its steps, including its stores."""
        tile = self.tile
        step_count = prod(loop.trip_count for loop in self.loops)
        iteration_count = prod(
            loop.trip_count
            for loop, is_unrolled in zip(self.loops, self.unrolled_loops, strict=True)
            if not is_unrolled
        )
        iteration_cycles = 0.4 if tile.target.is_hosted else 3 + tile.mr * (self.row_stride is None)
        fixed_cycles = tile.mr * tile.nr * 2 / tile.target.loads_per_cycle + tile.mr + 4
        # With a constant row stride, one pointer replaces `mr` pointers.
        if self.uses_offset_table and self.row_stride is not None:
            iteration_cycles, fixed_cycles = 0.05, fixed_cycles - tile.mr
        fixed_cycles += (
            LANE_REDUCTION_CYCLES
            * tile.mr
            * sum(ceil_div(count, 2) for count in tile.lane_reduction_widths)
        )
        step_fraction *= (
            LANE_REDUCTION_FACTOR if tile.reduces_lanes and tile.target.is_hosted else 1
        )
        return (
            step_fraction * (step_count * tile.step_cycles + iteration_count * iteration_cycles)
            + fixed_cycles
        )


def get_unroll_limit(target: Target) -> int:
    """The maximum number of unrolled steps. With many accumulators, gcc spills in a longer body."""
    return 9 if target.is_hosted and target.register_count <= 16 else 4


def get_unroll_factor(target: Target, *step_counts: int) -> int:
    """The largest unroll factor within the limit that divides all of `step_counts`."""
    max_factor = min(get_unroll_limit(target), max(1, max(step_counts) // 2))
    return max(
        factor
        for factor in range(1, max_factor + 1)
        if all(count % factor == 0 for count in step_counts)
    )
