"""The layout of transformed weights, and the kernel that pretransforms them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

import numpy as np

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Array, DType, Shape, ceil_div
from kernelmill.ir.view import InputOperand, OutputOperand, get_row_major_strides
from kernelmill.kernels.common.cost import estimate_memory_cycles
from kernelmill.kernels.common.microkernel import RegisterTile
from kernelmill.kernels.winograd.axis_transform import AxisTransform, pad_leading_dimension
from kernelmill.kernels.winograd.matrices import Transform
from kernelmill.targets.target import Target

# A model stores transformed weights only if they are small, or if few tiles amortize the transform.
# Loading larger ones takes as long as transforming them, and multiplies the model size.
MAX_SMALL_BYTES, MAX_PRETRANSFORMED_BYTES, MANY_TILES_THRESHOLD = 1 << 20, 5 << 20, 500


@dataclass(frozen=True)
class WeightLayout:
    """The transformed weights of one N block: (matrix, panel, input channel, output channel)."""

    target: Target
    transforms: tuple[Transform, ...]
    input_channel_count: int
    k_block: int  # the input channels of one accumulation
    is_pretransformed: bool  # otherwise a task transforms one K block at a time
    panel_width: int
    panels_per_n_block: int
    dtype: DType  # of the packed source weights

    @property
    def point_count(self) -> int:
        return prod(t.alpha for t in self.transforms)

    @property
    def matrix_count(self) -> int:
        """The number of weight matrices. With a stride, several points share one."""
        return prod(t.weight_count for t in self.transforms)

    @property
    def matrix_strides(self) -> Shape:
        """The stride between weight matrices along each axis, in floats."""
        return get_row_major_strides(
            (*(t.weight_count for t in self.transforms), self.matrix_stride)
        )[:-1]

    @property
    def phase_count(self) -> int:
        """The number of points that are summed into one accumulator matrix."""
        return prod(t.phase_count for t in self.transforms)

    @property
    def tap_count(self) -> int:
        return prod(t.kernel_size for t in self.transforms)

    @property
    def k_block_count(self) -> int:
        return ceil_div(self.input_channel_count, self.k_block)

    @property
    def panel_stride(self) -> int:
        return (
            self.input_channel_count if self.is_pretransformed else self.k_block
        ) * self.panel_width

    @property
    def matrix_stride(self) -> int:
        return pad_leading_dimension(self.target, self.panels_per_n_block * self.panel_stride)

    @property
    def n_block_floats(self) -> int:
        return self.matrix_count * self.matrix_stride

    def adapt_to_tile(self, tile: RegisterTile) -> "WeightLayout":
        """Exchanges the input and output channels if `tile` is vectorized along the inputs."""
        if not tile.reduces_lanes:
            return self
        panel_count = self.input_channel_count // tile.kr
        return replace(
            self, input_channel_count=tile.nr, k_block=tile.nr, panels_per_n_block=panel_count
        )

    @property
    def packed_panel_size(self) -> int:
        return self.input_channel_count * self.tap_count * self.panel_width

    @property
    def row_unroll_factor(self) -> int:
        """The unroll factor of the width transform. Microcontrollers limit code size."""
        return self.transforms[1].weight_count if self.target.is_hosted else 1

    @cached_property
    def axis_transforms(self) -> tuple[AxisTransform, ...]:
        """Depth (reads the packed weights), height, and width (writes the matrices)."""
        d, h, w = self.transforms
        vector_length, plane_tap_count = self.target.vector_length, h.kernel_size * w.kernel_size
        return (
            AxisTransform(
                d.weight_formulas,
                d.kernel_size,
                plane_tap_count * self.panel_width,
                plane_tap_count * vector_length,
                self.dtype,
            ),
            AxisTransform(
                h.weight_formulas,
                h.kernel_size,
                w.kernel_size * vector_length,
                w.kernel_size * vector_length,
            ),
            AxisTransform(w.weight_formulas, w.kernel_size, vector_length, self.matrix_stride),
        )

    @cached_property
    def n_block_cycles(self) -> float:
        d, h, w = self.transforms
        call_counts = (
            h.kernel_size * w.kernel_size,
            d.weight_count * w.kernel_size,
            d.weight_count * h.weight_count,
        )
        pairs = zip(call_counts, self.axis_transforms, strict=True)
        cycles_per_vector = sum(
            count * transform.estimate_cycles(self.target)
            for count, transform in pairs
            if not transform.is_identity
        )
        return (
            cycles_per_vector
            * self.input_channel_count
            * self.panels_per_n_block
            * self.panel_width
            / self.target.vector_length
        )


@dataclass(frozen=True)
class TransformWeights(Kernel):
    """Pretransforms the weights, which all M blocks of the layer then reuse."""

    template = "winograd/transform_weights.c.j2"
    weights: InputOperand
    transformed_weights: OutputOperand  # (N blocks, floats)
    weight_layout: WeightLayout
    tile_count: int = field(compare=False)  # of the convolution that reads the result

    @property
    def n_block_count(self) -> int:
        return self.transformed_weights.view.shape[0]

    @property
    def summary(self) -> str:
        shape = "x".join(str(t.weight_count) for t in self.weight_layout.transforms)
        return f"transform packed weights {self.weights.view} to {shape} matrices"

    @property
    def cycles(self) -> float:
        return self.n_block_count * self.weight_layout.n_block_cycles + 2 * estimate_memory_cycles(
            self.target, self.nbytes
        )

    @property
    def is_foldable(self) -> bool:
        max_bytes = (
            MAX_SMALL_BYTES if self.tile_count > MANY_TILES_THRESHOLD else MAX_PRETRANSFORMED_BYTES
        )
        return self.transformed_weights.view.nbytes <= max_bytes or not self.target.is_hosted

    def fold_constants(self) -> Array:
        layout = self.weight_layout
        kernel_shape = [t.kernel_size for t in layout.transforms]
        values = self.weights.view.get_constant_data().astype(np.float64)
        values = values.reshape(
            self.n_block_count,
            layout.panels_per_n_block * layout.input_channel_count,
            *kernel_shape,
            layout.panel_width,
        )
        for axis, transform in enumerate(layout.transforms, 2):
            matrix = transform.weight_matrix.astype(np.float64)
            values = np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)
        rows = np.moveaxis(values.astype(np.float32), 1, -2).reshape(
            self.n_block_count, layout.matrix_count, -1
        )
        return np.pad(rows, [(0, 0), (0, 0), (0, layout.matrix_stride - rows.shape[2])])


def fits_stack(target: Target, transforms: tuple[Transform, ...]) -> bool:
    """Whether the temporaries of the weight transform fit in 3/4 of the target's stack."""
    d, h, w = transforms
    nbytes = 4 * target.vector_length * w.kernel_size * (d.alpha * h.kernel_size + h.alpha)
    return nbytes <= target.stack_bytes * 3 // 4
