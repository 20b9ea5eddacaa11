"""The operator cases, as spec entries, and each class's goals."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import tomli_w

from kernelmill.frontends import spec
from kernelmill.input_patterns import NOISE
from kernelmill.ir.problem import Problem

Entry = Mapping[str, Any]


@dataclass(frozen=True)
class Case:
    """A benchmark case. Peers run `entry`; kernelmill runs it with each variant's overrides."""

    group: str
    name: str
    entry: Entry
    variants: Mapping[str, Entry]
    pattern: str = NOISE  # Applied to the first input.

    def create_problem(self, variant: str | None = None) -> Problem:
        overrides = {**self.variants[variant], "name": variant} if variant else {}
        return spec.parse(tomli_w.dumps({"kernel": [{**self.entry, **overrides}]})).problems[0]


@dataclass(frozen=True)
class Goal:
    """The minimum geometric mean of the speedup, a peer's time divided by kernelmill's."""

    min_speedup: float
    baseline: str = "peers"  # The fastest of "peers", "ncnn", "peers but ncnn" or "copy".
    variants: tuple[str, ...] = ("",)  # Prefixes of variant names.


SWEEP_CASE_COUNTS = {
    "sweep": 100,
    "mixed-sweep": 60,
}  # The default case count of each random class.
_CHANNEL_INNER_LAYOUTS = ("blocked", "channels-last")
GOALS = {
    "conv3d": [Goal(4, variants=_CHANNEL_INNER_LAYOUTS), Goal(3, variants=("channels-first",))],
    "conv3d-masked": [Goal(3)],
    "conv2d": [Goal(1.5, "ncnn"), Goal(3, "peers but ncnn")],
    "small-maps": [Goal(1.5)],
    "few-channels": [Goal(2)],
    "depthwise": [Goal(1.5)],
    "pointwise-strided": [Goal(1.1)],
    "tiny": [Goal(2)],
    "group-norm": [
        Goal(3, variants=("channels-first",)),
        Goal(2.5, variants=_CHANNEL_INNER_LAYOUTS),
    ],
    "affine-grid": [Goal(5)],
    "grid-sample": [Goal(2)],
    "mhc-pre": [Goal(3)],
    "mhc-sinkhorn": [Goal(3)],
    "mhc-post": [Goal(3), Goal(1 / 1.3, "copy")],  # Meeting either goal suffices.
    "sweep": [Goal(1)],
    "mixed-sweep": [Goal(1)],
    "sd-vae": [Goal(3.5)],
    "taesd": [Goal(3, "peers but ncnn"), Goal(1.5, "ncnn")],
    "monai": [Goal(3)],
    "resnet18": [Goal(1.6)],
    "classifiers": [Goal(1.25)],
}

_LAYOUTS = {name: {"layout": name} for name in _CHANNEL_INNER_LAYOUTS} | {
    "channels-first": {"layout": "plain"}
}
# The peers stay in f32: without 16-bit arithmetic in the CPU, that is their fastest type.
_CONV_VARIANTS = _LAYOUTS | {
    "blocked f16": {"layout": "blocked", "dtype": "f16"},
    "channels-last bf16": {"layout": "channels_last", "dtype": "bf16"},
    "channels-first f16": {"dtype": "f16"},
    "channels-first, packing each call": {"constant_weights": False},
}
DIRECT_VARIANTS = {
    f"direct {dtype}": {"layout": "blocked", "dtype": dtype, "algorithm": "direct"}
    for dtype in ("f32", "f16", "bf16")
}


def _format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _create_conv_case(
    group, channels, size, kernel_size=3, *, batch=1, variants=_CONV_VARIANTS, **attributes
) -> Case:
    input_channel_count, output_channel_count = channels
    entry = {
        "operator": f"conv{len(size)}d",
        "input": [batch, input_channel_count, *size],
        "weight": [
            output_channel_count,
            input_channel_count // attributes.get("groups", 1),
            *[kernel_size] * len(size),
        ],
        "padding": kernel_size // 2 * attributes.get("dilation", 1),
        "bias": "f32",
        **attributes,
    }
    details = {"kernel": kernel_size, "batch": batch, **attributes}
    defaults = {"kernel": 3}
    suffix = "".join(
        f" {key} {value}" for key, value in details.items() if value != defaults.get(key, 1)
    )
    return Case(
        group,
        f"{input_channel_count}>{output_channel_count} @ {_format_shape(size)}{suffix}",
        entry,
        variants,
    )


def _create_group_norm_case(shape, dtype, groups=32) -> Case:
    entry = {"operator": "group_norm", "input": shape, "dtype": dtype, "groups": groups}
    entry |= {"weight": True, "bias": True, "activation": "silu"}
    return Case("group-norm", f"group norm + SiLU {_format_shape(shape)} {dtype}", entry, _LAYOUTS)


def _create_grid_cases(channels, size) -> Iterator[Case]:
    shape, variants = (1, channels, *size), {"f32": {}}
    entry = {"operator": "affine_grid", "size": shape}
    yield Case("affine-grid", f"affine_grid {_format_shape(size)}", entry, variants)
    entry = {"operator": "grid_sample", "input": shape, "grid": [1, *size, len(size)]}
    yield Case("grid-sample", f"grid_sample {_format_shape(shape)}", entry, variants)
    entry = {"operator": "affine_sample", "input": shape, "size": shape}
    yield Case("grid-sample", f"affine_sample {_format_shape(shape)}", entry, variants)


def _create_mhc_cases(token_count, stream_count=4, width=4096, dtype="bf16") -> Iterator[Case]:
    """The token count is dynamic for kernelmill and static for the peers."""
    x, dynamic_x = [token_count, stream_count, width], {"x": ["T", stream_count, width]}
    entry = {"operator": "mhc_pre", "x": x, "dtype": dtype, "gamma": True}
    variants = {
        dtype: dynamic_x,
        f"{dtype}, packing each call": dynamic_x | {"constant_weights": False},
    }
    yield Case("mhc-pre", f"mhc_pre {_format_shape(x)}", entry, variants)
    h_res, dynamic_h_res = (
        [token_count, stream_count, stream_count],
        {"h_res": ["T", stream_count, stream_count]},
    )
    entry = {"operator": "mhc_sinkhorn", "h_res": h_res}
    yield Case(
        "mhc-sinkhorn", f"mhc_sinkhorn {_format_shape(h_res)}", entry, {"f32": dynamic_h_res}
    )
    entry = {"operator": "mhc_post", "x": x, "dtype": dtype}
    yield Case("mhc-post", f"mhc_post {_format_shape(x)}", entry, {dtype: dynamic_x})


def _create_masked_cases(channels, size) -> Iterator[Case]:
    case = _create_conv_case("conv3d-masked", channels, size, variants=_LAYOUTS)
    for pattern in ("zero outside a sphere", "fill value -9999"):
        yield replace(case, name=f"{case.name}, {pattern}", pattern=pattern)


_LARGE_CONV_VARIANTS = _CONV_VARIANTS | DIRECT_VARIANTS
CASES = (
    _create_conv_case("conv3d", (32, 32), (64, 64, 64), variants=_LARGE_CONV_VARIANTS),
    _create_conv_case("conv3d", (64, 64), (32, 32, 32), variants=_LARGE_CONV_VARIANTS),
    _create_conv_case("conv3d", (128, 128), (8, 64, 64), variants=_LARGE_CONV_VARIANTS),
    *_create_masked_cases((32, 32), (64, 64, 64)),
    *_create_masked_cases((64, 64), (32, 32, 32)),
    *_create_masked_cases((128, 128), (8, 64, 64)),
    _create_conv_case("conv2d", (128, 128), (256, 256), variants=_LARGE_CONV_VARIANTS),
    _create_conv_case("conv2d", (512, 512), (64, 64), variants=_LARGE_CONV_VARIANTS),
    _create_conv_case("conv2d", (64, 64), (56, 56)),
    _create_conv_case("small-maps", (256, 256), (14, 14)),
    _create_conv_case("small-maps", (256, 256), (8, 8, 8)),
    _create_conv_case("few-channels", (128, 3), (256, 256)),
    _create_conv_case("few-channels", (1, 32), (64, 64, 64)),
    _create_conv_case("depthwise", (144, 144), (56, 56), groups=144),
    _create_conv_case("pointwise-strided", (256, 64), (56, 56), 1),
    _create_conv_case("pointwise-strided", (64, 128), (56, 56), stride=2),
    _create_conv_case("pointwise-strided", (3, 64), (224, 224), 7, stride=2),
    _create_conv_case("tiny", (8, 16), (16, 16)),
    _create_group_norm_case((1, 512, 64, 64), "f32"),
    _create_group_norm_case((1, 128, 256, 256), "f16"),
    *_create_grid_cases(3, (512, 512)),
    *_create_grid_cases(1, (128, 128, 128)),
    *_create_mhc_cases(1),
    *_create_mhc_cases(1024),
)

_CHANNELS = (3, 8, 16, 20, 24, 32, 48, 64, 96, 128, 160, 192, 256, 320, 512)
_BATCHES, _DTYPES = (1, 1, 1, 2, 4, 8), ("f32", "f16", "bf16")
_UNBLOCKED_LAYOUTS = {name: _LAYOUTS[name] for name in ("channels-last", "channels-first")}
_MIN_SWEEP_FLOPS = 1e6  # Below this, a peer's call overhead dominates.
_MAX_SWEEP_FLOPS = 3e9  # Keeps the sweep short.
_MAX_SWEEP_ELEMENTS = 2**22


def create_conv_sweep(count: int, seed: int) -> list[Case]:
    """Random convolutions typical of real networks, at sizes that no heuristic was tuned for."""
    rng, cases = random.Random(seed), {}
    while len(cases) < count:
        case = _sample_conv_case(rng)
        problem = case.create_problem()
        if _MIN_SWEEP_FLOPS <= count_flops(problem) <= _MAX_SWEEP_FLOPS and _is_within_size_limit(
            problem
        ):
            cases[case.name] = replace(case, name=f"{case.name} (seed {seed})")
    return list(cases.values())


def create_mixed_sweep(count: int, seed: int) -> list[Case]:
    """Random cases of the other operators in round-robin order, from tiny to large."""
    rng, cases = random.Random(seed), {}
    samplers = (
        _sample_norm_case,
        _sample_resampling_case,
        _sample_mhc_case,
        _sample_norm_case,
        _sample_resampling_case,
        _sample_affine_grid_case,
    )
    while len(cases) < count:
        case = samplers[len(cases) % len(samplers)](rng)
        if _is_within_size_limit(case.create_problem()):
            cases[case.name] = replace(case, group="mixed-sweep", name=f"{case.name} (seed {seed})")
    return list(cases.values())


def _is_within_size_limit(problem: Problem) -> bool:
    return all(value.type.size <= _MAX_SWEEP_ELEMENTS for value in problem.tensors if value)


def _sample_spatial_shape(rng: random.Random) -> tuple[int, ...]:
    rank = rng.choice((2, 2, 3))
    side = 7 * (32 if rank == 2 else 8) ** rng.random()
    return tuple(max(4, round(side * rng.uniform(0.7, 1.3))) for _ in range(rank))


def _sample_conv_case(rng: random.Random) -> Case:
    size = _sample_spatial_shape(rng)
    rank = len(size)
    input_channel_count = rng.choice(_CHANNELS)
    output_channel_count = rng.choice(
        (input_channel_count, input_channel_count, 2 * input_channel_count, rng.choice(_CHANNELS))
    )
    groups = 1
    if rng.random() < 0.15:
        groups = output_channel_count = input_channel_count
    elif rng.random() < 0.1 and input_channel_count % 4 == output_channel_count % 4 == 0:
        groups = rng.choice((2, 4))
    kernel_size = rng.choice(
        (3, 3, 3, 3, 3, 5, 7 if rank == 2 else 3, *[1, 1] * (groups < input_channel_count))
    )
    stride = rng.choice((1, 1, 1, 2))
    dilation = 2 if kernel_size == 3 and stride == 1 and rng.random() < 0.1 else 1
    return _create_conv_case(
        "sweep",
        (input_channel_count, output_channel_count),
        size,
        kernel_size,
        batch=rng.choice(_BATCHES),
        variants=_UNBLOCKED_LAYOUTS,
        stride=stride,
        dilation=dilation,
        groups=groups,
    )


def _sample_norm_case(rng: random.Random) -> Case:
    channels = rng.choice(_CHANNELS)
    groups = rng.choice([count for count in (1, 4, 8, 32, 32, channels) if channels % count == 0])
    shape = (rng.choice(_BATCHES), channels, *_sample_spatial_shape(rng))
    case = _create_group_norm_case(shape, rng.choice(_DTYPES), groups)
    return replace(case, name=f"{case.name} groups {groups}")


def _sample_affine_grid_case(rng: random.Random) -> Case:
    shape = (rng.choice(_BATCHES), 1, *_sample_spatial_shape(rng))
    entry = {"operator": "affine_grid", "size": shape, "align_corners": rng.random() < 0.5}
    return Case("affine-grid", f"affine_grid {_format_shape(shape)}", entry, {"f32": {}})


def _sample_resampling_case(rng: random.Random) -> Case:
    shape = (rng.choice(_BATCHES), rng.choice((1, 2, 3, 4, 8, 20, 64)), *_sample_spatial_shape(rng))
    size = [round(extent * rng.uniform(0.7, 1.3)) for extent in shape[2:]]
    entry = rng.choice(
        (
            {"operator": "grid_sample", "grid": [shape[0], *size, len(size)]},
            {"operator": "affine_sample", "size": [*shape[:2], *size]},
        )
    )
    # The peers round an affine grid to f32, which can change the nearest pixel.
    modes = ["nearest"] * ("grid" in entry) + ["bicubic"] * (len(size) == 2)
    mode = rng.choice(("bilinear", "bilinear", *modes))
    padding = rng.choice(("zeros", "zeros", "border", "reflection"))
    entry |= {"input": shape, "mode": mode, "padding_mode": padding}
    name = f"{entry['operator']} {_format_shape(shape)} > {_format_shape(size)} {mode} {padding}"
    return Case("grid-sample", name, entry, _UNBLOCKED_LAYOUTS)


def _sample_mhc_case(rng: random.Random) -> Case:
    token_count, width = round(512 ** rng.random()), 128 * rng.randint(2, 56)
    cases = _create_mhc_cases(
        token_count, rng.choice((4, 4, 4, 2, 6, 8)), width, rng.choice(_DTYPES)
    )
    case = rng.choice(list(cases))
    return replace(case, variants=dict(list(case.variants.items())[:1]))


def count_flops(problem: Problem) -> int:
    """The FLOP count of a direct convolution, or 0 for other operators."""
    if not problem.operator.startswith("conv"):
        return 0
    return 2 * problem.graph.outputs[0].type.size * prod(problem.graph.inputs[1].type.shape[1:])
