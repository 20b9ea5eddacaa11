"""Winograd along the height only, for too few input or output channels to amortize more axes."""
