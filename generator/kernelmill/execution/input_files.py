"""Reads the user's own inputs for `verify` from .npz files."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from kernelmill.errors import Error, create_mismatch_error
from kernelmill.ir.graph import Value
from kernelmill.ir.layouts import from_storage
from kernelmill.ir.problem import Problem
from kernelmill.ir.tensor import Array, DType

_MAX_REPORTED_MISMATCHES = 5
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_ARRAY_ERRORS = (ValueError, SyntaxError, TokenError)


@dataclass(frozen=True)
class InputSet:
    name: str  # of the pattern or the file
    arrays: dict[Value, Array]  # in their logical shapes
    batch: int | None  # None unless the batch size is a run-time value


def load_input_files(
    paths: Sequence[Path], problems: Sequence[Problem]
) -> dict[Problem, list[InputSet]]:
    """Assigns each file to every problem that it matches. Raises `Error` if it matches none."""
    input_sets: dict[Problem, list[InputSet]] = {problem: [] for problem in problems}
    for path in paths:
        arrays, mismatches = _read_arrays(path), []
        for problem in problems:
            try:
                input_sets[problem].append(_match_problem(str(path), arrays, problem))
            except Error as error:
                mismatches.append(str(error))
        if len(mismatches) == len(problems):
            distinct = list(dict.fromkeys(mismatches))[:_MAX_REPORTED_MISMATCHES]
            raise Error(f"{path}: " + "\nor ".join(distinct))
    return input_sets


def _read_arrays(path: Path) -> dict[str, Array]:
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                with archive.open(member) as file:
                    array = np.lib.format.read_array(file, allow_pickle=False)
                arrays[member.removesuffix(".npy")] = array
    except _ARCHIVE_ERRORS + _ARRAY_ERRORS as error:
        cause = getattr(error, "strerror", None) or str(error) or "unexpected end of file"
        raise Error(f"{path}: cannot read it as an .npz file of numeric arrays: {cause}") from None
    return arrays


def _match_problem(name: str, arrays: Mapping[str, Array], problem: Problem) -> InputSet:
    values = problem.graph.inputs
    if arrays.keys() != {value.name for value in values}:
        raise create_mismatch_error(
            "array names", str([value.name for value in values]), list(arrays)
        )
    batch = next(
        (max((1, *arrays[value.name].shape[:1])) for value in values if value.type.batched), None
    )
    logical_arrays = {}
    for value in values:
        array, type = arrays[value.name], value.type.with_batch(batch or 1)
        if type.dtype is DType.BF16 and array.dtype == np.dtype("V2"):  # as NumPy saves bfloat16
            array = array.view(type.dtype.numpy)
        if array.dtype.name != type.dtype.numpy.name:
            raise create_mismatch_error(value.name, f"dtype {type.dtype.numpy}", array.dtype.name)
        if array.shape != type.storage_shape:
            raise create_mismatch_error(
                value.name, f"shape {list(type.storage_shape)}", list(array.shape)
            )
        logical_arrays[value] = from_storage(array.astype(type.dtype.numpy, order="C"), type)
    return InputSet(name, logical_arrays, batch)
