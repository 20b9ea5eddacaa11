"""A group norm's statistics from the partial moments that the preceding convolution accumulates,
which saves a pass over the tensor."""

from dataclasses import dataclass, replace
from math import prod

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import C0, TensorType, ceil_div
from kernelmill.ir.view import AccessPattern, InputOperand, OutputOperand, View
from kernelmill.kernels.common.geometry import CHANNEL_AXIS
from kernelmill.kernels.norm.moments import ChannelMoments
from kernelmill.kernels.winograd.kernel import Winograd

PARTIAL_MOMENT_COUNT = 4  # per channel: shift, sum of (y - shift), sum of its squares, count


@dataclass(frozen=True)
class ReducePartialMoments(Kernel):
    """Replaces `ChannelMoments`. A task reduces one group, and stores all of its moments in the
    first tile of `partials`."""

    template = "winograd/reduce_partial_moments.c.j2"
    partial_moments: InputOperand  # (M blocks, PARTIAL_MOMENT_COUNT, channels)
    x: InputOperand  # read only if the f32 sums are inaccurate
    partials: OutputOperand
    eps: float
    group_channel_count: int

    @property
    def summary(self) -> str:
        groups = f"groups of {self.group_channel_count} channels"
        return f"moments of {self.x.view} in {groups}, from partial moments"

    @property
    def cycles(self) -> float:
        return 3 * self.partial_moments.view.size

    @property
    def nbytes(self) -> int:
        return self.partial_moments.view.nbytes + self.partials.view.nbytes


def fuse_partial_moments(producer: Kernel, moments: Kernel) -> tuple[Kernel, Kernel] | None:
    """Returns replacements for both kernels, if `moments` reads exactly the output of
    `producer`."""
    if not (isinstance(producer, Winograd) and isinstance(moments, ChannelMoments)):
        return None
    target, y, x = producer.target, producer.y.view, moments.x.view
    batch_size = y.shape[0]
    channel_count = y.shape[CHANNEL_AXIS]
    tile_count = prod(producer.tile_counts)
    is_same_tensor = x.offset == y.offset and x.size == y.size and x.shape[:2] == y.shape[:2]
    is_same_tensor &= x.strides[:2] == y.strides[:2]
    has_full_vectors = (
        producer.geometry.output_channel_count % C0 == 0
        and y.get_access_pattern(CHANNEL_AXIS) is AccessPattern.CONTIGUOUS
    )
    has_aligned_m_blocks = not y.batched and (batch_size == 1 or tile_count % producer.m_block == 0)
    # The shift is read from the middle of a span's outputs, which a dilation makes non-contiguous.
    is_undilated = all(dimension.dilation == 1 for dimension in producer.dimensions)
    # A small tensor is still in cache, and a microcontroller has no RAM for the partial moments.
    exceeds_cache = 0 < target.l2_bytes // 2 < y.nbytes
    if producer.partial_moments or not (
        is_same_tensor
        and has_full_vectors
        and has_aligned_m_blocks
        and is_undilated
        and exceeds_cache
    ):
        return None
    shape = batch_size * ceil_div(tile_count, producer.m_block), PARTIAL_MOMENT_COUNT, channel_count
    partial_moments = View.from_type(TensorType(shape), "partial moments")
    reduction = ReducePartialMoments(
        target,
        InputOperand(partial_moments),
        moments.x,
        moments.partials,
        moments.eps,
        moments.group_channels,
    )
    return replace(producer, partial_moments=OutputOperand(partial_moments)), reduction
