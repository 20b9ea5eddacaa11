/* All operations for any KM_LANES, using only the compiler's generic vector types. */
#ifndef KERNELMILL_SIMD_GENERIC_H
#define KERNELMILL_SIMD_GENERIC_H

#include "kernelmill/simd/shared/vector_types.h"

typedef km_vec_u32 km_mask;

/* Clang contracts a multiply and an add within one expression into an FMA. */
KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return a * b + c; }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) { return c - a * b; }
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) { return a * b + c; }

KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) {
    KM_FOR_EACH_LANE(KM_LANES, c[lane] = fmaf(a[lane], b[lane], c[lane]))
    return c;
}

KM_ALWAYS_INLINE km_vec km_sqrt(km_vec v) {
    KM_FOR_EACH_LANE(KM_LANES, v[lane] = sqrtf(v[lane]))
    return v;
}

KM_ALWAYS_INLINE km_mask km_less(km_vec a, km_vec b) { return (km_mask)(a < b); }
KM_ALWAYS_INLINE km_mask km_equal(km_vec a, km_vec b) { return (km_mask)(a == b); }
KM_ALWAYS_INLINE km_vec km_select(km_mask mask, km_vec if_true, km_vec if_false) {
    return km_from_bits((km_to_bits(if_true) & mask) | (km_to_bits(if_false) & ~mask));
}
KM_ALWAYS_INLINE km_vec km_max_magnitude(km_vec a, km_vec b) {
    return km_select((km_mask)(km_to_bits(a) > km_to_bits(b)), a, b);
}

#include "kernelmill/simd/shared/min_max.h"
#include "kernelmill/simd/shared/packed_u16.h"
#include "kernelmill/simd/shared/rounding.h"

KM_ALWAYS_INLINE km_vec km_widen_bf16(km_vec_u16 v) {
    return km_from_bf16_bits(__builtin_convertvector(v, km_vec_u32));
}
KM_ALWAYS_INLINE km_vec km_widen_f16(km_vec_u16 v) {
    return km_from_f16_bits(__builtin_convertvector(v, km_vec_u32));
}
KM_ALWAYS_INLINE km_vec_u16 km_narrow_f16(km_vec v) {
    return __builtin_convertvector(km_to_f16_bits(v), km_vec_u16);
}

#include "kernelmill/simd/shared/gather.h"
#include "kernelmill/simd/shared/interleave_transpose.h"
#include "kernelmill/simd/shared/partial_memory.h"
#include "kernelmill/simd/shared/shuffles.h"

#include "kernelmill/simd/shared/math.h"
#include "kernelmill/simd/shared/vector_memory.h"

#endif
