/* Checks Winograd's locality bound: the rounding error of an output must be small relative to its
 * own input window, although the transforms mix all inputs of a tile. Include it after a SIMD
 * header.
 *
 * A magnitude is an absolute value. Magnitudes are compared as unsigned integers, so that a NaN is
 * the maximum. The magnitude of a pixel, a window or a tile is the maximum over its elements. */
#ifndef KERNELMILL_LOCALITY_H
#define KERNELMILL_LOCALITY_H

#include <float.h>
#include <stdbool.h>

#include "kernelmill/conv_primitives.h"

#if KM_LANES > 1
#include "kernelmill/reduce_vectors.h"
KM_DEFINE_REDUCE_VECTORS(km_reduce_vectors_magnitude, km_max_magnitude)
#else
KM_ALWAYS_INLINE km_vec km_reduce_vectors_magnitude(const float *p) { return *p; }
#endif

/* Amplification bounds of a layer's weights and transforms, for an input tile of magnitude 1. */
typedef struct km_gains {
    float error; /* rounding error divided by the tolerance of a window of magnitude 1 */
    float value; /* largest intermediate value; at least 1, non-finite if a weight is */
} km_gains;

/* One row of tiles: the coordinates of its first output, and `width`, its output count. */
typedef struct km_tile_row {
    km_index n, group, d, h, w, width;
} km_tile_row;

KM_ALWAYS_INLINE float km_max_scalar_magnitude(float a, float b) {
    const union {
        float value;
        uint32_t bits;
    } first = {a}, second = {b};
    return first.bits > second.bits ? a : b;
}

/* Returns the maximum of `count` magnitudes that are `stride` floats apart. */
KM_ALWAYS_INLINE float km_find_max_magnitude(const float *magnitudes, km_index count,
                                             km_index stride) {
    float maximum = magnitudes[0];
    for (km_index i = 1; i < count; i++) {
        maximum = km_max_scalar_magnitude(maximum, magnitudes[i * stride]);
    }
    return maximum;
}

/* Returns the lane-wise maximum of `magnitude` and the first `lane_count` lanes of `other`. */
KM_ALWAYS_INLINE km_vec km_max_magnitude_partial(km_vec magnitude, km_vec other,
                                                 km_index lane_count) {
    const bool is_full_vector = KM_IS_CONSTANT(lane_count) && lane_count == KM_LANES;
    return km_max_magnitude(magnitude, is_full_vector ? other : km_mask_lanes(other, lane_count));
}

/* Returns the maximum gains of `panel_count` weight panels. `gains` has two floats per panel. */
KM_ALWAYS_INLINE km_gains km_load_gains(const float *gains, km_index panel_count) {
    return (km_gains){km_find_max_magnitude(gains, panel_count, 2),
                      km_find_max_magnitude(gains + 1, panel_count, 2)};
}

/* Whether inputs of this `magnitude` give outputs of exactly zero. */
KM_ALWAYS_INLINE bool km_is_output_zero(km_gains gains, float magnitude) {
    return magnitude * gains.value == 0;
}

/* Returns the minimum window magnitude whose tolerance covers the rounding error of the tile, or
 * infinity if the transforms may produce a non-finite value. */
KM_ALWAYS_INLINE float km_get_locality_threshold(km_gains gains, float tile_magnitude) {
    const float threshold = tile_magnitude * gains.error;
    if (!(tile_magnitude * gains.value <= FLT_MAX)) {
        return INFINITY;
    }
    return threshold < FLT_MIN && tile_magnitude > 0 ? FLT_MIN : threshold;
}

/* Lane i of the result is the magnitude of the window of `kernel_size` pixels that starts at
 * `magnitudes[i]`. */
KM_ALWAYS_INLINE km_vec km_load_window_magnitudes(const float *magnitudes, km_index kernel_size,
                                                  km_index dilation) {
    km_vec windows = km_load_f32(magnitudes);
    for (km_index i = 1; i < kernel_size; i++) {
        windows = km_max_magnitude(windows, km_load_f32(magnitudes + i * dilation));
    }
    return windows;
}

/* Returns 1 in each lane whose window magnitude is below its threshold, else 0. An infinite window
 * counts as below an infinite threshold. A NaN window is never flagged, since the transforms
 * correctly give a NaN. */
KM_ALWAYS_INLINE km_vec km_flag_inaccurate_windows(km_vec windows, km_vec thresholds) {
    const km_mask is_below = km_less(km_clamp_max(km_splat(FLT_MAX), windows), thresholds);
    return km_select(is_below, km_splat(1), km_zero());
}

/* Whether none of the first `count` windows is below `threshold`. */
KM_ALWAYS_INLINE bool km_are_windows_accurate(const float *magnitudes, km_index count,
                                              km_index kernel_size, km_index dilation,
                                              float threshold) {
    km_vec flags = km_zero();
    for (km_index x = 0; x < count; x += KM_LANES) {
        const km_vec windows = km_load_window_magnitudes(magnitudes + x, kernel_size, dilation);
        flags =
            km_add(flags, km_mask_lanes(km_flag_inaccurate_windows(windows, km_splat(threshold)),
                                        count - x));
    }
    return km_reduce_add(flags) == 0;
}

/* Sets `count` floats, rounded up to whole vectors, to zero. */
KM_ALWAYS_INLINE void km_fill_zero(float *values, km_index count) {
    for (km_index i = 0; i < count; i += KM_LANES) {
        km_store_f32(values + i, km_force_register(km_zero()));
    }
}

#endif
