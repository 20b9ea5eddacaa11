/* AArch64. */
#ifndef KERNELMILL_SIMD_NEON_H
#define KERNELMILL_SIMD_NEON_H

#include "kernelmill/compiler.h"

#include <arm_neon.h>

#define KM_LANES 4

#include "kernelmill/simd/shared/disable_scheduling.h"
#include "kernelmill/simd/shared/vector_types.h"

typedef uint32x4_t km_mask;

KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return vfmaq_f32(c, a, b); }
KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) { return km_fma(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) {
    return KM_FNMA(a, b, c, vfmsq_f32(c, a, b));
}
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) { return vfmaq_n_f32(c, a, b); }
KM_ALWAYS_INLINE km_vec km_sqrt(km_vec v) { return vsqrtq_f32(v); }
KM_ALWAYS_INLINE km_vec km_floor(km_vec v) { return vrndmq_f32(v); }
KM_ALWAYS_INLINE km_vec km_round(km_vec v) { return vrndnq_f32(v); }

KM_ALWAYS_INLINE km_mask km_less(km_vec a, km_vec b) { return vcltq_f32(a, b); }
KM_ALWAYS_INLINE km_mask km_equal(km_vec a, km_vec b) { return vceqq_f32(a, b); }
KM_ALWAYS_INLINE km_vec km_select(km_mask mask, km_vec if_true, km_vec if_false) {
    return vbslq_f32(mask, if_true, if_false);
}

KM_ALWAYS_INLINE km_vec km_max(km_vec a, km_vec b) { return vmaxq_f32(a, b); }
KM_ALWAYS_INLINE km_vec km_min(km_vec a, km_vec b) { return vminq_f32(a, b); }
KM_ALWAYS_INLINE km_vec km_clamp_min(km_vec bound, km_vec x) { return km_max(bound, x); }
KM_ALWAYS_INLINE km_vec km_clamp_max(km_vec bound, km_vec x) { return km_min(bound, x); }
KM_ALWAYS_INLINE km_vec km_max_magnitude(km_vec a, km_vec b) {
    return (km_vec)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b);
}

#include "kernelmill/simd/shared/packed_u16.h"

KM_ALWAYS_INLINE km_vec km_widen_bf16(km_vec_u16 v) { return (km_vec)vshll_n_u16(v, 16); }
KM_ALWAYS_INLINE km_vec km_widen_f16(km_vec_u16 v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
KM_ALWAYS_INLINE km_vec_u16 km_narrow_f16(km_vec v) {
    return vreinterpret_u16_f16(vcvt_f16_f32(v));
}

#include "kernelmill/simd/shared/gather.h"
#include "kernelmill/simd/shared/interleave_transpose.h"
#include "kernelmill/simd/shared/partial_memory.h"
#include "kernelmill/simd/shared/shuffles.h"

#include "kernelmill/simd/shared/math.h"
#include "kernelmill/simd/shared/vector_memory.h"

#endif
