"""Finds the data folders: inside the package in a wheel, beside `generator` in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1]

TEMPLATE_DIRECTORY = _ROOT / "templates"
RUNTIME_DIRECTORY = _ROOT / "runtime"
