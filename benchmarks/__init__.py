"""Interleaved benchmarks of kernelmill and its peers. See `python -m benchmarks --help`."""
