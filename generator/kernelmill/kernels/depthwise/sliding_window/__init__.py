"""Sliding-window depthwise convolution and pooling, as in XNNPACK's dwconv2d-chw.

The window slides along one axis over a strip of `strip_length` output vectors. The outputs whose
windows overlap the current input are live accumulators, so the strip loads each input once.
`strip_count` strips, adjacent on the cross axis, are unrolled and jammed to share loads.

    for each group of strips:
        accumulators = identity
        for each step along the sliding axis:  # the first steps are a warm-up, and store nothing
            for each tap on the depth axis:
                for each of the step's `stride` new inputs, and each tap on the cross axis:
                    load the input, and accumulate it into every live accumulator that uses it
            apply the epilogue to the oldest accumulator of each strip, and store it
            rotate the accumulators, and reset the newest

With dilation, a strip is `dilation` interleaved sequences, which run one after another.

    input_layout    vector axis  sliding axis  cross axis
    channels_last   channels     width         height
    channels_first  width        height        width
    packed          channels     width         height      (transposed channels-first planes)
"""
