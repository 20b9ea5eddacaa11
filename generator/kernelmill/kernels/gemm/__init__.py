"""Convolution and matrix multiplication on the GEMM micro-kernel, and GEMV."""
