"""Runs a variant on seeded inputs, and hashes its outputs."""

from collections.abc import Iterator

import numpy as np

from tools.replay.adapter import Variant
from tools.replay.hashing import hash_parts

BATCH = 3  # where the batch is a run-time value


def hash_outputs(variant: Variant) -> str:
    return hash_parts(_compute_outputs(variant))


def _compute_outputs(variant: Variant) -> Iterator[bytes]:
    """Twice: the second run has a NaN and a zero region, which reach the fallback paths."""
    tensors, plan = variant.load_library(BATCH)
    generator = np.random.default_rng(0)
    inputs = [array for array, is_output in tensors if not is_output]
    for array in inputs:
        array[...] = generator.standard_normal(array.shape, np.float32) / 4
    for is_structured in (False, True):
        if is_structured:
            elements = inputs[0].reshape(-1)
            elements[: elements.size // 3] = 0
            elements[elements.size // 2] = np.nan
        plan.run([array.ctypes.data for array, _ in tensors])
        for array in (array for array, is_output in tensors if is_output):
            values = array.astype(np.float32)
            values[np.isnan(values)] = np.nan  # the sign and the payload are unspecified
            yield values.tobytes()
