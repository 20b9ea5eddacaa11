"""The spatial axes of an affine grid and of a sampled image."""

from dataclasses import dataclass

from kernelmill.ir.index_expr import Index, make_variable
from kernelmill.ops.grid import AffineGrid, GridSample

_TAP_COUNTS = {"nearest": 1, "bilinear": 2, "bicubic": 4}


@dataclass(frozen=True)
class GridAxis:
    """Before theta is applied, a point's coordinate on this axis is `numerator` / `span`."""

    name: str  # of the C variable that holds the point's index
    extent: int
    span: int
    theta_column: int

    @property
    def numerator(self) -> Index:
        return make_variable(self.name) * 2 + 1 - self.extent


def get_grid_axes(op: AffineGrid) -> list[GridAxis]:
    """Outermost first, which is the reverse of the order of a point's coordinates."""
    columns = reversed(range(len(op.size)))
    return [
        GridAxis("xyz"[column], extent, span, column)
        for extent, span, column in zip(op.size, op.spans, columns, strict=True)
    ]


@dataclass(frozen=True)
class ImageAxis:
    """A grid coordinate maps to the position `coordinate * scale + center` on this axis."""

    op: GridSample
    extent: int
    stride: int  # in multiples of the kernel's `offset_unit`

    @property
    def window_size(self) -> int:
        """The number of adjacent pixels that a sample reads."""
        return min(_TAP_COUNTS[self.op.mode], self.extent)

    @property
    def positions_per_pixel(self) -> int:
        """`nearest` counts half pixels, because its result changes at half-integer positions."""
        return 2 if self.op.mode == "nearest" else 1

    @property
    def scale(self) -> float:
        return self.positions_per_pixel * (self.extent - self.op.align_corners) / 2

    @property
    def center(self) -> float:
        return self.positions_per_pixel * (self.extent - 1) / 2

    @property
    def reflection_period(self) -> int:
        """In pixels; 0 without reflection."""
        is_reflected = self.op.padding_mode == "reflection" and self.extent > 1
        return 2 * (self.extent - self.op.align_corners) if is_reflected else 0

    @property
    def reflection_origin(self) -> float:
        """The lower border about which positions are reflected, in pixels."""
        return 0.0 if self.op.align_corners else -0.5
