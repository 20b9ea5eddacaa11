"""Output-stationary depthwise convolution and pooling.

A register tile holds the accumulators of `output_tile` outputs along the tiled axis (height or
width), each with `channel_vector_count` vectors. The other of these two axes is the cross axis.

    for each register tile:
        accumulators = identity
        for each tap on the cross axis, and on the depth axis:  # loops, clipped to the input
            for each tap group on the tiled axis:               # unrolled from here on
                load the group's weights into registers
                for each input vector under the tile:
                    load it once, and accumulate it into every output whose window contains it
        apply the epilogue, and store the accumulators

A tile at the image border runs a copy of this code that is specialized for its `BorderCase`, so
the inner loops have no bounds checks. Unlike `sliding_window`, the algorithm has no warm-up
iterations, so it suits large windows, dilations and short rows.

The weights are packed in f32 panels of `channel_tile` channels. Unlike XNNPACK's dwconv, there is
no indirection buffer and no zero buffer: taps in the padding are skipped. The variants are:

    channels_last   vectorized over channels; reads the input tensor directly
    packed          vectorized over channels; reads a ring buffer of packed input rows
    channels_first  vectorized over the width, and tiled over the height
"""
