"""Winograd convolution in one to three dimensions, fused over blocks of tiles."""
