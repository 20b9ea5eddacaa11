"""Input arrays with any memory layout, and the error message for each invalid argument."""

import re
import tracemalloc

import numpy as np
import pytest
import torch

import kernelmill as km
from kernelmill.api import ndarrays
from support.tensors import (
    assert_within_bound,
    create_conv_case,
    create_random_tensor,
    start_python,
    to_numpy,
    wait_for_process,
)


def create_misaligned_copy(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    copy[...] = array
    return copy


class DLPackArray:
    """An array that supports only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


VIEWS = {
    "DLPack": DLPackArray,
    "strided DLPack": lambda a: DLPackArray(a.repeat(2, -1)[..., ::2]),
    "buffer": memoryview,
    "read-only buffer": lambda a: memoryview(a.tobytes()).cast("f", a.shape),
    "strided": lambda a: a.repeat(2, -1)[..., ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "read-only": lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
    "misaligned": create_misaligned_copy,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "field": lambda a: np.rec.fromarrays([np.zeros(a.shape, "u1"), a])["f1"],
    "strided tensor": lambda a: torch.from_numpy(a.repeat(2, -1))[..., ::2],
    "misaligned tensor": lambda a: torch.from_numpy(create_misaligned_copy(a)),
    "lazily negated tensor": lambda a: torch._neg_view(torch.from_numpy(-a)),
    "parameter": lambda a: torch.nn.Parameter(torch.from_numpy(a), requires_grad=False),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_matches_the_reference(view):
    *tensors, expected = create_conv_case()
    arrays = list(map(to_numpy, tensors))
    # Dense calls first, to fill the binding cache.
    for inputs in (tensors, arrays, list(map(view, arrays))):
        assert_within_bound(km.conv2d(*inputs, padding=1), expected)
    np.testing.assert_allclose(km.ref_conv2d(*map(view, arrays), padding=1), expected, atol=1e-12)


def test_dlpack_and_buffer_arrays_mix_with_ndarrays():
    *tensors, expected = create_conv_case()
    x, weight, bias = map(to_numpy, tensors)
    padding = np.array([1, 1])
    assert_within_bound(km.conv2d(x, DLPackArray(weight), memoryview(bias), 1, padding), expected)
    prepared = km.prepare(km.conv2d, memoryview(weight), bias, 1, padding)
    assert_within_bound(prepared(DLPackArray(x)), expected)


def test_masked_array_is_rejected_after_a_cached_call():
    x, weight = map(to_numpy, create_conv_case()[:2])
    km.conv2d(x, weight)
    for function in (km.conv2d, km.ref_conv2d):
        with pytest.raises(km.Error, match="input: expected an array without a mask"):
            function(np.ma.masked_less(x, 0, copy=False), weight)
        with pytest.raises(km.Error, match="weight: expected an array without a mask"):
            function(x, np.ma.masked_less(weight, 0, copy=False))


def test_broadcast_and_transposed_inputs():
    x, weight, bias, _ = create_conv_case()
    for view in (x[:1, :1].expand(x.shape), x.mT.contiguous().mT):
        expected = torch.conv2d(view.double(), weight.double(), bias.double(), padding=1)
        assert_within_bound(km.conv2d(view, weight, bias, padding=1), expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_dense_inputs_are_not_copied_and_the_workspace_is_reused(order):
    x = np.ones((1, 64, 64, 64), np.float32).transpose(order)
    km.group_norm(x, 4, None, None)
    tracemalloc.start()
    y = km.group_norm(x, 4, None, None)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert y.nbytes <= peak < y.nbytes + 4096


def test_scanned_addresses_match_ctypes_data():
    arrays = [np.zeros(9)[3:], np.zeros((4, 4), np.float16).T[::-1], np.rec.array([(1, 2.0)])]
    assert ndarrays.scan_arrays(arrays)[1] == [array.ctypes.data for array in arrays]


def test_in_place_weight_update_changes_the_result():
    x, weight, bias, expected = create_conv_case()
    km.conv2d(x, weight, bias, padding=1)
    weight.numpy()[...] *= -2  # bypasses PyTorch's version counter
    bias.numpy()[...] *= -2
    assert_within_bound(km.conv2d(x, weight, bias, padding=1), -2 * expected)


def create_zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


INPUT, WEIGHT, TENSOR = (
    create_zeros(1, 6, 5, 5),
    create_zeros(4, 6, 3, 3),
    create_random_tensor(1, 6, 5, 5),
)
MHC_WEIGHTS = create_zeros(24, 32), create_zeros(3), create_zeros(24)
INVALID_CALLS = [
    (km.conv2d, ([[1.0]], WEIGHT), "input: expected a NumPy array or a PyTorch tensor, got list"),
    (
        km.conv2d,
        (DLPackArray(TENSOR.to("meta")), WEIGHT),
        "input: expected an array on the CPU that NumPy can",
    ),
    (km.conv2d, (b"text", WEIGHT), "input: expected dtype float32, float16 or bfloat16, got uint8"),
    (km.conv2d, (INPUT, None), "weight: expected a tensor, got None"),
    (
        km.conv2d,
        (INPUT, TENSOR),
        "weight: expected a NumPy array, as the first argument is, got Tensor",
    ),
    (
        km.conv2d,
        (TENSOR, WEIGHT),
        "weight: expected a PyTorch tensor, as the first argument is, got ndarray",
    ),
    (km.conv2d, (INPUT, WEIGHT, np.float32(1)), "bias: expected a NumPy array"),
    (
        km.conv2d,
        (TENSOR, TENSOR.to("meta")),
        "weight: expected a tensor on the device cpu, got meta",
    ),
    (
        km.conv2d,
        (TENSOR.to("meta").requires_grad_(), TENSOR),
        "input: expected a tensor on the device cpu",
    ),
    (
        km.conv2d,
        (TENSOR.to_sparse(), TENSOR),
        "input: expected a dense tensor, got torch.sparse_coo",
    ),
    (
        km.conv2d,
        (TENSOR.cfloat(), TENSOR),
        "input: expected dtype float32, float16 or bfloat16, got torch.",
    ),
    (
        km.conv2d,
        (INPUT.astype(float), WEIGHT),
        "input: expected dtype float32, float16 or bfloat16, got f",
    ),
    (km.conv2d, (INPUT, WEIGHT.astype("f2")), "weight: expected dtype f32, got f16"),
    (
        km.conv2d,
        (INPUT[:0], WEIGHT),
        "input: expected at least one element, got shape [0, 6, 5, 5]",
    ),
    (km.conv2d, (INPUT[0, 0], WEIGHT), "input: expected 4 axes, got [5, 5]"),
    (km.conv2d, (create_zeros(*[1] * 9), WEIGHT), "input: shape: expected at most 8 axes, got 9"),
    (km.conv2d, (INPUT, WEIGHT, create_zeros(5)), "bias: expected shape [4], got [5]"),
    (
        km.conv2d,
        (INPUT, WEIGHT, None, 0),
        "stride: expected an integer from 1 to 2147483647, got 0",
    ),
    (
        km.conv2d,
        (INPUT, WEIGHT, None, [1, 1, 1]),
        "stride: expected 1 or 2 integers, got (1, 1, 1)",
    ),
    (km.conv2d, (INPUT, WEIGHT, None, {}), "stride: expected an integer"),
    (km.conv2d, (INPUT, WEIGHT, None, 1, "full"), 'padding: expected numbers, "same" or "valid"'),
    (km.conv2d, (INPUT, WEIGHT, None, 1, 0, 3), "input: expected a padded size of at least [7, 7]"),
    (
        km.conv2d,
        (INPUT, WEIGHT, None, 1, 0, 1, 4),
        "groups: expected a divisor of the 6 input channels",
    ),
    (km.conv2d_nhwc, (INPUT, WEIGHT), "weight: expected 5 input channels in each group, got 3"),
    (
        km.conv3d_custom,
        (INPUT[None], WEIGHT[None], 1, (1, -1, 1), 1),
        "pads: expected an integer from 0",
    ),
    (
        km.group_norm,
        (INPUT, 4, None, None),
        "num_groups: expected a divisor of the 6 channels, got 4",
    ),
    (km.group_norm, (INPUT, 2, create_zeros(5), None), "weight: expected shape [6], got [5]"),
    (km.group_norm, (INPUT, 2, None, None, np.nan), "eps: expected a finite number of at least 0"),
    (
        km.fused_group_norm_silu_nhwc,
        (INPUT, 1, None, None, 0, 2),
        "act_type: expected 0 (none) or 1",
    ),
    (
        km.affine_grid,
        (create_zeros(1, 3, 3), INPUT.shape),
        "theta: expected shape [1, 2, 3] for the size",
    ),
    (
        km.affine_grid,
        (create_zeros(2, 2, 3), INPUT.shape),
        "theta: expected shape [1, 2, 3] for the size",
    ),
    (
        km.affine_grid,
        (create_zeros(1, 2, 3), (5, 5)),
        "size: expected (N, C, H, W) or (N, C, D, H, W), got",
    ),
    (
        km.grid_sample,
        (INPUT, create_zeros(1, 2, 2, 3)),
        "grid: expected shape [1, H, W, 2], got [1, 2, 2, 3]",
    ),
    (
        km.grid_sample,
        (INPUT, create_zeros(1, 2, 2, 2), "area"),
        "mode: expected one of bilinear, nearest, bicubic",
    ),
    (
        km.affine_sample,
        (INPUT, create_zeros(1, 2, 3), (1, 3, 4, 4)),
        "size: expected the input's batch and chan",
    ),
    (
        km.mhc_pre,
        (create_zeros(0, 4, 8), *MHC_WEIGHTS),
        "x: expected at least one element, got shape [0, 4, 8]",
    ),
    (
        km.mhc_pre,
        (create_zeros(2, 4, 8), MHC_WEIGHTS[0], create_zeros(2), MHC_WEIGHTS[2]),
        "alpha: expected shape [3], got [2]",
    ),
    (
        km.mhc_pre,
        (create_zeros(2, 4, 8), *MHC_WEIGHTS, None, 0, 0, 2),
        "out_flag: expected 0 or 1, got 2",
    ),
    (km.mhc_sinkhorn, (create_zeros(2, 4, 3),), "h_res: expected shape [2, 3, 3], got [2, 4, 3]"),
    (
        km.mhc_post,
        (create_zeros(2, 4, 8), create_zeros(2, 4, 4), create_zeros(3, 8), create_zeros(2, 4)),
        "h_out: expected shape [2, 8], got",
    ),
    (km.ncdhw_to_ndc1hwc0, (INPUT,), "x: expected 5 axes, none empty, got [1, 6, 5, 5]"),
    (km.ncdhw_to_fz3d, (INPUT[None], 0), "c0: expected an integer from 1"),
    (
        km.ndc1hwc0_to_ncdhw,
        (create_zeros(1, 1, 2, 1, 1, 16), 33),
        "channels: expected an integer from",
    ),
    (km.ref_conv2d, (INPUT, WEIGHT, create_zeros(5)), "bias: expected shape [4], got [5]"),
    (km.prepare, (torch.conv2d, WEIGHT), "function: expected kernelmill's conv2d"),
    (km.prepare, (km.conv2d,), "arguments: expected those of conv2d after its first"),
    (km.set_num_threads, (0,), "count: expected a number of threads from 1 to 256, got 0"),
]


@pytest.mark.parametrize(
    ("function", "args", "message"), INVALID_CALLS, ids=[case[2][:30] for case in INVALID_CALLS]
)
def test_invalid_argument_error_names_the_argument(function, args, message):
    with pytest.raises(km.Error, match=f"^{re.escape(message)}"):
        function(*args)


def test_out_of_memory_error_names_the_output_shape():
    program = """
        import resource, numpy, kernelmill
        resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
        try:
            kernelmill.affine_grid(numpy.zeros((1, 2, 3), "f4"), (1, 1, 2**17, 2**17))
        except kernelmill.Error as error:
            print(error)
    """
    message = "out of memory: affine_grid returns [1, 131072, 131072, 2]"
    assert wait_for_process(start_python(program)) == message


def test_missing_compiler_error_names_the_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(km.Error, match="C compiler 'no-such-compiler' was not found"):
        km.conv2d(INPUT, WEIGHT)
