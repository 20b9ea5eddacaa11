"""Worst cases of Winograd's rounding error."""

import numpy as np


def create_worst_case_weights(shape, random):
    """Weights that concentrate the rounding error, or whose terms all round the same way."""
    output_count, input_count, *kernel = shape
    single_tap = np.zeros(shape)
    for channel in range(output_count):
        corner = random.choice([0, -1], len(kernel))
        single_tap[channel, channel % input_count, *corner] = random.uniform(0.5, 1)
    gray = random.standard_normal((output_count, 1, *kernel))
    channel_uniform = [single_tap.sum(axis=1, keepdims=True), gray, np.full(gray.shape, 0.7)]
    noise = random.standard_normal(shape)
    return [
        single_tap,
        noise,
        abs(noise),
        noise**5,
        *(np.broadcast_to(w, shape) for w in channel_uniform),
    ]
