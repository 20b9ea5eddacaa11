"""Measures how much a layer's weights amplify the rounding error of a Winograd tile.

An output's error is proportional to the maximum input of its tile and to a 2-norm of its weights.
Its tolerance is proportional to the maximum input of its window and to the weights' 1-norm. So
evenly distributed weights tolerate a tile magnitude of tens of times the window magnitude, and a
single non-zero weight tolerates no excess.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from kernelmill.ir.program import Kernel
from kernelmill.ir.tensor import Array, TensorType
from kernelmill.ir.view import InputOperand, OutputOperand, View
from kernelmill.kernels.common.weight_packing import PackWeights
from kernelmill.kernels.winograd.accuracy import ErrorModel, WeightNorms


@dataclass(frozen=True)
class MeasureGains(Kernel):
    """Writes the largest `km_gains` of each panel's output channels. A task is a panel."""

    template = "winograd/measure_gains.c.j2"
    weights: InputOperand  # (groups, panels, input channels * taps, panel width)
    gains: OutputOperand  # (groups * panels, 2)
    model: ErrorModel

    @property
    def summary(self) -> str:
        return f"rounding error gains of packed weights {self.weights.view}"

    @property
    def cycles(self) -> float:
        return 4 * self.weights.view.size / self.target.vector_length

    @property
    def max_growth(self) -> float:
        return prod(t.max_growth for t in self.model.transforms)

    @property
    def is_foldable(self) -> bool:
        return True

    def fold_constants(self) -> Array:
        panel_count, panel_width = self.gains.view.shape[0], self.weights.view.shape[3]
        weights = self.weights.view.get_constant_data().swapaxes(2, 3)
        norms = WeightNorms.from_weights(
            weights.reshape(panel_count * panel_width, self.model.input_channel_count, -1)
        )
        with np.errstate(all="ignore"):
            value_gains = self.max_growth * np.maximum(norms.l1_norms, 1)
            gains = np.stack([self.model.compute_error_gains(norms), value_gains], axis=1)
            return np.asarray(
                abs(gains.reshape(panel_count, panel_width, 2).max(axis=1)), np.float32
            )


def create_gains_kernel(packing: PackWeights, model: ErrorModel) -> MeasureGains:
    packed = packing.packed.view
    gains = View.from_type(TensorType((prod(packed.shape[:2]), 2)), "gains")
    return MeasureGains(packing.target, InputOperand(packed), OutputOperand(gains), model)
