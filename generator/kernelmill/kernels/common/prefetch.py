"""Software prefetch of the rows that are packed or unpacked next, during the micro-kernel.

Packing is bound by memory latency, while the micro-kernel leaves memory idle. A kernel enqueues
those rows in prefetch blocks of a few cache lines, and the micro-kernel dequeues the blocks at a
constant rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelmill.ir.tensor import C0, ceil_div, round_up
from kernelmill.ir.view import InputOperand, Operand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS, WIDTH_AXIS
from kernelmill.targets.target import Target

CACHE_LINE_BYTES = 64
_MAX_PREFETCH_COUNT = 8  # consecutive prefetches; more would fill the miss buffers and stall


@dataclass(frozen=True)
class PrefetchRegion:
    """The rows of one tensor. A row consists of `span_count` contiguous spans."""

    view_index: int  # in the operand's `views`
    view: View
    channel_count: int  # of a row

    @property
    def span_channel_count(self) -> int:
        if self.view.block_stride:
            return C0
        return self.channel_count if self.view.inner_axis == CHANNEL_AXIS else 1

    @property
    def span_count(self) -> int:
        return ceil_div(self.channel_count, self.span_channel_count)

    @property
    def span_stride(self) -> int:
        """In bytes."""
        return (self.view.block_stride or self.view.strides[CHANNEL_AXIS]) * self.view.dtype.size

    @property
    def pixel_bytes(self) -> int:
        return self.view.strides[WIDTH_AXIS] * self.view.dtype.size

    def count_cache_lines(self, pixel_count: int) -> int:
        """The cache lines of one span, which need not be aligned to a line."""
        return ceil_div(pixel_count * self.pixel_bytes, CACHE_LINE_BYTES) + (
            self.pixel_bytes % CACHE_LINE_BYTES > 0
        )


def has_cache_line_vectors(target: Target) -> bool:
    """Whether a vector is at least as wide as a cache line."""
    return 4 * target.vector_length >= CACHE_LINE_BYTES


def get_footprint_bytes(view: View) -> int:
    """The bytes that `view` occupies in the caches, including the padding of channel blocks."""
    channel_count = view.shape[CHANNEL_AXIS]
    return (
        view.nbytes * round_up(channel_count, C0) // channel_count
        if view.block_stride
        else view.nbytes
    )


def get_prefetch_regions(
    target: Target, operand: Operand, channel_count: int
) -> tuple[PrefetchRegion, ...]:
    """The views of `operand` that have dense rows and are too large to stay in cache."""
    # Other processes share the last-level cache, and a read miss stalls longer than a write miss.
    max_cached_bytes = target.l3_bytes // (8 if isinstance(operand, InputOperand) else 4)
    regions = (PrefetchRegion(i, view, channel_count) for i, view in enumerate(operand.views))
    return tuple(
        region
        for region in regions
        if 0 < max_cached_bytes < get_footprint_bytes(region.view)
        and 0 < region.view.strides[WIDTH_AXIS] <= 2 * region.span_channel_count
    )


@dataclass(frozen=True)
class PrefetchSchedule:
    block_line_count: int  # cache lines in a prefetch block
    blocks_per_step: int  # dequeued consecutively
    is_per_iteration: bool  # a step is an iteration of the outer loop; otherwise a register tile
    capacity: int  # of the queue, in prefetch blocks

    @staticmethod
    def from_regions(
        rows: Sequence[tuple[PrefetchRegion, int, int]], tile_count: int, trip_count: int
    ) -> "PrefetchSchedule | None":
        """Spreads `rows` over `tile_count` register tiles, whose outer loop has `trip_count`.

        Each element of `rows` is a region, its row count, and the pixel count of a row.
        """
        if not rows:
            return None
        max_line_count = max(
            region.count_cache_lines(pixel_count) for region, _, pixel_count in rows
        )

        def count_blocks(line_count: int) -> int:
            return sum(
                row_count
                * region.span_count
                * ceil_div(region.count_cache_lines(pixel_count), line_count)
                for region, row_count, pixel_count in rows
            )

        is_per_iteration = count_blocks(1) > _MAX_PREFETCH_COUNT * tile_count and trip_count > 1
        step_count = tile_count * trip_count if is_per_iteration else tile_count
        sizes = range(1, min(max_line_count, _MAX_PREFETCH_COUNT) + 1)
        line_count = min(
            sizes, key=lambda size: (size + 1) * ceil_div(count_blocks(size), step_count)
        )
        blocks_per_step = min(
            ceil_div(count_blocks(line_count), step_count),
            ceil_div(2 * _MAX_PREFETCH_COUNT, line_count),
        )
        return PrefetchSchedule(
            line_count, blocks_per_step, is_per_iteration, count_blocks(line_count)
        )

    @property
    def offsets(self) -> range:
        return range(0, self.block_bytes, CACHE_LINE_BYTES)

    @property
    def block_bytes(self) -> int:
        return self.block_line_count * CACHE_LINE_BYTES

    @property
    def scratch_floats(self) -> int:
        """The size of the queue. Only targets with 64-bit addresses prefetch."""
        return 2 * (self.capacity + 1)
