"""`kernelmill.record`: writes a spec of the operator calls that a program makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from kernelmill.api.operator import RECORDERS
from kernelmill.api.operator_calls import OperatorCall
from kernelmill.errors import Error
from kernelmill.execution.forking import defer_forks
from kernelmill.frontends.operators import get_selection_key
from kernelmill.ir.problem import Problem


@contextmanager
def record(path: str | PathLike[str]) -> Iterator[None]:
    """Writes to `path` an entry for each shape that any thread calls within the block.

    If the block raises, the file is not modified.
    """
    with defer_forks():
        from kernelmill.frontends import spec  # lazy: pydantic is slow to import

    path = Path(path)
    problems: dict[Problem, None] = {}

    def record_call(call: OperatorCall) -> None:
        problems[call.problem] = None

    # Created first, so that an invalid path fails before the block runs.
    with _convert_write_errors(path):
        temporary_directory = TemporaryDirectory(dir=path.parent, prefix=".kernelmill")
    with temporary_directory:
        RECORDERS.append(record_call)
        try:
            yield
        finally:
            RECORDERS.remove(record_call)
        distinct = {get_selection_key(problem): problem for problem in list(problems)}
        with _convert_write_errors(path):
            temporary_path = Path(temporary_directory.name, "spec")
            temporary_path.write_text(spec.format_spec(distinct.values()), encoding="utf-8")
            temporary_path.replace(path)


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"{path}: cannot write the spec: {error.strerror}") from None
