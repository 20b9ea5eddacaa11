"""The tuning record: the fastest schedule of each workload, in a file next to the source."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from kernelmill.errors import Error
from kernelmill.ir.tensor import DType, Layout
from kernelmill.tuning.migration import parse_version_1_key, parse_version_1_name
from kernelmill.tuning.schedule import Parameter, Schedule
from kernelmill.tuning.workload import Workload, WorkloadTensor, freeze_attributes

FORMAT = 2


def get_record_path(source: Path) -> Path:
    return source.with_name(f"{source.name}.tuning.json")


def load_record(source: Path) -> dict[Workload, Schedule]:
    """Returns the entries of the record of `source`, or none if it has no record."""
    path = get_record_path(source)
    if not path.exists():
        return {}
    try:
        match json.loads(path.read_bytes()):
            case {"format": 1, "choices": dict(choices)}:
                return dict(_migrate_entry(key, name) for key, name in choices.items())
            case {"format": 2, "entries": list(entries)}:
                return dict(_decode_entry(entry, index) for index, entry in enumerate(entries))
            case {"format": int(version)} if version > FORMAT:
                raise Error(f"{path}: format {version}, but this kernelmill reads 1 to {FORMAT}")
        raise ValueError('expected "format": 2 with "entries", or "format": 1 with "choices"')
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise Error(f"{path}: not a tuning record; delete it or tune again: {error}") from None


def save_record(source: Path, entries: Mapping[Workload, Schedule]) -> None:
    """Replaces the record atomically. Entries are sorted, one per line, to keep diffs small."""
    path = get_record_path(source)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    lines = ",\n".join(sorted(json.dumps(_encode_entry(*entry)) for entry in entries.items()))
    try:
        with temporary_path.open("w", encoding="utf-8") as file:
            file.write(f'{{"format": {FORMAT}, "entries": [\n{lines}\n]}}\n')
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise Error(f"{path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _migrate_entry(key: str, name: object) -> tuple[Workload, Schedule]:
    if not isinstance(name, str):
        raise ValueError(f"expected a schedule name, got {name!r}")
    return parse_version_1_key(key), parse_version_1_name(name)


def _encode_entry(workload: Workload, schedule: Schedule) -> dict[str, object]:
    return {
        "workload": {
            "target": workload.target,
            "operator": workload.operator,
            "attributes": dict(sorted(workload.attributes)),
            "inputs": [_encode_tensor(tensor) for tensor in workload.inputs],
            "outputs": [_encode_tensor(tensor) for tensor in workload.outputs],
        },
        "schedule": {"algorithm": schedule.algorithm, "parameters": dict(schedule.parameters)},
    }


def _encode_tensor(tensor: WorkloadTensor) -> dict[str, object]:
    return {
        "dtype": tensor.dtype.value,
        "shape": ["N", *tensor.shape[1:]] if tensor.is_batched else tensor.shape,
        "layout": tensor.layout.value,
        "fused": tensor.is_fused,
    }


def _decode_entry(entry: object, index: int) -> tuple[Workload, Schedule]:
    try:
        match entry:
            case {"workload": workload, "schedule": schedule}:
                return _decode_workload(workload), _decode_schedule(schedule)
        raise ValueError('expected "workload" and "schedule"')
    except ValueError as error:
        raise ValueError(f"entries[{index}]: {error}") from None


def _decode_workload(workload: object) -> Workload:
    match workload:
        case {
            "target": str(target),
            "operator": str(operator),
            "attributes": dict(attributes),
            "inputs": list(inputs),
            "outputs": list(outputs),
        } if inputs:
            tensors = tuple(map(_decode_tensor, inputs)), tuple(map(_decode_tensor, outputs))
            return Workload(target, operator, freeze_attributes(attributes), *tensors)
    raise ValueError("workload: expected target, operator, attributes, inputs and outputs")


def _decode_tensor(tensor: object) -> WorkloadTensor:
    match tensor:
        case {"dtype": dtype, "shape": list(extents), "layout": layout, "fused": bool(is_fused)}:
            is_batched = extents[:1] == ["N"]
            shape = (1, *extents[1:]) if is_batched else tuple(extents)
            if all(isinstance(extent, int) for extent in shape):
                return WorkloadTensor(DType(dtype), shape, Layout(layout), is_batched, is_fused)
    raise ValueError(f"tensor: expected dtype, shape, layout and fused, got {tensor!r}")


def _decode_schedule(schedule: object) -> Schedule:
    match schedule:
        case {"algorithm": str(algorithm), "parameters": dict(parameters)}:
            return Schedule(algorithm, {k: _decode_parameter(k, v) for k, v in parameters.items()})
    raise ValueError("schedule: expected algorithm and parameters")


def _decode_parameter(name: str, value: object) -> Parameter:
    if isinstance(value, int | str):
        return value
    if isinstance(value, list) and all(isinstance(extent, int) for extent in value):
        return tuple(value)
    raise ValueError(f"{name}: expected a boolean, an integer, a string or a shape, got {value!r}")
