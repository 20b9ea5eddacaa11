"""The functions under autograd, `torch.compile` and PyTorch's other tracers."""

import pytest
import torch

import kernelmill as km
from support.tensors import (
    assert_within_bound,
    create_conv_case,
    create_random_tensor,
    start_python,
    wait_for_process,
)


def run_scaled_conv(x, weight, bias):
    return km.conv2d(x, weight, bias, padding=[1, 1]) * 2


def test_backward_raises():
    x, weight, bias, expected = create_conv_case()
    y = run_scaled_conv(x, weight.requires_grad_(), bias)
    assert_within_bound(y.detach(), 2 * expected)
    with pytest.raises(km.Error, match="conv2d has no backward pass"):
        y.sum().backward()
    with pytest.raises(km.Error, match="ncdhw_to_fz3d has no backward pass"):
        km.ncdhw_to_fz3d(weight[None]).sum().backward()
    with torch.no_grad():
        assert not run_scaled_conv(x, weight, bias).requires_grad


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_forward_mode_ad_raises():
    x, weight, bias, _ = create_conv_case()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(km.Error, match="no forward-mode"):
        run_scaled_conv(torch.autograd.forward_ad.make_dual(x, x), weight, bias)


def test_fullgraph_raises_only_when_backward_runs():
    x, weight, bias, expected = create_conv_case()
    compiled = torch.compile(run_scaled_conv, fullgraph=True, backend="aot_eager")
    y = compiled(x, weight.requires_grad_(), bias)
    assert_within_bound(y.detach(), 2 * expected)
    with pytest.raises(km.Error, match="no backward pass"):
        y.sum().backward()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_fullgraph_with_every_call_type(backend):
    x, weight, bias, _ = create_conv_case()
    prepared = km.prepare(km.conv2d, weight, bias, padding=1)
    mhc = (
        create_random_tensor(2, 3, 4, 40),
        create_random_tensor(24, 160),
        create_random_tensor(3),
        create_random_tensor(24),
    )

    def program(x, theta, scale):
        grid = km.affine_grid(theta + 1, (2, 1, 5, 9), True)
        normalized = km.group_norm(x.repeat(1, 2, 1, 1)[..., :5, :7], 3, scale, scale, eps=1e-3)
        return prepared(x), grid, normalized, km.ncdhw_to_ndc1hwc0(x[None]), km.mhc_pre(*mhc)

    inputs = x, create_random_tensor(2, 2, 3), create_random_tensor(12)
    compiled = torch.compile(program, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(*inputs), program(*inputs), rtol=0, atol=0)


def test_a_symbolic_token_count_stays_symbolic():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(km.mhc_sinkhorn, fullgraph=True, dynamic=True, backend=backend)
    for token_count in (5, 6, 70):
        h_res = create_random_tensor(token_count, 4, 4)
        assert torch.equal(compiled(h_res, num_iters=5), km.mhc_sinkhorn(h_res, num_iters=5))
    assert len(graphs) == 1


def test_tracers_do_not_record_the_result_as_a_constant():
    from torch.fx.experimental.proxy_tensor import make_fx

    first, (*second, expected) = create_conv_case()[:3], create_conv_case()
    assert_within_bound(make_fx(run_scaled_conv)(*first)(*second), 2 * expected)
    with pytest.raises(km.Error, match="input: expected a tensor with memory"):
        torch.vmap(lambda x: run_scaled_conv(x, *first[1:]))(first[0][None])


def test_pytorch_is_optional_and_can_be_imported_later():
    program = """
        import sys
        import numpy as np
        import kernelmill
        assert not {"jinja2", "onnx", "pydantic"} & sys.modules.keys()
        shapes = (2, 6, 9, 11), (10, 6, 3, 3), (10,)
        kernelmill.conv2d(*(np.ones(shape, np.float32) for shape in shapes), padding=1)
        assert "torch" not in sys.modules

        import torch
        compiled = torch.compile(kernelmill.conv2d, fullgraph=True, backend="eager")
        print(compiled(*map(torch.ones, shapes), padding=1).max().round(decimals=3).item())
    """
    assert wait_for_process(start_python(program)) == "55.0"


def test_unsupported_pytorch_version_is_rejected():
    program = """
import torch, kernelmill as km
torch.__version__ = torch.torch_version.TorchVersion("2.7.1")
try:
    km.mhc_sinkhorn(torch.ones(1, 4, 4))
except km.Error as error:
    print(error)
"""
    assert "PyTorch: expected version 2.8 or later, got 2.7.1" in wait_for_process(
        start_python(program)
    )
