/* The even-element load and the horizontal reductions, built from constant permutations. */
#ifndef KERNELMILL_SIMD_SHUFFLES_H
#define KERNELMILL_SIMD_SHUFFLES_H

#include "kernelmill/simd/shared/permute.h"

#define KM_BUTTERFLY(lane, distance) (((lane) ^ (distance)) % KM_LANES)

KM_ALWAYS_INLINE km_vec km_load_even(const float *p) {
    return KM_SHUFFLE(km_load_f32(p), km_load_f32(p + KM_LANES), KM_DEINTERLEAVE, 0);
}

#define KM_REDUCE_STEP(reduction_op, v, distance)                                                  \
    if ((distance) < KM_LANES) {                                                                   \
        (v) = reduction_op(v, KM_SHUFFLE(v, v, KM_BUTTERFLY, distance));                           \
    }
#define KM_REDUCE_LANES(reduction_op, v)                                                           \
    KM_REDUCE_STEP(reduction_op, v, 8)                                                             \
    KM_REDUCE_STEP(reduction_op, v, 4)                                                             \
    KM_REDUCE_STEP(reduction_op, v, 2) KM_REDUCE_STEP(reduction_op, v, 1)

KM_ALWAYS_INLINE float km_reduce_add(km_vec v) {
    KM_REDUCE_LANES(km_add, v)
    return v[0];
}

KM_ALWAYS_INLINE float km_reduce_max(km_vec v) {
    KM_REDUCE_LANES(km_max, v)
    return v[0];
}

#endif
