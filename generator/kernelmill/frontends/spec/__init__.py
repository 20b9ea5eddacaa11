"""The TOML spec: a list of kernels. docs/spec.md describes the format."""

from kernelmill.frontends.spec.reader import Spec, load, parse
from kernelmill.frontends.spec.writer import format_entry, format_spec

__all__ = ["Spec", "format_entry", "format_spec", "load", "parse"]
