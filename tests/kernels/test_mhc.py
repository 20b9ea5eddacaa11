import numpy as np

from kernelmill.ir.tensor import TensorType
from kernelmill.ops.mhc import MhcPost, MhcPre, MhcSinkhorn
from support import kernel_runner
from support.operators import BF16, F16, F32, create_chain_problem, on_each_width, on_every_width


def create_pre_problem(token_count, stream_count, width, dtype=F32, has_gamma=True, **attributes):
    """If `token_count` is None, it is a run-time value."""
    x = TensorType((token_count or 1, stream_count, width), dtype, batched=not token_count)
    mix_count = stream_count * stream_count + 2 * stream_count
    shapes = [(mix_count, stream_count * width), (3,), (mix_count,), (stream_count, width)][
        : 3 + has_gamma
    ]
    return create_chain_problem([x, *map(TensorType, shapes)], MhcPre(**attributes))


def create_pre_inputs(problem, token_count=1):
    x, phi, *parameters = kernel_runner.create_random_inputs(problem, batch=token_count)
    return [x, phi / np.float32(np.sqrt(phi.shape[1])), *parameters]


@on_each_width
def test_pre_at_any_token_count(target):
    problems = [
        create_pre_problem(None, 4, 640, BF16, out_flag=True),
        create_pre_problem(
            None, 4, 333, F16, has_gamma=False, sinkhorn_iters=20, hc_eps=1e-2, norm_eps=0.1
        ),
        create_pre_problem(None, 3, 7, out_flag=True, sinkhorn_iters=1, sinkhorn_eps=1e-2),
        create_pre_problem(5, 6, 100, sinkhorn_iters=3),
        create_pre_problem(1, 1, 1),
        create_pre_problem(2, 8, 1283, BF16, out_flag=True),
    ]
    library = kernel_runner.build_library(problems, target)
    for token_count in (1, 2, 53):
        kernel_runner.check_library(
            library, [create_pre_inputs(problem, token_count) for problem in problems]
        )


def test_token_result_is_independent_of_other_tokens():
    problem = create_pre_problem(None, 4, 2050, BF16, out_flag=True)
    library = kernel_runner.build_library([problem])
    x, *weights = create_pre_inputs(problem, 21)
    batch_outputs = library.run(0, [x, *weights], threads=2)
    kernel_runner.assert_accurate(problem, [x, *weights], batch_outputs)
    for token in (0, 7, 20):
        token_outputs = library.run(0, [x[token : token + 1], *weights], threads=3)
        assert [y[0].tobytes() for y in token_outputs] == [
            y[token].tobytes() for y in batch_outputs
        ]


def test_pre_with_huge_tiny_and_nonfinite_tokens():
    problem = create_pre_problem(6, 4, 50, norm_eps=0.0, sinkhorn_iters=2)
    x, *weights = create_pre_inputs(problem)
    x[1] *= 1e30
    x[2] *= 1e-30
    x[4, 3, 49] = np.nan
    kernel_runner.check_problems([problem], [[x, *weights]])


@on_each_width
def test_sinkhorn(target):
    problems = [
        create_chain_problem([TensorType((1, 4, 4), batched=True)], MhcSinkhorn()),
        create_chain_problem([TensorType((700, 4, 4), BF16)], MhcSinkhorn(1e-2, 1)),
        create_chain_problem([TensorType((19, 6, 6), F16)], MhcSinkhorn(0.0, 3)),
        create_chain_problem([TensorType((16, 1, 1))], MhcSinkhorn()),
    ]
    library = kernel_runner.build_library(problems, target)
    kernel_runner.check_library(library)
    (large_logits,) = kernel_runner.create_random_inputs(problems[0], batch=21)
    large_logits *= 100
    large_logits[7, 1, 2] = np.nan
    kernel_runner.assert_accurate(problems[0], [large_logits], library.run(0, [large_logits]))


def create_post_problem(
    token_count, stream_count, width, dtype, gate_dtype=F32, h_out_dtype=None, batched=False
):
    shapes = [
        ((token_count, stream_count, width), dtype),
        ((token_count, stream_count, stream_count), gate_dtype),
        ((token_count, width), h_out_dtype or dtype),
        ((token_count, stream_count), gate_dtype),
    ]
    return create_chain_problem(
        [TensorType(*shape, batched=batched) for shape in shapes], MhcPost()
    )


@on_each_width
def test_post(target):
    kernel_runner.check_problems(
        [
            create_post_problem(1, 4, 4099, BF16, batched=True),
            create_post_problem(40, 4, 1280, F32),
            create_post_problem(3, 6, 21, F16, F16),
            create_post_problem(2, 2, 40, BF16, h_out_dtype=F32),
            create_post_problem(1, 1, 1, F32),
        ],
        target=target,
    )


@on_every_width
def test_post_rounds_bf16_to_even_and_propagates_nan(target):
    x = np.arange(2**16, dtype=np.uint16).view(BF16.numpy).reshape(1, 1, -1).repeat(3, 0)
    h_res = np.uint32([0x3FC00000, 0x7FFFFFFF, 0xFFFFFFFF]).view(np.float32).reshape(3, 1, 1)
    inputs = [x, h_res, np.zeros((3, 2**16)), np.ones((3, 1))]
    ((y,),) = kernel_runner.run_problems([create_post_problem(3, 1, 2**16, BF16)], [inputs], target)
    with np.errstate(all="ignore"):
        expected = (x.astype(np.float32) * h_res).astype(BF16.numpy)
        np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))
