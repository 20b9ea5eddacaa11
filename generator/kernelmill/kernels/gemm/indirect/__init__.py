"""Indirect convolution, which reads unpadded pixels through a table of offsets."""
