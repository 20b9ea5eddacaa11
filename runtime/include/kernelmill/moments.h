/* Mean and variance for any finite floats. Kernels accumulate one tile at a time in float, by the
 * shifted-data algorithm with a shift near the tile's mean. Only these functions, called once per
 * tile, use double. */
#ifndef KERNELMILL_MOMENTS_H
#define KERNELMILL_MOMENTS_H

#include <string.h>

#include "kernelmill/kernel.h"

typedef struct km_moments {
    double count;
    double mean;
    double m2; /* the sum of squared deviations from the mean */
} km_moments;

/* `sum` is the sum of x - shift, and `sum_of_squares` the sum of (x - shift)^2. */
KM_ALWAYS_INLINE km_moments km_compute_shifted_moments(double shift, double count, double sum,
                                                       double sum_of_squares) {
    const double mean_offset = sum / count;
    const km_moments moments = {count, shift + mean_offset, sum_of_squares - sum * mean_offset};
    return moments;
}

/* Whether the float accumulation was accurate: cancellation was small, and the squares neither
 * overflowed nor underflowed significantly. */
KM_ALWAYS_INLINE int km_are_moments_accurate(km_moments moments, double sum_of_squares,
                                             double eps) {
    return sum_of_squares <= 8 * moments.m2 && sum_of_squares < 0x1p127 &&
           (eps >= 0x1p-100 || sum_of_squares >= moments.count * 0x1p-100);
}

/* Moments pass between kernels in a float buffer. `index` counts whole `km_moments`. */
KM_ALWAYS_INLINE void km_store_moments(float *buffer, km_index index, km_moments moments) {
    memcpy((char *)buffer + (size_t)index * sizeof moments, &moments, sizeof moments);
}

KM_ALWAYS_INLINE km_moments km_load_moments(const float *buffer, km_index index) {
    km_moments moments;
    memcpy(&moments, (const char *)buffer + (size_t)index * sizeof moments, sizeof moments);
    return moments;
}

/* The parallel variance formula of Chan et al. */
KM_ALWAYS_INLINE km_moments km_merge_moments(km_moments a, km_moments b) {
    const double count = a.count + b.count;
    const double mean_delta = b.mean - a.mean;
    const double mean_offset = mean_delta * (b.count / count);
    const km_moments merged = {count, a.mean + mean_offset,
                               a.m2 + b.m2 + mean_delta * mean_offset * a.count};
    return merged;
}

/* (x * unit + offset) * scale + shift has mean 0 and variance 1. */
typedef struct km_norm_params {
    float unit; /* a power of two: 1 unless `scale` would overflow or underflow */
    float offset;
    float scale;
    float shift; /* compensates the rounding error of `offset` */
} km_norm_params;

KM_ALWAYS_INLINE void km_store_norm_params(float *p, km_index stride, km_norm_params params) {
    p[0] = params.unit;
    p[stride] = params.offset;
    p[2 * stride] = params.scale;
    p[3 * stride] = params.shift;
}

KM_ALWAYS_INLINE km_norm_params km_load_norm_params(const float *p, km_index stride) {
    const km_norm_params params = {p[0], p[stride], p[2 * stride], p[3 * stride]};
    return params;
}

KM_ALWAYS_INLINE km_norm_params km_compute_norm_params(km_moments moments, double eps) {
    double variance = moments.m2 / moments.count + eps;
    double mean = moments.mean;
    float unit = 1.0F;
    if (variance > 0x1p80 || (variance < 0x1p-80 && fabs(mean) < 0x1p20)) {
        unit = variance > 1 ? 0x1p-100F : 0x1p100F;
        variance *= (double)unit * (double)unit;
        mean *= (double)unit;
    }
    const float offset = (float)-mean;
    const float scale = 1.0F / sqrtf((float)variance);
    const float shift = (float)((-mean - (double)offset) * (double)scale);
    const km_norm_params params = {unit, offset, scale, shift};
    return params;
}

#endif
