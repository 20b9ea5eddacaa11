/* Maps a sampling position on one image axis to a window of pixels and their interpolation weights.
 * Include it after a SIMD header.
 *
 * One float is too coarse for a position in a large image, so a position is `integer` plus a small
 * `fraction`. A window is always inside the image, for any position. */
#ifndef KERNELMILL_SAMPLING_H
#define KERNELMILL_SAMPLING_H

#include "kernelmill/kernel.h"

/* Splits x * scale + center into `*integer` and the returned fraction. */
KM_ALWAYS_INLINE km_vec km_split_position(km_vec x, float scale, float center, km_vec *integer) {
    *integer = km_floor(km_fma(x, km_splat(scale), km_splat(center)));
    return km_fma_exact(x, km_splat(scale), km_sub(km_splat(center), *integer));
}

/* Returns x minus the nearest multiple of `period`. */
KM_ALWAYS_INLINE km_vec km_wrap_position(km_vec x, float period) {
    return km_fnma(km_round(km_mul(x, km_splat(1 / period))), km_splat(period), x);
}

/* The positions along one row of an affine grid: origin + step * (2 * column + 1 - width). Each
 * `_low` field is the difference between the exact value and the field before it. */
typedef struct km_grid_line {
    float origin; /* an integer */
    float origin_low;
    float step;
    float step_low;
} km_grid_line;

/* `period` is the period of reflection padding, or 0 for the other padding modes. */
KM_ALWAYS_INLINE km_grid_line km_make_grid_line(double origin, double step, double period) {
    if (period > 0) {
        origin -= period * rint(origin * (1 / period));
        step -= period * rint(step * (1 / period));
    }
    /* Scale huge positions into float's range: only their sign matters. */
    const double magnitude = fabs(origin) + fabs(step);
    if (magnitude > 0x1p60) {
        origin *= 0x1p60 / magnitude;
        step *= 0x1p60 / magnitude;
    }
    km_grid_line line = {(float)rint(origin), 0, (float)step, 0};
    line.origin_low = (float)(origin - (double)line.origin);
    line.step_low = (float)(step - (double)line.step);
    return line;
}

KM_ALWAYS_INLINE km_vec km_split_line_position(km_grid_line line, km_vec step_count,
                                               km_vec *integer) {
    const km_vec fraction = km_split_position(step_count, line.step, 0, integer);
    *integer = km_add(*integer, km_splat(line.origin));
    return km_add(fraction, km_fma(step_count, km_splat(line.step_low), km_splat(line.origin_low)));
}

/* Returns `fraction` reduced to [0, 1], and adds the carry to `*integer`. */
KM_ALWAYS_INLINE km_vec km_normalize_fraction(km_vec *integer, km_vec fraction) {
    const km_vec carry = km_floor(fraction);
    *integer = km_add(*integer, carry);
    return km_sub(fraction, carry);
}

KM_ALWAYS_INLINE km_vec km_reflect_position(km_vec x, float edge, float period) {
    return km_add(km_abs(km_wrap_position(km_sub(x, km_splat(edge)), period)), km_splat(edge));
}

/* Reflects the interval [*integer, *integer + 1] between two pixels, and returns the reflected
 * `fraction`. */
KM_ALWAYS_INLINE km_vec km_reflect_interval(km_vec *integer, km_vec fraction, float edge,
                                            float period) {
    const km_vec midpoint = km_wrap_position(km_add(*integer, km_splat(0.5F - edge)), period);
    *integer = km_sub(km_abs(midpoint), km_splat(0.5F - edge));
    return km_select(km_less(midpoint, km_zero()), km_sub(km_splat(1), fraction), fraction);
}

/* Converts a position in half pixels to a position in pixels that a float represents exactly and
 * that rounds to the same pixel. */
KM_ALWAYS_INLINE km_vec km_halve_position(km_vec integer, km_vec fraction) {
    const km_vec tie_breaker = km_clamp_max(km_splat(0.25F), km_mul(fraction, km_splat(0x1p126F)));
    return km_fma(integer, km_splat(0.5F), tie_breaker);
}

/* Clamps `start` to [0, max_start]. Returns 0 for a NaN. */
KM_ALWAYS_INLINE km_vec km_clamp_window_start(km_vec start, float max_start) {
    return km_select(km_less(km_zero(), start), km_clamp_max(km_splat(max_start), start),
                     km_zero());
}

/* Converts the result of `km_clamp_window_start` to an integer: adding 2^23 moves its value to the
 * low mantissa bits. */
KM_ALWAYS_INLINE km_vec_u32 km_convert_to_index(km_vec start) {
    return km_to_bits(km_add(start, km_splat(0x1p23F))) & 0x7FFFFFU;
}

KM_ALWAYS_INLINE km_vec km_select_if_equal(km_vec a, km_vec b, km_vec value) {
    return km_select(km_equal(a, b), value, km_zero());
}

KM_ALWAYS_INLINE km_vec km_compute_linear_weight(km_vec distance) {
    return km_clamp_min(km_zero(), km_sub(km_splat(1), km_abs(distance)));
}

/* Keys' cubic kernel with a = -3/4, at distance `t` (near) and 1 + `t` (far). It is factored so
 * that the weights are exactly zero at integer distances and nowhere else. */
KM_ALWAYS_INLINE km_vec km_compute_cubic_weight_near(km_vec t) {
    const km_vec quadratic = km_horner(km_horner(km_splat(-1.25F), t, 1), t, 1);
    return km_mul(km_sub(km_splat(1), t), quadratic);
}

KM_ALWAYS_INLINE km_vec km_compute_cubic_weight_far(km_vec t) {
    const km_vec complement = km_sub(km_splat(1), t);
    return km_mul(km_mul(t, km_splat(-0.75F)), km_mul(complement, complement));
}

#if !defined(KM_HAS_GATHER_QUADS)
/* Gathers p[indices[lane]] and the three elements after it. */
KM_ALWAYS_INLINE void km_gather_quads_f32(const float *p, const uint32_t *indices, km_vec *first,
                                          km_vec *second, km_vec *third, km_vec *fourth) {
    km_gather_pairs_f32(p, indices, first, second);
    km_gather_pairs_f32(p + 2, indices, third, fourth);
}
#endif

/* Returns accumulator + pixel * weight. With `masks_zero_weights`, a non-finite pixel whose weight
 * is zero contributes nothing. */
KM_ALWAYS_INLINE km_vec km_accumulate_pixel(km_vec accumulator, km_vec pixel, km_vec weight,
                                            int masks_zero_weights) {
    if (masks_zero_weights) {
        pixel = km_select(km_equal(weight, km_zero()), km_zero(), pixel);
    }
    return km_fma(pixel, weight, accumulator);
}

#endif
