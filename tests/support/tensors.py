"""Helpers for the tests of the Python API, whose reference is PyTorch in float64."""

import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from kernelmill import reference
from kernelmill.ir.tensor import DType

DTYPES = {torch.float32: DType.F32, torch.float16: DType.F16, torch.bfloat16: DType.BF16}

_generator = torch.Generator().manual_seed(0)


def create_random_tensor(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def to_numpy(value):
    """Returns a view of a tensor, with the same strides. Other values are returned unchanged."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype is torch.bfloat16:
        return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.numpy()


def to_float64(value):
    return value.double() if isinstance(value, torch.Tensor) else value


def assert_within_bound(actual, expected, relaxed_accuracy=False):
    actual = to_numpy(actual)
    (dtype,) = (dtype for dtype in DType if dtype.numpy == actual.dtype)
    assert actual.shape == tuple(expected.shape)
    accuracy = reference.measure_accuracy(actual, np.asarray(expected), dtype, relaxed_accuracy)
    assert accuracy.is_within_bound, accuracy


def create_conv_case():
    """Returns input, weight, bias and the result for padding=1. Tests share its cached kernel."""
    x, weight, bias = (
        create_random_tensor(2, 6, 9, 11),
        create_random_tensor(10, 6, 3, 3),
        create_random_tensor(10),
    )
    return x, weight, bias, functional.conv2d(x.double(), weight.double(), bias.double(), padding=1)


def start_python(program, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=variables, text=True, **pipes)


def wait_for_process(process):
    """Returns the standard output. Fails on a nonzero exit status or a timeout."""
    with process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return output.strip()
