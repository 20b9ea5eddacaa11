"""The Python API. docs/python.md describes it."""
