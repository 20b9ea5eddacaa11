"""Direct convolution and pooling, as an implicit GEMM."""
