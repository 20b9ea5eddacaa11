/* Generic gathers of p[indices[lane]]. The pair versions also gather the next element, with one
 * load for both. */
#ifndef KERNELMILL_SIMD_GATHER_H
#define KERNELMILL_SIMD_GATHER_H

#include "kernelmill/simd/shared/permute.h"

typedef double km_vec_f64 __attribute__((vector_size(4 * KM_LANES)));

KM_ALWAYS_INLINE km_vec km_gather_f32(const float *p, const uint32_t *indices) {
    km_vec v = {0};
    KM_FOR_EACH_LANE(KM_LANES, v[lane] = p[indices[lane]])
    return v;
}

/* Gathers KM_LANES / 2 pairs of adjacent floats into one vector. */
KM_ALWAYS_INLINE km_vec km_gather_interleaved_pairs(const float *p, const uint32_t *indices) {
    km_vec_f64 pairs = {0};
    KM_UNROLL(8)
    for (int i = 0; i < KM_LANES / 2; ++i) {
        double pair;
        __builtin_memcpy(&pair, p + indices[i], sizeof pair);
        pairs[i] = pair;
    }
    return (km_vec)pairs;
}

KM_ALWAYS_INLINE void km_gather_pairs_f32(const float *p, const uint32_t *indices, km_vec *first,
                                          km_vec *second) {
    const km_vec a = km_gather_interleaved_pairs(p, indices),
                 b = km_gather_interleaved_pairs(p, indices + KM_LANES / 2);
    *first = KM_SHUFFLE(a, b, KM_DEINTERLEAVE, 0);
    *second = KM_SHUFFLE(a, b, KM_DEINTERLEAVE, 1);
}

KM_ALWAYS_INLINE uint32_t km_read_u16_pair(const uint16_t *p) {
    return p[0] | (uint32_t)p[1] << 16;
}

KM_ALWAYS_INLINE void km_gather_pairs_u16(const uint16_t *p, const uint32_t *indices,
                                          km_vec_u16 *first, km_vec_u16 *second) {
    km_vec_u32 pairs = {0};
    KM_FOR_EACH_LANE(KM_LANES, pairs[lane] = km_read_u16_pair(p + indices[lane]))
    *first = __builtin_convertvector(pairs, km_vec_u16);
    *second = __builtin_convertvector(pairs >> 16, km_vec_u16);
}

#endif
