"""Prints results to standard output, and progress and errors to standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import rich.progress as bars
from rich.console import Console
from rich.table import Column, Table

from kernelmill.progress import Progress

_UNWRAPPED_WIDTH = 10_000  # in a file or a pipe, table rows are not wrapped


def _create_console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else _UNWRAPPED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def _escape_text(text: str) -> str:
    """Escapes control and unencodable characters, which a name in a spec or model may contain."""
    escaped = "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text
    )
    return escaped.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def print_message(text: str) -> None:
    _create_console().print(_escape_text(text), soft_wrap=True)


def print_error(text: str, severity: str = "error") -> None:
    _create_console(stderr=True).print(f"{severity}: {_escape_text(text)}", soft_wrap=True)


def print_table(
    label_headings: Sequence[str], number_headings: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """Each row has left-aligned labels followed by right-aligned numbers."""
    columns = [Column(heading, overflow="fold") for heading in label_headings]
    columns += [Column(heading, justify="right", no_wrap=True) for heading in number_headings]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_escape_text, row))
    _create_console().print(table)


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Shows a progress bar during the block, if standard error is a terminal."""
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
    )
    console = _create_console(stderr=True)
    is_hidden = not console.is_terminal
    with bars.Progress(
        *columns, console=console, transient=True, disable=is_hidden, refresh_per_second=4
    ) as bar:
        tasks: dict[str, bars.TaskID] = {}

        def update_progress(description: str, completed: int, total: int) -> None:
            if description not in tasks:
                while tasks:
                    bar.remove_task(tasks.popitem()[1])
                tasks[description] = bar.add_task(_escape_text(description), total=total or None)
            bar.update(tasks[description], completed=completed, total=total or None)

        yield update_progress
