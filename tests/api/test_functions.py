"""Each function and its `ref_` function against PyTorch in float64, in each dtype and layout."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import kernelmill
from kernelmill.api.functions import OPERATORS
from kernelmill.execution import native
from support.tensors import DTYPES, assert_within_bound, create_random_tensor, to_float64, to_numpy


def to_channels_last(tensor):
    """Returns a copy with the same shape and channels-last strides."""
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def wrap_nhwc(function, tensor_count):
    def wrapper(*args, **kwargs):
        channels_first = [x.movedim(-1, 1) for x in args[:tensor_count]]
        return function(*channels_first, *args[tensor_count:], **kwargs).movedim(1, -1)

    return wrapper


def norm_silu(x, groups, weight, bias, eps=1e-5, act_type=1):
    y = functional.group_norm(x, groups, weight, bias, eps)
    return functional.silu(y) if act_type else y


def affine_sample(x, theta, size, mode, padding_mode, align_corners):
    grid = functional.affine_grid(theta, size, align_corners)
    return functional.grid_sample(x, grid, mode, padding_mode, align_corners)


def mhc_pre(x, phi, alpha, bias, gamma=None, norm_eps=1e-6, hc_eps=1e-6, out_flag=0):
    n = x.shape[-2]
    inv_rms = (x.flatten(-2).square().mean(-1) + norm_eps).rsqrt()
    h_mix = functional.linear((x if gamma is None else x * gamma).flatten(-2), phi)
    parts = zip((h_mix * inv_rms[..., None]).split([n, n, n * n], -1), alpha, strict=True)
    pre, post, res = (w * a + b for (w, a), b in zip(parts, bias.split([n, n, n * n]), strict=True))
    h_pre = pre.sigmoid() + hc_eps
    optional_outputs = (inv_rms, h_mix, h_pre) if out_flag else (None,) * 3
    return (
        (h_pre[..., None] * x).sum(-2),
        2 * post.sigmoid(),
        res.unflatten(-1, (n, n)),
        *optional_outputs,
    )


def mhc_sinkhorn(h_res, eps=1e-6, num_iters=20):
    m = h_res.softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (num_iters - 1):
        m = m / (m.sum(axis, keepdim=True) + eps)
    return m


ORACLES = {
    "conv2d": functional.conv2d,
    "conv2d_nhwc": wrap_nhwc(functional.conv2d, 2),
    "conv3d": functional.conv3d,
    "conv3d_custom": lambda x, w, strides, pads, dilations, bias, enable_hf32: functional.conv3d(
        x, w, bias, strides, pads, dilations
    ),
    "group_norm": functional.group_norm,
    "fused_group_norm_silu": norm_silu,
    "fused_group_norm_silu_nhwc": wrap_nhwc(partial(norm_silu, act_type=0), 1),
    "affine_grid": functional.affine_grid,
    "grid_sample": functional.grid_sample,
    "affine_sample": affine_sample,
    "mhc_pre": mhc_pre,
    "mhc_sinkhorn": mhc_sinkhorn,
    "mhc_post": lambda x, h_res, h_out, h_post: (
        h_post[..., None] * h_out[..., None, :] + h_res.mT @ x
    ),
}


def generate_calls(dtype):
    """Each function's usual call first; then its other layouts and arguments."""
    random, random_f32 = partial(create_random_tensor, dtype=dtype), create_random_tensor
    mhc = random_f32(24, 160) / 12, random_f32(3), random_f32(24)
    yield "conv2d", (random(2, 6, 9, 11), random(10, 6, 3, 3), random(10)), {"padding": 1}
    yield (
        "conv2d_nhwc",
        (random(1, 9, 8, 6), random(20, 3, 2, 3), random_f32(20), (2, 1), [0, 1], 2, 2),
        {},
    )
    yield (
        "conv3d",
        (random(1, 4, 5, 6, 7), random(6, 2, 1, 3, 3), None, (1, 2, 1), (0, 1, 1), 1, 2),
        {},
    )
    window = [1, 1, 2], [1, 0, 1], [1, 2, 1]
    yield (
        "conv3d_custom",
        (random(1, 3, 4, 7, 6), random(5, 3, 3, 2, 3), *window, random(5), False),
        {},
    )
    yield "group_norm", (random(2, 12, 5, 7), 3, random(12), random(12)), {"eps": 1e-3}
    yield "fused_group_norm_silu", (random(1, 8, 3, 4, 5), 2, random_f32(8), None), {}
    yield (
        "fused_group_norm_silu_nhwc",
        (random(2, 5, 3, 20), 4, random(20), random(20)),
        {"act_type": 1},
    )
    yield "affine_grid", (random(2, 2, 3), torch.Size([2, 1, 5, 9]), True), {}
    yield "grid_sample", (random(2, 3, 6, 7), random(2, 4, 5, 2), "bilinear", "zeros", False), {}
    sampling = "bilinear", "border", True
    yield "affine_sample", (random(1, 2, 4, 5, 6), random(1, 3, 4), [1, 2, 3, 4, 9], *sampling), {}
    yield "mhc_pre", (random(5, 4, 40), *mhc, random_f32(4, 40)), {"out_flag": 1, "hc_eps": 1e-3}
    yield "mhc_sinkhorn", (random(2, 3, 4, 4),), {"num_iters": 5}
    yield (
        "mhc_post",
        (random(2, 3, 4, 40), random_f32(2, 3, 4, 4), random(2, 3, 40), random_f32(2, 3, 4)),
        {},
    )

    yield "conv2d", (to_channels_last(random(2, 6, 5, 7)), random(4, 6, 2, 2)), {"padding": "same"}
    yield "conv2d", (random(1, 6, 5, 7), to_channels_last(random(4, 6, 3, 3))), {"stride": 2}
    yield "conv2d", (random(6, 5, 7), random(6, 1, 3, 3)), {"groups": 6}
    yield (
        "conv3d",
        (to_channels_last(random(1, 4, 3, 4, 5)), to_channels_last(random(6, 4, 2, 2, 2))),
        {},
    )
    yield (
        "conv3d_custom",
        (random(1, 16, 6, 6, 6), random(16, 16, 3, 3, 3), 1, 1, 1, None, True),
        {},
    )
    yield "group_norm", (to_channels_last(random(2, 12, 5, 7)), 3, None, None), {}
    yield "fused_group_norm_silu", (random(2, 8, 37), 8, random(8), random(8)), {}
    yield "fused_group_norm_silu_nhwc", (random(1, 5, 3, 6), 2, None, random(6)), {}
    yield "affine_grid", (random(1, 3, 4), (1, 1, 1, 3, 4), False), {}
    yield (
        "grid_sample",
        (
            to_channels_last(random(1, 3, 6, 7)),
            random_f32(1, 4, 5, 2),
            "bicubic",
            "reflection",
            True,
        ),
        {},
    )
    yield "mhc_pre", (random(2, 3, 4, 40), *mhc), {}


def _generate_cases():
    """The quick suite has each usual call in each dtype, and the others in one dtype each."""
    for dtype_index, dtype in enumerate(DTYPES):
        for call_index, (name, args, kwargs) in enumerate(generate_calls(dtype)):
            is_quick = call_index < len(ORACLES) or call_index % len(DTYPES) == dtype_index
            marks, label = (
                () if is_quick else pytest.mark.long,
                f"{name}-{call_index}-{DTYPES[dtype]}",
            )
            yield pytest.param(name, args, kwargs, dtype, marks=marks, id=label)


def to_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "args", "kwargs", "dtype"), list(_generate_cases()))
def test_against_pytorch(name, args, kwargs, dtype):
    function, reference = getattr(kernelmill, name), getattr(kernelmill, f"ref_{name}")
    arrays = list(map(to_numpy, args))
    results = [
        ORACLES[name](*map(to_float64, args), **kwargs),
        function(*args, **kwargs),
        function(*arrays, **kwargs),
        reference(*args, **kwargs),
        reference(*arrays, **kwargs),
    ]
    assert to_tuple(results[1])[0].dtype is dtype
    for expected, tensor, array, ref_tensor, ref_array in zip(*map(to_tuple, results), strict=True):
        if expected is None:
            assert all(other is None for other in (tensor, array, ref_tensor, ref_array))
            continue
        assert_within_bound(tensor, expected, relaxed_accuracy=name == "conv3d_custom" and args[-1])
        assert type(array) is np.ndarray
        assert array.tobytes() == to_numpy(tensor).tobytes()
        torch.testing.assert_close(ref_tensor, expected, rtol=1e-10, atol=1e-10)
        np.testing.assert_array_equal(ref_array, ref_tensor.numpy(), strict=True)
        channels_last = name == "conv2d" and not args[1].is_contiguous()
        order = torch.channels_last if channels_last else torch.contiguous_format
        assert tensor.is_contiguous(memory_format=order)


def test_every_function_has_an_oracle_and_a_reference():
    assert set(ORACLES) == set(OPERATORS)
    for name in OPERATORS:
        function, reference = getattr(kernelmill, name), getattr(kernelmill, f"ref_{name}")
        assert inspect.signature(reference) == inspect.signature(function)


def test_a_pointwise_weight_can_be_channels_last():
    x, weight = create_random_tensor(1, 4, 3, 5), create_random_tensor(6, 4, 1, 1)
    for variant in (weight, weight.to(memory_format=torch.channels_last)):
        assert kernelmill.ref_conv2d(x, variant).stride() == functional.conv2d(x, variant).stride()


def test_new_token_count_reuses_the_kernel():
    kernelmill.mhc_sinkhorn(create_random_tensor(1, 4, 4), num_iters=5)
    loaded_count = len(native._LOADED_SPECIALIZATIONS)
    for token_count in (2, 17, 300):
        h_res = create_random_tensor(token_count, 4, 4)
        result = kernelmill.mhc_sinkhorn(h_res, num_iters=5)
        assert_within_bound(result, mhc_sinkhorn(h_res.double(), num_iters=5))
    assert len(native._LOADED_SPECIALIZATIONS) == loaded_count


@pytest.mark.parametrize("c0", [8, 16])
@pytest.mark.parametrize("convert", [to_numpy, torch.asarray])
def test_ascend_layouts(c0, convert):
    x = create_random_tensor(18, 20, 2, 3, 4, dtype=torch.bfloat16)
    c1 = -(-20 // c0)
    blocked = torch.zeros(18, 2, c1, 3, 4, c0, dtype=x.dtype)
    fractal = torch.zeros(2 * c1 * 3 * 4, 2, 16, c0, dtype=x.dtype)
    n, c, d, h, w = torch.meshgrid(*map(torch.arange, x.shape), indexing="ij")
    blocked[n, d, c // c0, h, w, c % c0] = x
    fractal[((d * c1 + c // c0) * 3 + h) * 4 + w, n // 16, n % 16, c % c0] = x
    for actual, expected in (
        (kernelmill.ncdhw_to_ndc1hwc0(convert(x), c0), blocked),
        (kernelmill.ncdhw_to_fz3d(convert(x), c0=c0), fractal),
        (kernelmill.ndc1hwc0_to_ncdhw(convert(blocked), 20), x),
    ):
        assert type(actual) is type(convert(x))
        np.testing.assert_array_equal(to_numpy(actual), to_numpy(expected), strict=True)
