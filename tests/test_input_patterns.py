"""The structured inputs have the structure that their names state."""

import numpy as np
import pytest

from kernelmill.input_patterns import NOISE, apply_pattern, create_input, list_patterns
from kernelmill.ir.tensor import DType, TensorType

IMAGE = TensorType((2, 5, 30, 40))


@pytest.mark.parametrize("dtype", DType)
@pytest.mark.parametrize("shape", [(), (1,), (3, 7), (1, 1, 1), (2, 3, 9, 8), (1, 2, 4, 5, 6)])
def test_patterns_are_finite_and_reproducible(shape, dtype):
    for name in list_patterns(dtype):
        x, repeated = (create_input(name, TensorType(shape, dtype), 1) for _ in range(2))
        assert (x.shape, x.dtype) == (shape, dtype.numpy)
        assert np.isfinite(x.astype(float)).all()
        assert x.tobytes() == repeated.tobytes()


def test_only_f16_excludes_patterns():
    assert list_patterns(DType.BF16) == list_patterns()
    excluded = set(list_patterns()) - set(list_patterns(DType.F32, DType.F16))
    assert excluded == {"fill value 1e20", "spikes of 1e8"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("zero box", 0),
        ("zero outside a sphere", 0),
        ("sparse pixels", 0),
        ("fill value -9999", -9999),
        ("fill value 1e20", 1e20),
    ],
)
def test_region_covers_all_channels(name, value):
    noise = create_input(NOISE, IMAGE, 0)
    x = apply_pattern(name, noise, 0)
    region = (x == np.float32(value)).all((0, 1))
    assert 0.1 < region.mean() < 0.99
    assert np.array_equal(x[..., ~region], noise[..., ~region])
    assert np.array_equal(noise, create_input(NOISE, IMAGE, 0))
    assert not np.array_equal(x, apply_pattern(name, noise, 1))


def test_spikes_are_sparse_and_in_one_channel():
    spike_counts = (np.abs(create_input("spikes of 1e8", IMAGE, 0)) == 1e8).sum(1)
    assert spike_counts.max() == 1
    assert spike_counts.mean() < 0.03


def test_offset_keeps_the_variance():
    x = create_input("offset 1000", IMAGE, 0).astype(float)
    assert (x.mean(), x.std()) == pytest.approx((1000, 1), abs=0.05)
