"""In a strided Winograd convolution, the transformed points of a one-tap phase share weights."""

import pytest

from kernelmill.ir.tensor import Layout
from kernelmill.ops.conv import Conv
from kernelmill.options import Options
from kernelmill.transforms.pipeline import prepare_program
from support import kernel_runner
from support.graphs import GraphBuilder, create_conv_problem, create_window


def build_weight_sharing_program(problem, target, variant):
    unscheduled = prepare_program(problem, target, Options())
    (layer,) = unscheduled.layers
    for candidate in layer.candidates:
        if variant in (candidate.schedule.algorithm, candidate.schedule.parameters.get("weights")):
            plan = candidate.kernels[-1].weight_layout
            if plan.matrix_count < plan.point_count:
                return unscheduled.build_program([candidate])
    raise AssertionError(f"expected a {variant} candidate that shares weights, got none")


def create_constant_weight_problem(shape, weight):
    builder = GraphBuilder()
    builder(
        Conv(create_window(2, stride=2, padding=1)),
        builder.input(shape, layout=Layout.BLOCKED),
        builder.constant(*weight),
    )
    return builder.problem(layout=Layout.BLOCKED)


@pytest.mark.parametrize("target", kernel_runner.HOST_TARGETS, ids=lambda target: target.name)
def test_shared_weights(target):
    channels_last = {"layout": Layout.CHANNELS_LAST}
    cases = [
        (create_conv_problem((2, 40, 23, 29), (24, 40, 3, 3), stride=2), "pretransformed"),
        (create_conv_problem((1, 72, 23, 29), (24, 72, 3, 3), stride=2), "on_the_fly"),
        (
            create_conv_problem((1, 32, 13, 14, 15), (32, 32, 3, 3, 3), stride=2, **channels_last),
            "pretransformed",
        ),
        # Two one-tap phases.
        (create_conv_problem((1, 32, 31, 35), (32, 32, 4, 4), stride=3), "pretransformed"),
        (create_constant_weight_problem((1, 32, 20, 24), (32, 32, 3, 3)), "pretransformed"),
    ]
    if target.vector_length > 1:
        cases.append(
            (
                create_conv_problem((1, 3, 40, 50), (32, 3, 3, 3), stride=2, **channels_last),
                "winograd_1d",
            )
        )
    programs = [
        build_weight_sharing_program(problem, target, variant) for problem, variant in cases
    ]
    kernel_runner.check_library(kernel_runner.Library(programs, flags=["-O1"]))
