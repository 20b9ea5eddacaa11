"""Norms, grids and mHC are within tolerance on random shapes, layouts, dtypes and inputs."""

import itertools
import random

import pytest

from kernelmill.input_patterns import apply_pattern, list_patterns
from kernelmill.ir.problem import CHOICES
from kernelmill.ir.tensor import DType, TensorType
from kernelmill.ops.grid import AffineGrid, AffineSample, GridSample
from kernelmill.ops.mhc import MhcPost, MhcPre, MhcSinkhorn
from kernelmill.ops.norm import GroupNorm, LayerNorm
from kernelmill.transforms.pipeline import lower_problem
from support import kernel_runner
from support.graphs import LAYOUTS, GraphBuilder
from support.operators import F32, PLAIN, create_chain_problem

PROBLEMS_PER_LIBRARY = 24
PATTERNS_PER_PROBLEM = 2
QUICK_PROBLEM_COUNT = 3 * PROBLEMS_PER_LIBRARY
LONG_PROBLEM_COUNT = 42 * PROBLEMS_PER_LIBRARY


class ProblemBuilder(GraphBuilder):
    """Each `create_*` returns a problem, and a transform of its standard normal inputs or None."""

    def pick_extents(self, count, max_extent):
        """Log-uniform from 1 to `max_extent`."""
        return tuple(int((max_extent + 1) ** self.random.random()) for _ in range(count))

    def pick_flag(self):
        return self.pick(False, True)

    def pick_batch(self):
        """The batch size, and whether it is a run-time value."""
        return self.pick((1, False), (1, False), (2, False), (5, False), (1, True))

    def create_group_norm(self):
        pick, (batch_size, batched), rank = self.pick, self.pick_batch(), self.pick(1, 2, 2, 3)
        group_count, dtype = pick(1, 1, 2, 3, 8, 32), pick(F32, *DType)
        channel_count = group_count * pick(1, 2, 3, 4, 10, 16)
        size = self.pick_extents(rank, (300_000 / channel_count) ** (1 / rank))
        layout, has_weight, has_bias = pick(*LAYOUTS), self.pick_flag(), self.pick_flag()
        x = TensorType((batch_size, channel_count, *size), dtype, layout, batched)
        parameters = [TensorType((channel_count,), pick(F32, dtype))] * (has_weight + has_bias)
        op = GroupNorm(group_count, pick(1e-5, 1e-6, 0.1), has_weight, has_bias)
        epilogue = pick((), ("silu",), ("silu",), ("relu",))
        problem = create_chain_problem(
            [x, *parameters], op, *epilogue, layout=pick(layout, layout, *LAYOUTS)
        )
        mean, deviation = pick((0, 1), (0, 1), (3, 1), (100, 0.1), (-5, 500))
        return problem, lambda x, *parameters: (x * deviation + mean, *parameters)

    def create_layer_norm(self):
        (batch_size, batched), dtype = self.pick_batch(), self.pick(*DType)
        shape = (batch_size, *self.pick_extents(1, 20), *self.pick_extents(1, 5000))
        axis, has_weight, has_bias = self.pick(1, 2, -1), self.pick_flag(), self.pick_flag()
        parameters = [TensorType(shape[axis:], dtype)] * (has_weight + has_bias)
        x = TensorType(shape, dtype, batched=batched)
        op = LayerNorm(axis, 1e-5, has_weight, has_bias)
        return create_chain_problem([x, *parameters], op, *self.pick((), ("tanh",))), None

    def create_affine_grid(self):
        (batch_size, batched), rank = self.pick_batch(), self.pick(2, 3)
        theta = TensorType((batch_size, rank, rank + 1), self.pick(*DType), batched=batched)
        op = AffineGrid(self.pick_extents(rank, 10 ** (5 / rank)), self.pick_flag())
        return create_chain_problem([theta], op), None

    def create_sample(self):
        pick, (batch_size, batched), rank = self.pick, self.pick_batch(), self.pick(2, 2, 3)
        image, size = (self.pick_extents(rank, 10 ** (4 / rank)) for _ in range(2))
        dtype, layout, is_affine = pick(F32, *DType), pick(PLAIN, *LAYOUTS), self.pick_flag()
        mode = pick(*(mode for mode in CHOICES["mode"] if rank == 2 or mode != "bicubic"))
        setting = mode, pick(*CHOICES["padding_mode"]), self.pick_flag()
        x = TensorType((batch_size, pick(1, 2, 3, 8, 17, 40), *image), dtype, layout, batched)
        shape = (batch_size, rank, rank + 1) if is_affine else (batch_size, *size, rank)
        points = TensorType(shape, pick(F32, dtype), PLAIN, batched)
        op = AffineSample(size, *setting) if is_affine else GridSample(*setting)
        point_scale = pick(0.3, 0.7, 3)
        problem = create_chain_problem([x, points], op, layout=pick(layout, layout, *LAYOUTS))
        return problem, lambda x, points: (x, points * point_scale)

    def pick_token_shape(self):
        """The stream count, the width, and a factory of types with a leading token axis."""
        token_count, batched = self.pick((1, True), (self.pick_extents(1, 40)[0], False))
        stream_count, (width,) = self.pick(1, 2, 3, 4, 4, 4, 6, 8), self.pick_extents(1, 7168)

        def create_type(*shape, dtype=F32):
            return TensorType((token_count, *shape), dtype, batched=batched)

        return stream_count, width, create_type

    def create_mhc_pre(self):
        pick, (stream_count, width, create_type) = self.pick, self.pick_token_shape()
        mix_count, feature_count = stream_count * (stream_count + 2), stream_count * width
        shapes = [(mix_count, feature_count), (3,), (mix_count,), (stream_count, width)]
        weights = map(TensorType, shapes[: pick(3, 4)])
        op = MhcPre(
            norm_eps=pick(1e-6, 0.1),
            hc_eps=pick(1e-6, 0.01),
            out_flag=self.pick_flag(),
            sinkhorn_iters=pick(0, 0, 1, 20),
        )
        x = create_type(stream_count, width, dtype=pick(*DType))
        problem = create_chain_problem([x, *weights], op)
        return problem, lambda x, phi, *parameters: (x, phi / feature_count**0.5, *parameters)

    def create_mhc_sinkhorn(self):
        pick, (stream_count, _, create_type) = self.pick, self.pick_token_shape()
        op = MhcSinkhorn(pick(1e-6, 0.0, 0.01), pick(1, 2, 20))
        x = create_type(stream_count, stream_count, dtype=pick(*DType))
        return create_chain_problem([x], op), None

    def create_mhc_post(self):
        (stream_count, width, create_type), dtype = self.pick_token_shape(), self.pick(*DType)
        gate_dtype = self.pick(F32, dtype)
        x, h_out = create_type(stream_count, width, dtype=dtype), create_type(width, dtype=dtype)
        h_res = create_type(stream_count, stream_count, dtype=gate_dtype)
        h_post = create_type(stream_count, dtype=gate_dtype)
        return create_chain_problem([x, h_res, h_out, h_post], MhcPost()), None


PROBLEM_FACTORIES = [
    *[ProblemBuilder.create_group_norm, ProblemBuilder.create_sample] * 3,
    *[ProblemBuilder.create_mhc_pre] * 2,
    ProblemBuilder.create_layer_norm,
    ProblemBuilder.create_affine_grid,
    ProblemBuilder.create_mhc_sinkhorn,
    ProblemBuilder.create_mhc_post,
]


def create_case(seed):
    builder = ProblemBuilder(seed)
    problem, transform = PROBLEM_FACTORIES[seed % len(PROBLEM_FACTORIES)](builder)
    inputs = kernel_runner.create_random_inputs(problem, seed, batch=builder.pick(1, 2, 3, 19))
    transformed = transform(*inputs) if transform else inputs
    return problem, [
        array.astype(original.dtype) for array, original in zip(transformed, inputs, strict=True)
    ]


def _generate_library_params():
    targets = itertools.cycle(kernel_runner.HOST_TARGETS)
    first_seeds = range(0, LONG_PROBLEM_COUNT, PROBLEMS_PER_LIBRARY)
    for first_seed, target in zip(first_seeds, targets, strict=False):
        marks = pytest.mark.long if first_seed >= QUICK_PROBLEM_COUNT else ()
        yield pytest.param(first_seed, target, marks=marks, id=f"{first_seed}-{target.name}")


@pytest.mark.parametrize(("first_seed", "target"), list(_generate_library_params()))
def test_random_problems(first_seed, target):
    seeds = range(first_seed, first_seed + PROBLEMS_PER_LIBRARY)
    problems, inputs = zip(*map(create_case, seeds), strict=True)
    library = kernel_runner.Library([lower_problem(problem, target) for problem in problems])
    kernel_runner.check_library(library, inputs)
    for index, (x, *parameters) in enumerate(inputs):
        seed, dtype = first_seed + index, problems[index].graph.inputs[0].type.dtype
        for name in random.Random(seed).sample(list_patterns(dtype)[1:], PATTERNS_PER_PROBLEM):
            print(f"seed {seed}: {name}")  # pytest shows it on a failure
            kernel_runner.check_program(library, index, [apply_pattern(name, x, seed), *parameters])
