"""The arguments that the commands share, and their conversion to the generator's values."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from kernelmill import limits
from kernelmill.errors import Error, create_mismatch_error
from kernelmill.execution.abi import MAX_THREADS
from kernelmill.ir.tensor import DType
from kernelmill.options import Options
from kernelmill.targets.target import NATIVE, TARGETS

Source = Annotated[Path, Argument(metavar="SOURCE", help="A .toml spec or an .onnx model.")]
OutputDirectory = Annotated[
    Path, Option("--output", "-o", metavar="DIR", help="The output directory.")
]
ReportPath = Annotated[
    Path, Option("--output", "-o", metavar="FILE.html", help="The HTML file to write.")
]
Targets = Annotated[
    list[str] | None,
    Option(
        "--target",
        "-t",
        metavar="T",
        help=f"{NATIVE} (the default), {', '.join(TARGETS)}. May be repeated.",
    ),
]
Name = Annotated[
    str | None, Option("--name", help="The library's name. By default the spec's, or the file's.")
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=1,2,4", help="Values for a model's symbolic dimension."),
]
Storage = Annotated[
    Literal["f32", "f16", "bf16"] | None,
    Option(case_sensitive=False, help="The type of a model's weights and inner activations."),
]
RamBudget = Annotated[
    str | None,
    Option(metavar="BYTES", help="The maximum workspace size, such as 65536, 64K or 2M."),
]
Algorithm = Annotated[
    str | None,
    Option(metavar="NAME", help="The algorithm of convolutions, such as direct or winograd."),
]
Weights = Annotated[
    Literal["auto", "arrays", "linked", "file"],
    Option(help="Constants as C arrays, as a file that is linked in, or as one to map."),
]
Toolchain = Annotated[
    Path | None, Option(metavar="FILE.cmake", help="Your own CMake toolchain file.")
]
InputFiles = Annotated[
    list[Path] | None,
    Option("--input", metavar="FILE.npz", help="Your own inputs, by name. May be repeated."),
]
Threads = Annotated[int, Option(min=1, max=MAX_THREADS, help="Bare metal always has one.")]
Batches = Annotated[
    list[int] | None,
    Option(
        "--batch",
        min=1,
        max=limits.MAX_EXTENT,
        metavar="N",
        help="For kernels whose batch is a run-time value. May be repeated.",
    ),
]


def parse_dims(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    dims: dict[str, tuple[int, ...]] = {}
    for text in texts or ():
        match = re.fullmatch(r"(.+)=( *[0-9]{1,18} *(?:, *[0-9]{1,18} *)*)", text)
        if not match:
            raise create_mismatch_error(
                "--dim", "a name and integers, as in batch=1,2,4", repr(text)
            )
        if match[1] in dims:
            raise Error(f"--dim: {match[1]!r} is given twice; separate its values with commas")
        dims[match[1]] = tuple(map(int, match[2].split(",")))
    return dims


def parse_options(storage: str | None, ram_budget: str | None, algorithm: str | None) -> Options:
    return Options(
        storage=DType(storage) if storage else None,
        ram_budget=None if ram_budget is None else _parse_byte_count(ram_budget),
        algorithm=algorithm,
    )


def _parse_byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}) *(?:([KMG])I?)?B?", text.strip().upper())
    if not match:
        raise create_mismatch_error("--ram-budget", "bytes, such as 65536, 64K or 2M", repr(text))
    return int(match[1]) << 10 * " KMG".index(match[2] or " ")
