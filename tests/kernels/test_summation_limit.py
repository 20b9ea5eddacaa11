"""No candidate accumulates more than MAX_TERMS terms, so no tuning record can select one."""

import pytest

from kernelmill.ir.tensor import Layout
from kernelmill.kernels.common.microkernel import MAX_SUMMATION_LENGTH
from kernelmill.options import Options
from kernelmill.targets.target import TARGETS
from kernelmill.transforms.pipeline import lower_problem, prepare_program
from kernelmill.tuning.migration import parse_version_1_name
from support import graphs

LAST = Layout.CHANNELS_LAST
CHANNEL_COUNT = 8 * 643  # 643 is prime: no divisor lies between 8 and 643
MANY_CHANNELS = graphs.create_conv_problem(
    (1, CHANNEL_COUNT, 7, 7), (16, CHANNEL_COUNT, 7, 7), layout=LAST, padding=0
)
MANY_TAPS = graphs.create_conv_problem(
    (1, 8, 14, 14, 14), (8, 1, 13, 13, 13), layout=LAST, groups=8, padding=0
)


def get_layer(problem, target):
    (layer,) = prepare_program(problem, target, Options()).layers
    return layer


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_chunk_count_is_within_limit(target):
    schedules = [candidate.schedule for candidate in get_layer(MANY_CHANNELS, target).candidates]
    k_blocks = [s.parameters["k_block"] for s in schedules if s.algorithm in ("direct", "indirect")]
    assert CHANNEL_COUNT / min(k_blocks) <= MAX_SUMMATION_LENGTH


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_large_depthwise_kernel_has_only_direct_candidates(target):
    candidates = get_layer(MANY_TAPS, target).candidates
    assert {candidate.schedule.algorithm for candidate in candidates} == {"direct"}


@pytest.mark.parametrize(
    "name",
    [
        "direct outputs tile 1x16 box 1x1x1 slab 16 chunk 6 staging pixels",
        "indirect outputs tile 1x16 box 1x1x1x1 chunk 8",
    ],
)
def test_recorded_schedule_over_limit_is_replaced(name):
    """Release 0.1.0 offered these schedules."""
    target, schedule = TARGETS["avx2"], parse_version_1_name(name)
    layer = get_layer(MANY_CHANNELS, target)
    program = lower_problem(MANY_CHANNELS, target, Options(choices={layer.workload: schedule}))
    step = program.run[-1]
    assert step.schedule == step.tuned_schedule != schedule
    assert CHANNEL_COUNT / step.schedule.parameters["k_block"] <= MAX_SUMMATION_LENGTH
