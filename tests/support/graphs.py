"""Small graphs for tests, and seeded random ones."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from math import prod

import numpy as np

from kernelmill.errors import Error
from kernelmill.ir.graph import Graph, Value, create_node
from kernelmill.ir.problem import MODEL, Problem
from kernelmill.ir.tensor import DType, Layout, TensorType
from kernelmill.kernels.common.geometry import WindowKernel
from kernelmill.ops.conv import Conv, ConvTranspose, Window
from kernelmill.ops.movement import Concat, Slice
from kernelmill.ops.norm import GroupNorm
from kernelmill.ops.pointwise import Pointwise
from kernelmill.ops.pooling import MaxPool, SumPool
from kernelmill.ops.reduce import Reduce
from kernelmill.ops.resize import Resize
from kernelmill.options import Options
from kernelmill.transforms.pipeline import prepare_program

LAYOUTS = (Layout.PLAIN, Layout.CHANNELS_LAST, Layout.BLOCKED)
WEIGHT_LAYOUTS = (Layout.PLAIN, Layout.CHANNELS_LAST, Layout.FRACTAL_Z)


class GraphBuilder:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.inputs, self.nodes = [], []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def input(self, shape, dtype=DType.F32, layout=Layout.PLAIN, batched=False):
        type = TensorType(tuple(shape), dtype, layout, batched)
        self.inputs.append(Value(f"input{len(self.inputs)}", type))
        return self.inputs[-1]

    def constant(self, *shape, scale=1.0):
        data = (self.random.standard_normal(shape) * scale).astype(np.float32)
        return Value("constant", TensorType(shape), data)

    def __call__(self, op, *inputs):
        op = Pointwise(op) if isinstance(op, str) else op
        self.nodes.append(create_node(op, *inputs, name=f"node{len(self.nodes)}"))
        return self.nodes[-1].outputs[0]

    def conv(self, x, channels, taps=3, stride=1, groups=1, dilation=1):
        """Adds a convolution with constant weights, scaled to preserve the variance."""
        rank, group_input_count = x.type.rank - 2, x.type.shape[1] // groups
        weight = self.constant(
            channels,
            group_input_count,
            *[taps] * rank,
            scale=(group_input_count * taps**rank) ** -0.5,
        )
        op = Conv(create_window(rank, stride, taps // 2 * dilation, dilation), groups)
        return self(op, x, weight, self.constant(channels))

    def problem(self, *outputs, layout=None, operator=MODEL, **fields):
        """If `layout` is given, the only output is the last node's, in that layout."""
        if layout:
            last = self.nodes[-1]
            outputs = (Value("output", replace(last.outputs[0].type, layout=layout)),)
            self.nodes[-1] = replace(last, outputs=outputs)
        graph = Graph(tuple(self.inputs), outputs, tuple(self.nodes))
        types = [str(value.type) for value in graph.inputs + outputs]
        name = f"{[node.op for node in self.nodes]} {types}"
        return Problem(name, operator, graph, graph.inputs + outputs, **fields)


def create_window(rank, stride=1, padding=0, dilation=1):
    return Window((stride,) * rank, (padding,) * rank, (padding,) * rank, (dilation,) * rank)


def create_conv_problem(
    shape, weight, dtype=DType.F32, layout=Layout.BLOCKED, algorithm=None, **attributes
):
    """One convolution whose weights are inputs, with "same" padding by default."""
    builder = GraphBuilder()
    window_attributes = {"padding": weight[-1] // 2}
    window_attributes |= {
        key: attributes.pop(key) for key in ("stride", "padding", "dilation") if key in attributes
    }
    x, weight_value = builder.input(shape, dtype, layout), builder.input(weight, dtype)
    builder(Conv(create_window(len(shape) - 2, **window_attributes), **attributes), x, weight_value)
    return builder.problem(
        layout=layout, operator="conv", weights=frozenset([weight_value]), algorithm=algorithm
    )


def create_random_window_problem(seed):
    """A random convolution, transposed convolution or pool, with a random prologue and epilogue."""
    for attempt in range(100):
        try:
            return _create_window_problem(GraphBuilder((seed, attempt)))
        except Error:  # The window exceeds the input.
            continue
    raise AssertionError(seed)


def _create_window_problem(builder):
    pick = builder.pick
    rank = pick(1, 2, 2, 2, 3, 3)
    kind = pick(*["conv"] * 7, "depthwise", "upsampled", "transposed", "pool")

    def pick_per_axis(*options):
        return (
            (pick(*options),) * rank if pick(0, 1) else tuple(pick(*options) for _ in range(rank))
        )

    kernel = pick_per_axis(1, 2, 3, 3, 3, 3, 4, 5, 7) if rank < 3 else pick_per_axis(1, 2, 3, 3, 3)
    pads = (0, 0, 1, 1, 1, 2, 3)
    window = Window(
        pick_per_axis(1, 1, 1, 1, 2, 2, 3),
        pick_per_axis(*pads),
        pick_per_axis(*pads),
        pick_per_axis(1, 1, 1, 1, 1, 2, 3),
    )
    groups = pick(1, 1, 1, 1, 2, 3, 8, 20, 33)
    channel_counts = {
        1: (1, 3, 8, 16, 20, 32, 33, 48, 70, 144),
        2: (1, 5, 16, 24, 32),
        3: (1, 4, 16, 40),
    }
    group_input_count, group_output_count = (
        pick(*channel_counts.get(groups, (1, 1, 1, 2, 4))) for _ in range(2)
    )
    if kind == "depthwise":
        groups, group_input_count, group_output_count = pick(2, 16, 20, 33), 1, 1
    size = [int(builder.random.integers(1, (90, 34, 13)[rank - 1])) for _ in range(rank)]
    dtype, layout = pick(DType.F32, *DType), pick(*LAYOUTS)
    batched = kind == "conv" and pick(0, 0, 0, 1) == 1
    x = builder.input(
        (1 if batched else pick(1, 1, 2, 3), groups * group_input_count, *size),
        dtype,
        layout,
        batched,
    )
    if pick(0, 0, 0, 1):
        x = builder(
            pick("silu", "relu"),
            builder("add", x, builder.constant(groups * group_input_count, *[1] * rank)),
        )

    weights = []
    if kind == "pool":
        y = builder(pick(MaxPool, SumPool)(window, kernel), x)
    else:
        shape, weight_layout = (
            (groups * group_output_count, group_input_count, *kernel),
            pick(*WEIGHT_LAYOUTS),
        )
        op = Conv(window, groups, relaxed_accuracy=pick(False, False, True))
        if kind == "upsampled":
            op = Conv(
                replace(Window.create_unit(rank), padding_before=window.padding_before),
                groups,
                False,
                pick_per_axis(1, 2, 2, 3),
            )
        elif kind == "transposed":
            op, weight_layout = ConvTranspose(window, pick_per_axis(0, 0, 1), groups), Layout.PLAIN
            shape = (groups * group_input_count, group_output_count, *kernel)
        weights = [
            builder.input(shape, dtype, weight_layout) if pick(0, 1) else builder.constant(*shape)
        ]
        bias = (
            [builder.input((groups * group_output_count,), pick(dtype, DType.F32))]
            if pick(0, 1)
            else []
        )
        y = builder(op, x, *weights, *bias)
    output_layout = pick(layout, layout, *LAYOUTS)
    if pick(0, 0, 1):
        y = builder("add", y, builder.input(y.type.shape, dtype, output_layout, batched))
    if pick(0, 1):
        builder(pick("relu", "silu"), y)
    packed_weights = frozenset(w for w in weights if w.data is None and pick(0, 1))
    return builder.problem(layout=output_layout, operator="conv", weights=packed_weights)


def create_random_network(seed):
    """A few random layers with skip connections, as in U-Nets and VAEs."""
    builder = GraphBuilder(seed)
    pick, rank = builder.pick, builder.pick(2, 2, 3)
    size = [pick(4, 6, 8, 12) if rank == 3 else pick(6, 10, 16, 24) for _ in range(rank)]
    values = [builder.input((pick(1, 1, 2), pick(1, 3, 16, 20), *size))]

    def is_large(x):
        """A norm of a few elements would amplify their rounding."""
        return prod(x.type.shape[2:]) > 15

    def add_norm(x):
        channels = x.type.shape[1]
        groups = pick(*(n for n in (1, 2, 4, channels) if channels % n == 0))
        return builder(
            "silu",
            builder(GroupNorm(groups), x, builder.constant(channels), builder.constant(channels)),
        )

    def add_upsample(x):
        shape = (*x.type.shape[:2], *(2 * n for n in x.type.shape[2:]))
        return builder(
            Resize(shape, (1, 1, *[2] * rank), x.type.shape, pick("nearest", "linear")), x
        )

    def add_conv_transpose(x):
        weight = builder.constant(x.type.shape[1], pick(8, 16), *[2] * rank, scale=0.2)
        return builder(ConvTranspose(create_window(rank, 2), (0,) * rank), x, weight)

    def add_skip_connection(x):
        same_size_values = [v for v in values if v.type.shape[2:] == x.type.shape[2:]]
        other = pick(*same_size_values)
        if other.type.shape == x.type.shape and pick(0, 1):
            return builder(pick("add", "mul", "max"), x, other)
        return builder(Concat(1), *pick((x, other), (other, x)))

    def add_slice(x):
        start = pick(0, 1, 16) % x.type.shape[1]
        return builder(Slice.from_ranges(x.type.shape, {1: range(start, x.type.shape[1])}), x)

    def add_gate(x):
        mean = builder(Reduce("mean", tuple(range(2, rank + 2))), x)
        return builder("mul", x, builder("sigmoid", builder.conv(mean, x.type.shape[1], 1)))

    layers = [
        *[lambda x: builder.conv(x, pick(3, 16, 20, 32), pick(1, 3, 3), pick(1, 1, 1, 2))] * 4,
        lambda x: builder.conv(x, x.type.shape[1], 3, pick(1, 2), groups=x.type.shape[1]),
        lambda x: (
            add_norm(builder.conv(x, 32, dilation=pick(1, 1, 2))) if is_large(x) else add_gate(x)
        ),
        lambda x: builder(pick("relu", "tanh", "silu"), x),
        lambda x: builder(MaxPool(create_window(rank, pick(1, 2), 1), (3,) * rank), x),
        *(add_skip_connection, add_skip_connection, add_slice, add_gate),
    ]
    for _ in range(pick(3, 5, 7)):
        x = values[-1]
        upsampling_layers = [add_upsample, add_conv_transpose] * (x.type.size < 8000)
        values.append(pick(*layers, *upsampling_layers, *[add_norm] * 2 * is_large(x))(x))
    return builder.problem(*dict.fromkeys([values[-1], pick(values[-1], *values[1:])]))


def collect_programs_by_template(
    create_problem, target, algorithm, first_seed, programs_per_template, template_count
):
    """Collects `programs_per_template` programs for each kernel template of `algorithm`.

    The problems are `create_problem(seed)`, for seeds from `first_seed`.
    """
    programs, counts = [], Counter()
    for seed in range(first_seed, first_seed + 1000):
        try:
            unscheduled = prepare_program(create_problem(seed), target, Options())
        except Error:  # The window exceeds the input.
            continue
        candidates = [
            candidate
            for candidate in unscheduled.layers[0].candidates
            if candidate.schedule.algorithm == algorithm
            and counts[_get_template(candidate)] < programs_per_template
        ]
        if candidates:
            selected = random.Random(seed).choice(candidates)
            counts[_get_template(selected)] += 1
            programs.append(
                unscheduled.build_program(
                    [selected, *(layer.candidates[0] for layer in unscheduled.layers[1:])]
                )
            )
        if len(programs) == template_count * programs_per_template:
            return programs
    raise AssertionError(f"too few problems: {counts}")


def _get_template(candidate):
    return max(candidate.kernels, key=lambda kernel: isinstance(kernel, WindowKernel)).template


def list_features(schedule):
    """The algorithm, and each of its flags and modes."""
    parameters = schedule.parameters.items()
    modes = [
        f"{name}={value}"
        for name, value in parameters
        if isinstance(value, bool | str) or name == "kr"
    ]
    return [schedule.algorithm, *modes, *["row_tile"] * ("row_tile" in schedule.parameters)]


def create_random_program(problem, target, seed, options=None, seen=None, algorithm=None):
    """Selects a random candidate for each layer, since `tune` or a RAM budget may select any.

    Features with the lowest count in `seen` come first, so that rare variants are covered.
    A layer uses a candidate of `algorithm`, if it has one.
    """
    sample, seen = random.Random(seed).sample, Counter() if seen is None else seen
    unscheduled = prepare_program(problem, target, options or Options())
    selected = []
    for layer in unscheduled.layers:
        candidates_by_feature = defaultdict(list)
        for candidate in layer.candidates:
            for feature in list_features(candidate.schedule):
                candidates_by_feature[feature].append(candidate)
        rarest = min(
            sample(list(candidates_by_feature), len(candidates_by_feature)),
            key=lambda f: (f != algorithm, seen[f]),
        )
        selected += sample(candidates_by_feature[rarest], 1)
        seen[rarest] += 1
    return unscheduled.build_program(selected)
