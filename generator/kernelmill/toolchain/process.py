"""Runs subprocesses."""

import os
import shutil
import signal
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from selectors import EVENT_READ, DefaultSelector
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Self

from kernelmill.errors import Error

Command = Sequence[str | Path]

_MAX_ERROR_LINE_COUNT = 30


class MissingToolError(Error):
    """A required tool or CPU feature is missing, so the operation was not attempted."""


def require_program(program: str, packages: str) -> str:
    """Returns the path of `program`, which the Debian and Ubuntu `packages` provide."""
    path = shutil.which(program)
    if path is None:
        raise MissingToolError(f"{program} was not found; install it: apt-get install {packages}")
    return path


def get_core_count() -> int:
    """Returns the number of processors that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def run_process(
    command: Command, cwd: Path | None = None, on_line: Callable[[str], None] | None = None
) -> str:
    """Returns stdout and stderr, merged. On failure, raises `Error` with their last lines."""
    with _ChildProcess(command, cwd) as child:
        for line in child.pipe:
            child.output += line
            if on_line:
                on_line(line.decode(errors="replace"))
        return child.wait_for_output()


def run_processes(commands: Iterable[Command], cwd: Path | None = None) -> None:
    """Runs one command per core. Uses no threads, so it also works during interpreter shutdown."""
    pending = deque(commands)
    with DefaultSelector() as running, ExitStack() as children:
        while pending or running.get_map():
            while pending and len(running.get_map()) < get_core_count():
                child = children.enter_context(_ChildProcess(pending.popleft(), cwd))
                running.register(child.pipe, EVENT_READ, child)
            for ready, _ in running.select():
                if chunk := os.read(ready.fd, 65536):
                    ready.data.output += chunk
                else:
                    running.unregister(ready.fd)
                    ready.data.wait_for_output()


class _ChildProcess:
    """A subprocess that is terminated if it is still running when the context exits."""

    def __init__(self, command: Command, cwd: Path | None) -> None:
        self._name = Path(command[0]).name
        try:
            self._process = Popen(command, cwd=cwd, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT)
        except OSError as error:
            raise Error(f"cannot run {command[0]}: {error.strerror}") from None
        assert self._process.stdout
        self.pipe = self._process.stdout
        self.output = bytearray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self.pipe.close()
        self._process.wait()

    def wait_for_output(self) -> str:
        """Call after `pipe` has reached end of file. Raises `Error` for a nonzero exit status."""
        self.pipe.close()
        text = self.output.decode(errors="replace")
        if status := self._process.wait():
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            last_lines = text.splitlines()[-_MAX_ERROR_LINE_COUNT:]
            raise Error("\n".join([f"{self._name} failed ({cause})", *last_lines]))
        return text
