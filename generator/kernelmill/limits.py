"""Sizes past which an input is refused. docs/promises.md states them."""

MAX_RANK = 8
MAX_EXTENT = 2**31 - 1
MAX_ELEMENTS = 2**40
MAX_SPECIALIZATIONS = 10_000
MAX_NODES = 100_000
MAX_FOLDED_BYTES = 2**28  # what constant folding may add to the constants that a model came with
MAX_PHASES = 4096  # the product of a transposed convolution's strides: each phase is a kernel
MAX_TABLE = 2**22  # the extent of an axis that is resized, gathered or padded with its own elements
