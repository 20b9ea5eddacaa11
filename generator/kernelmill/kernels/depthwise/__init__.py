"""Depthwise convolution and pooling: each output channel reduces a window of one input channel.

There is no reduction over channels, so these kernels do not use the GEMM micro-kernel. The two
algorithms differ in how they reuse a loaded input vector:

    output_stationary  A register tile of accumulators is fixed, and the loops run over the taps.
    sliding_window     The loop runs over the inputs, and the accumulators rotate with the window.

A tap is one element of the window. Coordinates follow oneDNN: (n, c, d, h, w) is an output,
(kd, kh, kw) a tap and (id, ih, iw) an input. The output's window starts at input (d0, h0, w0).
"""
