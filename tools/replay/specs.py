"""Seeded random entries of a spec, for every operator."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

Entry = dict[str, Any]

DTYPES = ("f32", "f32", "f16", "bf16")
LAYOUTS = ("plain", "channels_last", "blocked")
ACTIVATIONS = (*["none"] * 4, "relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "hard_swish")
OPTIONAL_TENSOR = (False, True, "f32")


def _draw_layouts(random: Random) -> Entry:
    layout = random.choice(LAYOUTS)
    return {"layout": layout, "output_layout": random.choice([layout] * 6 + [*LAYOUTS])}


def _draw_batch(random: Random) -> int | str:
    batches: list[int | str] = [1, 1, 1, 2, "N"]
    return random.choice(batches)


def _draw_extents(random: Random, rank: int, minimum: int = 1) -> list[int]:
    return [minimum + random.randrange(48 if rank == 2 else 11) for _ in range(rank)]


def _draw_conv(variant: str, random: Random) -> Entry:
    choose = random.choice
    rank, groups = choose([2, 2, 3]), 1
    input_count, output_count = (choose([8, 16, 20, 32, 33, 64, 144]) for _ in range(2))
    kernel = [choose([2, 3, 3, 3, 5, 7] if rank == 2 else [2, 3, 3])] * rank
    stride, dilation = choose([1, 1, 1, 1, 2, 2, 3]), choose([1] * 7 + [2])
    match variant:
        case "pointwise" | "gemv":
            kernel, input_count = [1] * rank, choose([8, 24, 96, 130, 700])
        case "narrow" if choose([False, True]):
            input_count = choose([1, 3, 4])
        case "narrow":
            output_count = choose([1, 3, 4, 8])
        case "depthwise":
            groups, input_count, output_count = choose([3, 16, 20, 33, 64]), 1, 1
        case "grouped":
            groups, input_count, output_count = choose([2, 3, 8]), choose([1, 4, 16]), 16
            kernel = [choose([1, 3]) for _ in range(rank)]
    extents = _draw_extents(random, rank, minimum=(max(kernel) - 1) * dilation + 1)
    if variant == "gemv":
        extents, stride = [1] * (rank - 1) + [choose([1, 3, 8])], 1
    return _draw_layouts(random) | {
        "operator": f"conv{rank}d",
        "input": [_draw_batch(random), groups * input_count, *extents],
        "weight": [groups * output_count, input_count, *kernel],
        "groups": groups,
        "stride": stride,
        "dilation": dilation,
        "padding_before": [choose([0, size // 2, size // 2, size - 1]) for size in kernel],
        "padding_after": [choose([0, size // 2, size // 2]) for size in kernel],
        "bias": choose(OPTIONAL_TENSOR),
        "residual": choose([False, False, True]),
        "activation": choose(ACTIVATIONS),
        "enable_hf32": choose([False, False, True]),
        "constant_weights": choose([True, True, False]),
    }


def _draw_group_norm(random: Random) -> Entry:
    groups, rank = random.choice([1, 3, 8, 32]), random.choice([1, 2, 2, 3])
    channel_count = groups * random.choice([1, 2, 5, 16])
    return _draw_layouts(random) | {
        "operator": "group_norm",
        "input": [_draw_batch(random), channel_count, *_draw_extents(random, rank)],
        "groups": groups,
        "weight": random.choice(OPTIONAL_TENSOR),
        "bias": random.choice(OPTIONAL_TENSOR),
        "activation": random.choice(ACTIVATIONS),
    }


def _draw_grid(operator: str, random: Random) -> Entry:
    rank, batch = random.choice([2, 2, 3]), _draw_batch(random)
    channel_count, extents = random.choice([1, 3, 16, 20]), _draw_extents(random, rank, 2)
    entry: Entry = {"operator": operator, "align_corners": random.choice([False, True])}
    if operator == "grid_sample":
        entry["grid"] = [batch, *extents, rank]
    else:
        entry["size"] = [batch, channel_count, *extents]
    if operator == "affine_grid":
        return entry
    entry["input"] = [batch, channel_count, *_draw_extents(random, rank, 2)]
    entry["mode"] = random.choice(["bilinear", "nearest", "bicubic" if rank == 2 else "bilinear"])
    entry["padding_mode"] = random.choice(["zeros", "border", "reflection"])
    return entry | _draw_layouts(random)


def _draw_mhc(operator: str, random: Random) -> Entry:
    token_count, stream_count = random.choice(["T", 1, 37]), random.choice([2, 4, 4, 6, 8])
    if operator == "mhc_sinkhorn":
        return {"operator": operator, "h_res": [token_count, stream_count, stream_count]}
    entry: Entry = {"operator": operator}
    entry["x"] = [token_count, stream_count, random.choice([42, 128, 1000])]
    if operator == "mhc_pre":
        entry["gamma"] = random.choice([False, True])
        entry["out_flag"] = random.choice([0, 1])
        entry["sinkhorn_iters"] = random.choice([0, 5])
    return entry


# For each category: the problem count, and the function that draws one.
CATEGORIES: dict[str, tuple[int, Callable[[Random], Entry]]] = {
    "conv_dense": (90, partial(_draw_conv, "dense")),
    "conv_narrow": (45, partial(_draw_conv, "narrow")),
    "conv_pointwise": (45, partial(_draw_conv, "pointwise")),
    "conv_gemv": (15, partial(_draw_conv, "gemv")),
    "conv_depthwise": (70, partial(_draw_conv, "depthwise")),
    "conv_grouped": (25, partial(_draw_conv, "grouped")),
    "group_norm": (40, _draw_group_norm),
    "affine_grid": (10, partial(_draw_grid, "affine_grid")),
    "grid_sample": (30, partial(_draw_grid, "grid_sample")),
    "affine_sample": (20, partial(_draw_grid, "affine_sample")),
    "mhc_pre": (14, partial(_draw_mhc, "mhc_pre")),
    "mhc_sinkhorn": (6, partial(_draw_mhc, "mhc_sinkhorn")),
    "mhc_post": (10, partial(_draw_mhc, "mhc_post")),
}


def create_entry(category: str, seed: int) -> Entry:
    random = Random(f"{category} {seed}")
    _, draw_entry = CATEGORIES[category]
    return draw_entry(random) | {"dtype": random.choice(DTYPES)}
