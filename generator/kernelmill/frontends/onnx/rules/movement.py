"""Data movement operators."""

from itertools import accumulate
from math import prod
from typing import cast, get_args

import numpy as np

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.onnx.builder import Builder, Tensor, get_rank, get_shape
from kernelmill.frontends.onnx.call import NodeContext, register_rule
from kernelmill.ir.graph import Value
from kernelmill.ir.tensor import Array, ceil_div
from kernelmill.ops.movement import Concat, Gather, Pad, PadMode


@register_rule("Reshape")
def _convert_reshape(builder: Builder, node: NodeContext) -> Tensor:
    input_shape, shape = get_shape(node.x), list(node.get_integers(1))
    if not node["allowzero"]:
        shape = [n or input_shape[axis] for axis, n in enumerate(shape)]
    if shape.count(-1) == 1:
        shape[shape.index(-1)] = prod(input_shape) // -prod(shape)
    return builder.reshape(node.x, shape)


@register_rule("Flatten")
def _convert_flatten(builder: Builder, node: NodeContext) -> Tensor:
    shape = get_shape(node.x)
    axis = len(shape) if node["axis"] == len(shape) else node.axis
    return builder.reshape(node.x, (prod(shape[:axis]), prod(shape[axis:])))


@register_rule("Squeeze")
def _convert_squeeze(builder: Builder, node: NodeContext) -> Tensor:
    shape = get_shape(node.x)
    unit_axes = [axis for axis, n in enumerate(shape) if n == 1]
    axes = (
        unit_axes
        if node.get_optional_input(1) is None
        else node.normalize_axes(node.get_integers(1))
    )
    return builder.reshape(node.x, [n for axis, n in enumerate(shape) if axis not in axes])


@register_rule("Unsqueeze")
def _convert_unsqueeze(builder: Builder, node: NodeContext) -> Tensor:
    shape = list(get_shape(node.x))
    axes = node.get_integers(1)
    for axis in sorted(node.normalize_axes(axes, len(shape) + len(axes))):
        shape.insert(axis, 1)
    return builder.reshape(node.x, shape)


@register_rule("Transpose")
def _convert_transpose(builder: Builder, node: NodeContext) -> Tensor:
    return builder.transpose(node.x, *node["perm"] or reversed(range(get_rank(node.x))))


@register_rule("Expand")
def _convert_expand(builder: Builder, node: NodeContext) -> Tensor:
    return builder.expand(node.x, np.broadcast_shapes(get_shape(node.x), node.get_integers(1)))


@register_rule("Tile")
def _convert_tile(builder: Builder, node: NodeContext) -> Tensor:
    x = node.x
    if len(node.get_integers(1)) != get_rank(x):
        raise create_mismatch_error("repeats", f"{get_rank(x)} values", list(node.get_integers(1)))
    for axis, count in enumerate(node.get_integers(1)):
        before, after = get_shape(x)[:axis], get_shape(x)[axis:]
        if count != 1:
            x = builder.reshape(x, (prod(before), 1, prod(after)))
            x = builder.expand(x, (prod(before), count, prod(after)))
            x = builder.reshape(x, (*before, count * after[0], *after[1:]))
    return x


@register_rule("Concat")
def _convert_concat(builder: Builder, node: NodeContext) -> Tensor:
    inputs = [x for x in node.present_inputs if prod(get_shape(x))]
    if not inputs:
        return np.concatenate([node.get_constant(i) for i in range(len(node.inputs))], node.axis)
    (axis,) = node.normalize_axes([node["axis"]], get_rank(inputs[0]))
    return builder.add_op(Concat(axis), *inputs)


@register_rule("Split")
def _convert_split(builder: Builder, node: NodeContext) -> list[Tensor]:
    extent, output_count = get_shape(node.x)[node.axis], len(node.onnx_node.outputs)
    if node["num_outputs"] not in (None, output_count):
        raise create_mismatch_error("num_outputs", output_count, node["num_outputs"])
    split_size = ceil_div(extent, output_count)
    sizes = (
        node.get_integers(1)
        if node.has_input(1)
        else (*[split_size] * (output_count - 1), extent - split_size * (output_count - 1))
    )
    if len(sizes) != output_count or sum(sizes) != extent or min(sizes) < 0:
        raise create_mismatch_error(
            "split", f"{output_count} sizes that add up to {extent}", list(sizes)
        )
    segments = zip(accumulate(sizes), sizes, strict=True)
    return [builder.slice(node.x, {node.axis: range(end - size, end)}) for end, size in segments]


@register_rule("Slice")
def _convert_slice(builder: Builder, node: NodeContext) -> Tensor:
    starts, ends = node.get_integers(1), node.get_integers(2)
    axes = node.normalize_axes(node.get_integers(3) if node.has_input(3) else range(len(starts)))
    steps = node.get_integers(4) if node.has_input(4) else (1,) * len(starts)
    ranges = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        extent = get_shape(node.x)[axis]
        # Unlike Python, ONNX clamps a start below -extent to index 0, for a negative step too.
        ranges[axis] = range(extent)[max(start, -extent) : end : step]
    return builder.slice(node.x, ranges)


@register_rule("Pad")
def _convert_pad(builder: Builder, node: NodeContext) -> Tensor:
    shape, pads = get_shape(node.x), node.get_integers(1)
    axes = node.normalize_axes(node.get_integers(3) if node.has_input(3) else range(len(shape)))
    if len(pads) != 2 * len(axes):
        raise create_mismatch_error("pads", f"{2 * len(axes)} values", list(pads))
    mode = cast(PadMode, node.get_enum_attribute("mode", get_args(PadMode)))
    before, after, ranges = [0] * len(shape), [0] * len(shape), {}
    for axis, low, high in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        before[axis], after[axis] = max(low, 0), max(high, 0)
        ranges[axis] = range(max(-low, 0), shape[axis] + min(high, 0))
        # The specification does not say whether such a reflection reads the cropped elements.
        if mode == "reflect" and min(low, high) < 0 and max(low, high, 0) >= len(ranges[axis]):
            expected = f"less than the cropped extent {len(ranges[axis])} of axis {axis}"
            raise create_mismatch_error("reflect pads", expected, max(low, high))
        if mode != "constant" and (low > 0 or high > 0):
            _check_index_table_size(node.x, low + shape[axis] + high, shape[axis])
    op = Pad(tuple(before), tuple(after), mode, node.get_scalar(2) if node.has_input(2) else 0.0)
    x = builder.slice(node.x, ranges)
    return builder.add_op(op, x) if any(before + after) else x


def _check_index_table_size(x: Tensor, *extents: int) -> None:
    if isinstance(x, Value) and max(extents) > limits.MAX_TABLE:
        raise create_mismatch_error("axis", f"at most {limits.MAX_TABLE} elements", max(extents))


def _normalize_indices(builder: Builder, indices: Array, extent: int) -> Array:
    builder.reserve_array(indices.shape)
    if indices.size and not -extent <= indices.min() <= indices.max() < extent:
        raise Error(f"an index is outside the range {-extent} to {extent - 1}")
    return np.asarray(indices.astype(np.int64) % extent)


def _add_gather(builder: Builder, x: Tensor, axis_indices: dict[int, Array]) -> Tensor:
    """Indices with a constant step become a slice, which needs no table and often no copy."""
    ranges = {}
    for axis, indices in axis_indices.items():
        step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
        if step and (np.diff(indices) == step).all():
            ranges[axis] = range(indices[0], indices[-1] + step, step) if len(indices) else range(0)
        else:
            _check_index_table_size(x, len(indices), get_shape(x)[axis])
    x = builder.slice(x, ranges)
    irregular_indices = {
        axis: indices for axis, indices in axis_indices.items() if axis not in ranges
    }
    return builder.add_op(Gather(irregular_indices), x) if irregular_indices else x


@register_rule("Gather")
def _convert_gather(builder: Builder, node: NodeContext) -> Tensor:
    shape, axis = get_shape(node.x), node.axis
    indices = _normalize_indices(builder, node.get_integer_array(1), shape[axis])
    y = _add_gather(builder, node.x, {axis: indices.ravel()})
    return builder.reshape(y, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


@register_rule("GatherND")
def _convert_gather_nd(builder: Builder, node: NodeContext) -> Tensor:
    shape, index_tuples = get_shape(node.x), node.get_integer_array(1)
    batch_rank = node["batch_dims"]
    if (
        not 0 <= batch_rank < index_tuples.ndim
        or index_tuples.shape[:batch_rank] != shape[:batch_rank]
    ):
        raise create_mismatch_error(
            "batch_dims", "a count of axes that data and indices share", batch_rank
        )
    *grid, tuple_length = index_tuples.shape
    if not 1 <= tuple_length <= len(shape) - batch_rank:
        raise create_mismatch_error(
            "indices", f"a last axis of 1 to {len(shape) - batch_rank}", tuple_length
        )
    indices = [
        *np.indices(grid[:batch_rank] + [1] * (len(grid) - batch_rank), sparse=True)[:batch_rank]
    ]
    indices += [
        _normalize_indices(builder, index_tuples[..., i], shape[batch_rank + i])
        for i in range(tuple_length)
    ]
    # If each axis has independent indices, as in nearest-exact upsampling, gather per axis.
    if len(indices) == len(grid):
        index_matrices = [np.moveaxis(x, i, 0).reshape(grid[i], -1) for i, x in enumerate(indices)]
        if all((matrix == matrix[:, :1]).all() for matrix in index_matrices):
            return _add_gather(
                builder, node.x, {axis: matrix[:, 0] for axis, matrix in enumerate(index_matrices)}
            )
    indexed_shape, inner_shape = shape[: len(indices)], shape[len(indices) :]
    flat_indices = np.ravel(np.ravel_multi_index(indices, indexed_shape))
    y = _add_gather(
        builder, builder.reshape(node.x, (prod(indexed_shape), *inner_shape)), {0: flat_indices}
    )
    return builder.reshape(y, (*grid, *inner_shape))


def _get_block_attributes(node: NodeContext) -> tuple[int, bool]:
    """Returns the block size, and whether the mode is CRD: a channel's block is contiguous."""
    if get_rank(node.x) != 4:
        raise create_mismatch_error("input", "4 axes", list(get_shape(node.x)))
    if node["blocksize"] < 1:
        raise create_mismatch_error("blocksize", "at least 1", node["blocksize"])
    return node["blocksize"], node.get_enum_attribute("mode", ("DCR", "CRD"), "DCR") == "CRD"


@register_rule("DepthToSpace")
def _convert_depth_to_space(builder: Builder, node: NodeContext) -> Tensor:
    block_size, is_crd = _get_block_attributes(node)
    n, c, h, w = get_shape(node.x)
    c //= block_size * block_size
    if is_crd:
        shape, order = (n, c, block_size, block_size, h, w), (0, 1, 4, 2, 5, 3)
    else:
        shape, order = (n, block_size, block_size, c, h, w), (0, 3, 4, 1, 5, 2)
    x = builder.transpose(builder.reshape(node.x, shape), *order)
    return builder.reshape(x, (n, c, h * block_size, w * block_size))


@register_rule("SpaceToDepth")
def _convert_space_to_depth(builder: Builder, node: NodeContext) -> Tensor:
    block_size, is_crd = _get_block_attributes(node)
    n, c, h, w = get_shape(node.x)
    x = builder.reshape(node.x, (n, c, h // block_size, block_size, w // block_size, block_size))
    x = builder.transpose(x, *(0, 1, 3, 5, 2, 4) if is_crd else (0, 3, 5, 1, 2, 4))
    return builder.reshape(x, (n, c * block_size * block_size, h // block_size, w // block_size))
