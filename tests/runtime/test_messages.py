"""The runtime's layout equivalence and suggested spec entries match the generator's."""

import ctypes
import itertools
import math

import numpy as np
import pytest

from kernelmill.execution import abi
from kernelmill.frontends import operators, spec
from kernelmill.ir.layouts import to_storage
from kernelmill.ir.problem import get_operator_code, serialize_attributes
from kernelmill.ir.tensor import DType, Layout
from kernelmill.resources import RUNTIME_DIRECTORY
from support.libraries import run_command

NO_SPECIALIZATION = 3

ENTRIES = """
[[kernel]]
operator = "conv2d"
input = [2, 32, 9, 11]
weight = [48, 16, 3, 2]
groups = 2
dtype = ["f32", "bf16"]
layout = ["NCHW", "NHWC", "NC1HWC0"]
output_layout = ["NCHW", "NHWC"]
bias = [false, true, "f32"]
residual = [false, true]
stride = [2, 1]
dilation = [1, 3]
padding_before = [0, 1]
padding_after = [2, 3]
activation = ["none", "relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hard_swish"]

[[kernel]]
operator = "conv3d"
input = [100, 1000, 100, 100, 100]
weight = [1000, 1000, 11, 11, 11]
dtype = "bf16"
layout = ["NDHWC", "NDC1HWC0"]
bias = "f32"
residual = true
stride = 10
padding = 10
activation = "hard_swish"
enable_hf32 = true

[[kernel]]
operator = "group_norm"
input = [[1, 32, 5], [1, 32, 5, 6], [3, 32, 5, 6, 7]]
dtype = "f16"
groups = 8
layout = ["plain", "channels_last", "blocked"]
weight = [false, true, "f32"]
bias = [false, true]
eps = [0.0, 1e-5, 1.2345678e-7, 1.0, 3.4e38, 1e-45]

[[kernel]]
operator = "affine_grid"
size = [[2, 3, 4, 5], [2, 3, 4, 5, 6]]
dtype = ["f32", "f16"]
align_corners = [false, true]

[[kernel]]
operator = "grid_sample"
input = [2, 3, 4, 5]
grid = [2, 6, 7, 2]
dtype = "f16"
grid_dtype = ["f16", "f32"]
layout = ["NCHW", "NHWC"]
mode = ["bilinear", "nearest", "bicubic"]
padding_mode = ["zeros", "border", "reflection"]

[[kernel]]
operator = "affine_sample"
input = [2, 3, 4, 5, 6]
size = [2, 3, 7, 8, 9]
dtype = "bf16"
theta_dtype = ["bf16", "f32"]

[[kernel]]
operator = "mhc_pre"
x = [7, 4, 64]
dtype = ["f32", "bf16"]
gamma = [false, true]
out_flag = [0, 1]
sinkhorn_iters = [0, 20]

[[kernel]]
operator = "mhc_sinkhorn"
h_res = [7, 6, 6]
dtype = ["f32", "f16"]

[[kernel]]
operator = "mhc_post"
x = [7, 4, 64]
dtype = ["f32", "bf16"]
"""


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("dtype", "layout", "rank")),
        ("shape", ctypes.c_ssize_t * 8),
        ("strides", ctypes.c_void_p),
    )


def create_descriptor(shape, layout, dtype=DType.F32):
    return ctypes.pointer(
        Tensor(None, [*DType].index(dtype), [*Layout].index(layout), len(shape), shape)
    )


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    path = tmp_path_factory.mktemp("runtime") / "runtime.so"
    sources = RUNTIME_DIRECTORY.glob("src/*.c")
    run_command(
        "cc",
        "-shared",
        "-fPIC",
        f"-I{RUNTIME_DIRECTORY}/include",
        *sources,
        "-lm",
        "-pthread",
        "-o",
        path,
    )
    library = ctypes.CDLL(path)
    library.km_is_layout_equivalent.restype = ctypes.c_bool
    return library


def test_suggested_entry_matches_missing_specialization(runtime):
    empty_library = abi.Library(abi.VERSION, b"empty")
    plan, error = (ctypes.create_string_buffer(n) for n in (abi.PLAN_BYTES, abi.ERROR_BYTES))
    for problem in spec.parse(ENTRIES).problems:
        tensors = [
            value and create_descriptor(value.type.shape, value.type.layout, value.type.dtype)
            for value in problem.tensors
        ]
        serialized_attributes = serialize_attributes(problem.operator, problem.attributes)
        status = runtime.km_plan_call(
            plan,
            ctypes.byref(empty_library),
            get_operator_code(problem.operator),
            (ctypes.POINTER(Tensor) * len(tensors))(*tensors),
            len(tensors),
            (ctypes.c_uint32 * len(serialized_attributes))(*serialized_attributes),
            error,
        )
        assert status == NO_SPECIALIZATION, error.value
        text = error.value.decode().partition("Add this to the spec:\n")[2]
        assert len(text) < 400  # The capacity left after a full list of nearest shapes.
        (suggested,) = spec.parse(text).problems
        assert operators.get_selection_key(suggested) == operators.get_selection_key(problem)


def test_layouts_are_equivalent_iff_bytes_are_equal(runtime):
    layouts = (Layout.PLAIN, Layout.CHANNELS_LAST, Layout.BLOCKED)
    for channels, rank in itertools.product((1, 2, 16, 17, 32), (1, 2, 3)):
        for spatial in itertools.product((1, 2), repeat=rank):
            shape = (2, channels, *spatial)
            logical = np.arange(1, math.prod(shape) + 1).reshape(shape)
            stored = {layout: to_storage(logical, layout).tobytes() for layout in layouts}
            for a, b in itertools.product(layouts, repeat=2):
                is_equivalent = runtime.km_is_layout_equivalent(
                    create_descriptor(shape, a), layouts.index(b)
                )
                assert is_equivalent == (stored[a] == stored[b]), (shape, a, b)
