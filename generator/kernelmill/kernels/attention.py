"""Attention with an online softmax: the full score matrix is never stored."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from kernelmill.ir.index_expr import Index, clamp_tile_extent, make_variables
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Shape, balance_tile_size, ceil_div, round_up
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.cost import estimate_memory_cycles, estimate_operand_cycles
from kernelmill.kernels.common.microkernel import (
    LoopPrefetch,
    Microkernel,
    ReductionLoop,
    RegisterTile,
    VectorizedAxis,
    get_unroll_factor,
    select_register_tiles,
)
from kernelmill.kernels.common.registry import (
    BoundNode,
    Candidate,
    LayoutConstraint,
    register_schedules,
)
from kernelmill.kernels.common.weight_packing import PackWeights, pack_weights
from kernelmill.kernels.norm.moments import CHAIN_LENGTH
from kernelmill.ops.attention import Attention
from kernelmill.tuning.schedule import Schedule

_SOFTMAX_OPERATIONS = 20  # for each vector of scores
_MAX_DECODE_KEY_COUNT = 8192  # the softmax of `DecodeAttention` has only one sum in each lane


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """A task computes all features of `query_tile` queries of one head."""

    q: InputOperand
    keys: InputOperand
    values: InputOperand
    mask: InputOperand | None
    y: OutputOperand
    op: Attention
    key_count: int

    @property
    @abstractmethod
    def query_tile(self) -> int: ...

    @property
    def query_count(self) -> int:
        return self.q.view.shape[2]

    @property
    def head_size(self) -> int:
        """Of the queries and the keys."""
        return self.q.view.shape[3]

    @property
    def feature_count(self) -> int:
        """Of the values and the output."""
        return self.y.view.shape[3]

    @property
    def tile_shape(self) -> Shape:
        return 1, 1, self.query_tile, self.feature_count

    @property
    def task_count(self) -> int:
        batch_size, head_count = self.q.view.shape[:2]
        return batch_size * head_count * ceil_div(self.query_count, self.query_tile)

    @property
    def flops(self) -> int:
        return 2 * self.key_count * (self.q.view.size + self.y.view.size)


@dataclass(frozen=True)
class ScratchLayout:
    """Offsets in floats. The scaled queries are at 0, and each row has `query_tile` floats."""

    scores: int
    accumulators: int
    row_max: int
    row_sum: int
    size: int


@dataclass(frozen=True)
class GemmLoop:
    """C += A B, with one microkernel call for every `mr` rows. `a`, `b` and `c` are addresses."""

    microkernel: Microkernel
    row_count: Index
    trip_count: Index  # of the microkernel's outer loop
    a: Index
    b: Index
    c: Index
    panel_bytes: int  # of A: the prefetch distance


@dataclass(frozen=True)
class BlockedAttentionLowering:
    group: Index  # of the keys and values, over the whole batch
    causal_key_end: Index  # a causal mask excludes all keys from this one on
    block_key_count: Index
    score_gemm: GemmLoop
    value_gemm: GemmLoop


@dataclass(frozen=True)
class BlockedAttention(AttentionKernel):
    """Iterates over the keys in blocks of `key_block`. The keys and values are packed for `tile`.

    Each lane holds one query, so the softmax needs no reduction across lanes, and the first GEMM
    writes the scores in the order in which the second reads them. Both GEMMs keep their vector
    operand in L1, and broadcast the packed keys or values.
    """

    template = "attention.c.j2"
    tile: RegisterTile
    key_block: int

    @property
    def query_tile(self) -> int:
        return self.tile.channel_count

    @property
    def k_block(self) -> int:
        """The reduction block of the score GEMM."""
        return min(self.head_size, balance_tile_size(self.head_size, _count_l1_rows(self.tile), 8))

    def _create_microkernel(self, reduction_size: int, block_size: int) -> Microkernel:
        mr, width = self.tile.mr, self.query_tile
        unroll_factor = get_unroll_factor(self.target, block_size, reduction_size % block_size)
        loops = (
            ReductionLoop(block_size // unroll_factor, unroll_factor * mr, unroll_factor * width),
            ReductionLoop(unroll_factor, mr, width),
        )
        strides = width, self.target.vector_length
        prefetches = (
            (LoopPrefetch(True, 0, 4 * unroll_factor * mr),) if self.target.l2_bytes else ()
        )
        return Microkernel(
            self.tile, loops, 1, strides, has_constant_trip_count=False, prefetches=prefetches
        )

    @property
    def score_microkernel(self) -> Microkernel:
        return self._create_microkernel(self.head_size, self.k_block)

    @property
    def value_microkernel(self) -> Microkernel:
        return self._create_microkernel(self.key_count, self.key_block)

    @property
    def scratch_layout(self) -> ScratchLayout:
        accumulator_row_count = round_up(self.feature_count, self.tile.mr)
        row_counts = self.head_size, self.key_block, accumulator_row_count, 1, 1
        return ScratchLayout(*accumulate(count * self.query_tile for count in row_counts))

    @property
    def scratch_floats(self) -> int:
        return self.scratch_layout.size

    @property
    def lowering(self) -> BlockedAttentionLowering:
        batch_index, head, first_query = make_variables("batch_index head first_query")
        scratch, keys, values = make_variables("scratch keys values")
        key, key_count, k, row = make_variables("key key_count k row")
        batch_size, head_count = self.q.view.shape[:2]
        heads_per_group = batch_size * head_count // self.keys.view.shape[0]
        mr, width, layout = self.tile.mr, self.query_tile, self.scratch_layout
        k_count = clamp_tile_extent(self.head_size, self.k_block, k)
        return BlockedAttentionLowering(
            group=(batch_index * head_count + head) // heads_per_group,
            causal_key_end=first_query + width + (self.op.causal_offset or 0),
            block_key_count=clamp_tile_extent(self.key_count, self.key_block, key),
            score_gemm=GemmLoop(
                self.score_microkernel,
                row_count=key_count,
                trip_count=k_count // self.score_microkernel.loops[1].trip_count,
                a=keys + (key + row) * self.head_size + k * mr,
                b=scratch + k * width,
                c=scratch + row * width + layout.scores,
                panel_bytes=4 * mr * self.head_size,
            ),
            value_gemm=GemmLoop(
                self.value_microkernel,
                row_count=self.feature_count,
                trip_count=key_count // self.value_microkernel.loops[1].trip_count,
                a=values + row * self.key_count + key * mr,
                b=scratch + layout.scores,
                c=scratch + row * width + layout.accumulators,
                panel_bytes=4 * mr * self.key_count,
            ),
        )

    @property
    def summary(self) -> str:
        blocks = f"blocks of {self.key_block} keys, tiles of {self.tile}"
        return f"attention {self.q.view} over {self.key_count} keys -> {self.y.view}, {blocks}"

    @property
    def cycles(self) -> float:
        tile, target = self.tile, self.target
        score_call_count = ceil_div(self.key_count, tile.mr) * (self.head_size / self.k_block)
        value_call_count = self.key_count / self.key_block * ceil_div(self.feature_count, tile.mr)
        score_cycles = score_call_count * self.score_microkernel.estimate_cycles()
        value_cycles = value_call_count * self.value_microkernel.estimate_cycles()
        softmax_cycles = self.key_count * _SOFTMAX_OPERATIONS / target.fmas_per_cycle
        load_cycles = self.head_size * estimate_operand_cycles(target, self.q, 2)
        store_cycles = self.feature_count * estimate_operand_cycles(target, self.y, 2)
        vector_cycles = softmax_cycles + (load_cycles + store_cycles)
        return self.task_count * (score_cycles + value_cycles + tile.nr * vector_cycles)


@dataclass(frozen=True)
class DecodeAttentionLowering:
    key_head_offset: Index
    value_head_offset: Index
    key_lane_count: Index  # of the vector of scores at `key`
    value_offsets: list[Index]  # for each vector of features
    weight_offsets: list[Index]  # for each query
    value_prefetch_distance: int  # in bytes
    feature_tile: int
    feature_tail: range  # the features after the last full tile


@dataclass(frozen=True)
class DecodeAttention(AttentionKernel):
    """For too few queries to fill a vector, or to amortize packing the keys and values.

    The vector axis is the head dimension for the scores, the keys for the softmax, and the features
    for the output.
    """

    template = "attention_decode.c.j2"
    summation_block = CHAIN_LENGTH

    @property
    def query_tile(self) -> int:
        return balance_tile_size(self.query_count, self.target.register_count // 8, 1)

    @property
    def feature_vector_count(self) -> int:
        """The accumulators of each query."""
        return min(4, ceil_div(self.feature_count, self.target.vector_length))

    @property
    def score_stride(self) -> int:
        return round_up(self.key_count, self.target.vector_length)

    @property
    def scratch_floats(self) -> int:
        return self.query_tile * self.score_stride

    @property
    def lowering(self) -> DecodeAttentionLowering:
        batch_index, head, key, feature = make_variables("batch_index head key feature")
        keys, values, vector_length = self.keys.view, self.values.view, self.target.vector_length
        head_origin = [batch_index, head // (self.q.view.shape[1] // keys.shape[1]), 0, 0]
        feature_tile = self.feature_vector_count * vector_length
        value_offset = key * values.strides[2] + feature
        return DecodeAttentionLowering(
            key_head_offset=keys.get_offset(head_origin),
            value_head_offset=values.get_offset(head_origin),
            key_lane_count=clamp_tile_extent(self.key_count, vector_length, key),
            value_offsets=[value_offset + i for i in range(0, feature_tile, vector_length)],
            weight_offsets=[key + i * self.score_stride for i in range(self.query_tile)],
            value_prefetch_distance=16 * values.strides[2] * values.dtype.size,
            feature_tile=feature_tile,
            feature_tail=range(
                self.feature_count // feature_tile * feature_tile, self.feature_count
            ),
        )

    @property
    def summary(self) -> str:
        tiles = f"tiles of {self.query_tile} queries"
        return f"attention {self.q.view} over {self.key_count} keys -> {self.y.view}, {tiles}"

    @property
    def cycles(self) -> float:
        target = self.target
        vector_count = sum(
            ceil_div(n, target.vector_length) for n in (self.head_size, self.feature_count)
        )
        score_cycles = (vector_count * (1 + 1 / self.query_tile) + 8) / target.fmas_per_cycle
        compute_cycles = self.task_count * self.query_tile * self.score_stride * score_cycles
        return max(compute_cycles, estimate_memory_cycles(target, self.nbytes))


@register_schedules(Attention, LayoutConstraint.DENSE, epilogue=True)
def generate_attention_candidates(bound_node: BoundNode[Attention]) -> Iterator[Candidate]:
    target, (q, k, v, *masks), (y,) = bound_node.target, bound_node.inputs, bound_node.outputs
    op, query_count, key_count = bound_node.op, q.view.shape[2], k.view.shape[2]
    mask = InputOperand(masks[0].view.broadcast((*q.view.shape[:3], key_count))) if masks else None

    def pack_panels(view: View, row_axis: int, reduction_axis: int, mr: int) -> PackWeights:
        matrices = view.transpose((row_axis, reduction_axis, 0, 1)).insert_axes(2, 3)
        return pack_weights(target, matrices, mr, keep_16_bit=False)

    for tile in select_register_tiles(
        target, VectorizedAxis.OUTPUTS, min(key_count, v.view.shape[3]), query_count, max_count=2
    ):
        keys, values = pack_panels(k.view, 2, 3, tile.mr), pack_panels(v.view, 3, 2, tile.mr)
        key_block = balance_tile_size(key_count, _count_l1_rows(tile), tile.mr)
        operands = (q, InputOperand(keys.packed.view), InputOperand(values.packed.view), mask, y)
        kernel = BlockedAttention(target, *operands, op, key_count, tile, key_block)
        schedule = Schedule("attention_blocked", {"register_tile": tile.shape})
        yield Candidate(schedule, (keys, values, kernel))
    if (
        target.is_hosted
        and query_count < target.vector_length
        and key_count <= _MAX_DECODE_KEY_COUNT
    ):
        decode_kernel = DecodeAttention(target, q, k, v, mask, y, op, key_count)
        yield Candidate(Schedule("attention_decode"), (decode_kernel,))


def _count_l1_rows(tile: RegisterTile) -> int:
    """The rows of a GEMM's vector operand that fill three quarters of L1."""
    return max(tile.target.l1_bytes * 3 // 4 // (4 * tile.channel_count), 32)
