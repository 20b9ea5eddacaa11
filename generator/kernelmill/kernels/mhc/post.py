"""mhc_post: multiplies each token's streams and the layer's output by a small matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelmill.ir.index_expr import Index, make_variables
from kernelmill.ir.program import Kernel
from kernelmill.ir.view import InputOperand, OutputOperand
from kernelmill.kernels.common.cost import estimate_memory_cycles
from kernelmill.kernels.common.registry import BoundNode, Candidate, register_schedules
from kernelmill.kernels.mhc.prefetch import TokenPrefetch, get_token_prefetches
from kernelmill.ops.mhc import MhcPost
from kernelmill.tuning.schedule import Schedule


@dataclass(frozen=True)
class StreamAccess:
    """The operands of one input stream, for feature `d` of output stream `j`."""

    x_offset: Index
    matrix_offset: Index


@dataclass(frozen=True)
class MixStreams(Kernel):
    """A task is a token."""

    template = "mhc/post.c.j2"
    x: InputOperand
    h_res: InputOperand
    h_out: InputOperand
    h_post: InputOperand
    y: OutputOperand

    @property
    def pair_size(self) -> int:
        return 2 * self.target.vector_length

    @property
    def paired_feature_count(self) -> int:
        """The features that are processed two vectors at a time. The lane order of a vector pair
        depends on its dtype, so this is 0 unless `h_out` and `x` have the same one."""
        if self.h_out.view.dtype is not self.x.view.dtype:
            return 0
        return self.x.view.shape[2] // self.pair_size * self.pair_size

    @property
    def streams(self) -> list[StreamAccess]:
        _, stream_count, width = self.x.view.shape
        feature, output_stream = make_variables("d j")
        return [
            StreamAccess(feature + i * width, output_stream + i * stream_count)
            for i in range(stream_count)
        ]

    @property
    def prefetches(self) -> list[TokenPrefetch]:
        return get_token_prefetches(
            self.target, self.pair_size, x=self.x.view, h_out=self.h_out.view, y=self.y.view
        )

    @property
    def scratch_floats(self) -> int:
        """The token's `h_res` in f32, followed by its `h_post`."""
        stream_count = self.x.view.shape[1]
        return (stream_count + 1) * stream_count

    @property
    def summary(self) -> str:
        return f"mhc_post {self.x.view}"

    @property
    def cycles(self) -> float:
        vector_count = self.x.view.size / self.target.vector_length
        compute_cycles = vector_count * (self.x.view.shape[1] + 3) / self.target.fmas_per_cycle
        return max(compute_cycles, estimate_memory_cycles(self.target, self.nbytes))


@register_schedules(MhcPost)
def generate_mhc_post_candidates(bound_node: BoundNode[MhcPost]) -> Iterator[Candidate]:
    (x, h_res, h_out, h_post), (y,) = bound_node.inputs, bound_node.outputs
    kernel = MixStreams(bound_node.target, x, h_res, h_out, h_post, y)
    yield Candidate(Schedule("mhc_post"), (kernel,))
