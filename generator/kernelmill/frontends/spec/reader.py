"""Parses a spec's text into problems."""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from reprlib import repr as abbreviate
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.frontends.operators import get_selection_key
from kernelmill.frontends.spec.entries import ENTRIES, Document, Entry
from kernelmill.frontends.spec.values import create_keyword_parser, format_suggestion, normalize_key
from kernelmill.ir.problem import Problem

VERSION = 1
MAX_BYTES = 2**24  # over 1 KB for each of limits.MAX_SPECIALIZATIONS entries

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Spec:
    name: str
    problems: tuple[Problem, ...]


def load(path: str | PathLike[str]) -> Spec:
    path = Path(path)
    with _prefix_errors(str(path)):
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise Error(error.strerror) from None
        except UnicodeDecodeError:
            raise Error("not UTF-8 text, which TOML requires; save it as UTF-8") from None
        return parse(text, path.stem)


def parse(text: str, name: str = "kernels") -> Spec:
    """`name` is the default for a spec without a `name` key."""
    document = _parse_document(text)
    entries, problem_count = [], 0
    for entry_number, table in enumerate(document.kernel, 1):
        with _prefix_errors(f"kernel {entry_number}"):
            table = _normalize_keys(table)
        with _prefix_errors(label := _format_label(entry_number, table)):
            entry = _parse_entry(table)
            if (problem_count := problem_count + entry.problem_count) > limits.MAX_SPECIALIZATIONS:
                expected = f"at most {limits.MAX_SPECIALIZATIONS} in a spec"
                raise create_mismatch_error(
                    "specializations", expected, f"{problem_count} with this entry"
                )
        entries.append((label, entry))

    problems_by_key: dict[object, tuple[str, Problem]] = {}
    for label, entry in entries:
        with _prefix_errors(label):
            for problem in entry.generate_problems():
                first_label, first = problems_by_key.setdefault(
                    get_selection_key(problem), (label, problem)
                )
                if (first.algorithm, len(first.weights)) != (
                    problem.algorithm,
                    len(problem.weights),
                ):
                    raise Error(
                        f"repeats {first_label} with another algorithm or constant_weights, "
                        "so a call could not select between them"
                    )
    return Spec(document.name or name, tuple(problem for _, problem in problems_by_key.values()))


def _parse_document(text: str) -> Document:
    if len(text) > MAX_BYTES:
        raise create_mismatch_error("size", f"at most {MAX_BYTES} characters", "more")
    try:
        table = _normalize_keys(tomllib.loads(text))
    except ValueError as error:
        raise Error(f"not valid TOML: {error}") from None
    except RecursionError:
        raise Error("not valid TOML: lists or tables are nested too deeply") from None
    # Checked first, because a later version's keys would be reported as unknown.
    if table.get("version", VERSION) != VERSION:
        expected = f"{VERSION}, the spec format that this kernelmill reads"
        raise create_mismatch_error("version", expected, abbreviate(table["version"]))
    if table.keys() <= {"version", "name"}:
        raise Error("no kernels; each starts with a line [[kernel]]")
    return _validate_table(Document, table)


def _parse_entry(table: Mapping[str, Any]) -> Entry:
    if "operator" not in table:
        raise Error(f"operator: missing; one of {', '.join(ENTRIES)}")
    try:
        operator = create_keyword_parser({name: name for name in ENTRIES})(table["operator"])
    except ValueError as error:
        raise Error(f"operator: {error}") from None
    return _validate_table(ENTRIES[operator], {**table, "operator": operator})


def _validate_table(model: type[Model], table: Mapping[str, Any]) -> Model:
    for key in table:
        if key not in model.model_fields:
            raise Error(
                f"unknown key {abbreviate(key)}; {format_suggestion(key, model.model_fields)}"
            )
    try:
        return model.model_validate(table)
    except ValidationError as error:
        first_error = error.errors()[0]
    if first_error["type"] == "missing":
        message = "missing"
    elif first_error["type"] == "value_error":
        message = str(first_error["ctx"]["error"])
    else:
        expectation = first_error["msg"].replace("Input should be", "expected")
        message = f"{expectation}, got {abbreviate(first_error['input'])}"
    raise Error(f"{first_error['loc'][0]}: {message}")


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    normalized = {}
    for key, value in table.items():
        if normalize_key(key) in normalized:
            raise Error(f"key {abbreviate(key)} is given twice, in two spellings")
        normalized[normalize_key(key)] = value
    return normalized


def _format_label(entry_number: int, table: Mapping[str, Any]) -> str:
    name = table.get("name", table.get("operator"))
    return (
        f"kernel {entry_number} ({name!r})" if isinstance(name, str) else f"kernel {entry_number}"
    )


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"{prefix}: {error}") from None
