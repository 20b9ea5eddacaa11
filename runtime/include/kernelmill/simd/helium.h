/* Cortex-M55 and later: the M-profile vector extension, whose arithmetic flushes denormals. */
#ifndef KERNELMILL_SIMD_HELIUM_H
#define KERNELMILL_SIMD_HELIUM_H

#if !defined(__ARM_FEATURE_MVE) || !(__ARM_FEATURE_MVE & 2)
#error "this target needs Helium with floating point: see runtime/toolchains"
#endif

#include "kernelmill/compiler.h"

#include <arm_mve.h>

/* GCC 12 mistakes a vector spill to the bottom of the stack frame for a dead store, and removes
 * it. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-dse")
#endif

#define KM_LANES 4

#include "kernelmill/simd/shared/disable_scheduling.h"
#include "kernelmill/simd/shared/vector_types.h"

typedef mve_pred16_t km_mask;
typedef uint32x4_t km_vec_u16; /* the loads widen, and the stores narrow */

KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return vfmaq_f32(c, a, b); }
KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) { return km_fma(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) {
    return KM_FNMA(a, b, c, vfmsq_f32(c, a, b));
}
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) { return vfmaq_n_f32(c, a, b); }
KM_ALWAYS_INLINE km_vec km_floor(km_vec v) { return vrndmq_f32(v); }
KM_ALWAYS_INLINE km_vec km_round(km_vec v) { return vrndnq_f32(v); }
KM_ALWAYS_INLINE km_vec km_sqrt(km_vec v) {
    return (km_vec){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])};
}

/* Helium's less-than comparison is true for a NaN, so use greater-than. */
KM_ALWAYS_INLINE km_mask km_less(km_vec a, km_vec b) { return vcmpgtq_f32(b, a); }
KM_ALWAYS_INLINE km_mask km_equal(km_vec a, km_vec b) { return vcmpeqq_f32(a, b); }
KM_ALWAYS_INLINE km_vec km_select(km_mask mask, km_vec if_true, km_vec if_false) {
    return vpselq_f32(if_true, if_false, mask);
}
KM_ALWAYS_INLINE km_vec km_max_magnitude(km_vec a, km_vec b) {
    return (km_vec)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b);
}

#include "kernelmill/simd/shared/min_max.h"
#include "kernelmill/simd/shared/soft_float16.h"

KM_ALWAYS_INLINE float km_reduce_add(km_vec v) { return (v[0] + v[2]) + (v[1] + v[3]); }
KM_ALWAYS_INLINE float km_reduce_max(km_vec v) {
    return km_equal(v, v) == 0xFFFF ? vmaxnmvq_f32(-INFINITY, v) : NAN;
}

KM_ALWAYS_INLINE km_vec km_widen_bf16(km_vec_u16 v) { return km_from_bf16_bits((km_vec_u32)v); }
KM_ALWAYS_INLINE km_vec_u16 km_narrow_bf16(km_vec v) { return (km_vec_u16)km_to_bf16_bits(v); }

/* GNU as 2.40 encodes these two conversions incorrectly for every register except q0. */
KM_ALWAYS_INLINE km_vec km_widen_f16(km_vec_u16 v) {
    register km_vec q0 __asm__("q0") = (km_vec)v;
    __asm__("vcvtb.f32.f16 q0, q0" : "+w"(q0));
    return q0;
}

KM_ALWAYS_INLINE km_vec_u16 km_narrow_f16(km_vec v) {
    register km_vec q0 __asm__("q0") = v;
    __asm__("vcvtb.f16.f32 q0, q0" : "+w"(q0));
    return (km_vec_u16)q0;
}

KM_ALWAYS_INLINE km_vec_u16 km_load_u16(const uint16_t *p) { return vldrhq_u32(p); }
KM_ALWAYS_INLINE void km_store_u16(uint16_t *p, km_vec_u16 v) { vstrhq_u32(p, v); }

KM_ALWAYS_INLINE km_mask km_make_predicate(km_index count) { return vctp32q((uint32_t)count); }

KM_ALWAYS_INLINE km_vec km_load_partial_f32(const float *p, km_index count) {
    if (__builtin_constant_p(count) && count == KM_LANES) {
        return km_load_f32(p);
    }
    return vldrwq_z_f32(p, km_make_predicate(count));
}

KM_ALWAYS_INLINE void km_store_partial_f32(float *p, km_vec v, km_index count) {
    if (__builtin_constant_p(count) && count == KM_LANES) {
        km_store_f32(p, v);
    } else {
        vstrwq_p_f32(p, v, km_make_predicate(count));
    }
}

KM_ALWAYS_INLINE km_vec_u16 km_load_partial_u16(const uint16_t *p, km_index count) {
    return vldrhq_z_u32(p, km_make_predicate(count));
}
KM_ALWAYS_INLINE void km_store_partial_u16(uint16_t *p, km_vec_u16 v, km_index count) {
    vstrhq_p_u32(p, v, km_make_predicate(count));
}

KM_ALWAYS_INLINE km_vec km_load_even(const float *p) { return (km_vec){p[0], p[2], p[4], p[6]}; }

KM_ALWAYS_INLINE km_vec km_gather_f32(const float *p, const uint32_t *indices) {
    return (km_vec){p[indices[0]], p[indices[1]], p[indices[2]], p[indices[3]]};
}

KM_ALWAYS_INLINE void km_gather_pairs_f32(const float *p, const uint32_t *indices, km_vec *first,
                                          km_vec *second) {
    *first = km_gather_f32(p, indices);
    *second = km_gather_f32(p + 1, indices);
}

KM_ALWAYS_INLINE void km_gather_pairs_u16(const uint16_t *p, const uint32_t *indices,
                                          km_vec_u16 *first, km_vec_u16 *second) {
    *first = (km_vec_u16){p[indices[0]], p[indices[1]], p[indices[2]], p[indices[3]]};
    *second =
        (km_vec_u16){p[indices[0] + 1], p[indices[1] + 1], p[indices[2] + 1], p[indices[3] + 1]};
}

#include "kernelmill/simd/shared/math.h"
#include "kernelmill/simd/shared/vector_memory.h"

KM_ALWAYS_INLINE void km_transpose(float *dst, km_index dst_stride, const float *src,
                                   km_index src_stride) {
    KM_FOR_EACH_LANE(KM_LANES, km_store_f32(dst + lane * dst_stride,
                                            km_load_strided_f32(src + lane, src_stride, KM_LANES)))
}

#endif
