"""mhc_pre: a split-K product of the tokens with phi, then the gates and the gated stream sum."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from kernelmill.ir.index_expr import Index, make_variable, make_variables
from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import TensorType, balance_tile_size, ceil_div, round_up
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.cost import estimate_memory_cycles
from kernelmill.kernels.common.registry import BoundNode, Candidate, register_schedules
from kernelmill.kernels.mhc.prefetch import TokenPrefetch, get_token_prefetches
from kernelmill.ops.mhc import MhcPre
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class TileRow:
    """One token of the register tile."""

    input_offset: Index  # of feature `k`, in the packed input
    accumulator_offsets: list[int]  # for each of the `nr` mixes, in the accumulator buffer


@dataclass(frozen=True)
class ProjectTokens(Kernel):
    """A GEMM with M = tokens, N = mixes (the rows of phi) and K = features, split along K.

    A task is one K slice of one token, so threads can share a single token. Tasks are ordered by
    slice, so a worker's slice of phi stays in its cache. The kernel is vectorized along K, so phi
    needs no packing. A token's summation order is the same for every `mr`, so the result does not
    depend on how the tasks are distributed.
    """

    template = "mhc/project.c.j2"
    nr: ClassVar[int] = 4
    x: InputOperand
    phi: InputOperand
    gamma: InputOperand | None
    # (T, slices, 1 + mixes): the sum of squares, then the dot product with each row of phi.
    partial_sums: OutputOperand

    @property
    def mix_count(self) -> int:
        return self.phi.view.shape[0]

    @property
    def feature_count(self) -> int:
        return self.phi.view.shape[1]

    @property
    def slice_count(self) -> int:
        return self.partial_sums.view.shape[1]

    @property
    def slice_size(self) -> int:
        return round_up(ceil_div(self.feature_count, self.slice_count), self.target.vector_length)

    @property
    def mr(self) -> int:
        """Each token needs one register for x and `nr` accumulators; one register holds phi."""
        max_mr = max(1, (self.target.register_count - 1) // (self.nr + 1))
        return max_mr if self.x.view.batched else min(max_mr, self.x.view.shape[0])

    @property
    def grain_size(self) -> int:
        return self.mr

    @property
    def microkernel_mrs(self) -> list[int]:
        """`mr`, then the smaller tiles for the remaining tokens."""
        return [mr for mr in range(self.mr, 0, -1) if mr <= 2 or mr == self.mr]

    @property
    def k_block(self) -> int:
        """The number of features packed at a time, which stay in L1 across all rows of phi."""
        max_size = max(32, self.target.l1_bytes // 4 // (self.mr + 2))
        return balance_tile_size(self.slice_size, max_size, self.target.vector_length)

    @property
    def accumulator_stride(self) -> int:
        """The floats per token: a vector for the squares, then one per mix, padded to `nr`."""
        return (1 + round_up(self.mix_count, self.nr)) * self.target.vector_length

    @property
    def tile_rows(self) -> list[TileRow]:
        return [
            TileRow(
                make_variable("k") + m * self.k_block,
                [
                    m * self.accumulator_stride + n * self.target.vector_length
                    for n in range(self.nr)
                ],
            )
            for m in range(self.mr)
        ]

    @property
    def partial_sum_offset(self) -> Index:
        first_token, token, k_slice, column = make_variables("first_token m slice n")
        return self.partial_sums.view.get_offset([first_token + token, k_slice, column])

    @property
    def scratch_floats(self) -> int:
        return self.mr * (self.k_block + self.accumulator_stride)

    @property
    def summary(self) -> str:
        tiles = f"tiles of {self.mr} tokens x {self.nr} mixes x {self.k_block} features"
        slices = f"{self.slice_count} slices"
        return f"project {self.x.view} on {self.mix_count} rows in {slices}, {tiles}"

    @property
    def flops(self) -> int:
        return 2 * self.x.view.size * (self.mix_count + 1)

    @property
    def cycles(self) -> float:
        target = self.target
        compute_cycles = 1.2 * self.flops / 2 / target.vector_length / target.fmas_per_cycle
        return max(compute_cycles, estimate_memory_cycles(target, self.nbytes))


@dataclass(frozen=True)
class ApplyGates(Kernel):
    """A task is a token. The gates are computed for `vector_length` tokens at once."""

    template = "mhc/gates.c.j2"
    op: MhcPre
    partial_sums: InputOperand
    x: InputOperand
    phi: InputOperand
    alpha: InputOperand
    bias: InputOperand
    gamma: InputOperand | None
    h_in: OutputOperand
    h_post: OutputOperand
    h_res: OutputOperand
    inv_rms: OutputOperand | None = None
    h_mix: OutputOperand | None = None
    h_pre: OutputOperand | None = None

    @property
    def grain_size(self) -> int:
        return self.target.vector_length

    @property
    def partial_sum_offset(self) -> Index:
        token, k_slice, mix = make_variables("token slice mix")
        return self.partial_sums.view.get_offset([token, k_slice, mix + 1])

    @property
    def stream_offsets(self) -> list[Index]:
        """Of feature `d` of each stream, within a token of x."""
        _, stream_count, width = self.x.view.shape
        return [make_variable("d") + i * width for i in range(stream_count)]

    @property
    def prefetches(self) -> list[TokenPrefetch]:
        step = self.target.vector_length
        return get_token_prefetches(self.target, step, x=self.x.view, h_in=self.h_in.view)

    @property
    def scratch_floats(self) -> int:
        return self.phi.view.shape[0] * self.target.vector_length

    @property
    def summary(self) -> str:
        return f"gate and mix the streams of {self.x.view}"

    @property
    def cycles(self) -> float:
        return 2 * self.x.view.size / self.target.vector_length + 2 * self.partial_sums.view.size


@register_schedules(MhcPre)
def generate_mhc_pre_candidates(bound_node: BoundNode[MhcPre]) -> Iterator[Candidate]:
    target, (x, phi, alpha, bias, *optional_inputs) = bound_node.target, bound_node.inputs
    gamma = optional_inputs[0] if optional_inputs else None
    mix_count, feature_count = phi.view.shape
    # A slice of phi should fit in half of L2. The count is a power of two, which threads divide
    # evenly, and is limited so that no slice is empty.
    slice_count = ceil_div(2 * phi.view.nbytes, target.l2_bytes) if target.l2_bytes else 1
    slice_count = 2 ** (min(slice_count, ceil_div(feature_count, 1024)) - 1).bit_length()
    shape = (x.view.shape[0], slice_count, 1 + mix_count)
    partial_sums = View.from_type(TensorType(shape, batched=x.view.batched), "partial sums")
    projection = ProjectTokens(target, x, phi, gamma, OutputOperand(partial_sums))
    inputs = InputOperand(partial_sums), x, phi, alpha, bias, gamma
    gates = ApplyGates(target, bound_node.op, *inputs, *bound_node.outputs)
    yield Candidate(Schedule("mhc_pre"), (projection, gates))
