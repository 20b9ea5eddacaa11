"""Runs the `kernelmill` command in this process, to avoid the import time of a subprocess."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from kernelmill.cli import main

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"


@dataclass(frozen=True)
class CommandResult:
    status: int
    out: str
    err: str


def run_cli(*arguments, status=0):
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    argv = ["kernelmill", *map(str, arguments)]
    with (
        patch("sys.argv", argv),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    result = CommandResult(
        exit_info.value.code or 0, *(stream.buffer.getvalue().decode() for stream in (out, err))
    )
    assert result.status == status, result.out + result.err
    return result
