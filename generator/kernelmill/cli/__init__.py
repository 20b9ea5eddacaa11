"""The `kernelmill` command. docs/cli.md describes it."""

import sys
import warnings

from kernelmill.cli.commands import app
from kernelmill.cli.display import print_error
from kernelmill.errors import Error


def main() -> None:
    """Typer handles usage errors, Ctrl-C and broken pipes."""
    warnings.showwarning = lambda message, *_, **__: print_error(str(message), "warning")
    try:
        app(prog_name="kernelmill")
    except (Error, OSError) as error:
        print_error(str(error))
        sys.exit(1)
    except MemoryError:
        print_error("out of memory")
        sys.exit(1)
