/* Cortex-M4 and M7 with their floating-point unit. */
#ifndef KERNELMILL_SIMD_CORTEX_M_H
#define KERNELMILL_SIMD_CORTEX_M_H

#include "kernelmill/simd/shared/disable_scheduling.h"
#include "kernelmill/simd/shared/scalar_types.h"
#include "kernelmill/simd/shared/stack_bound.h"

#if !defined(__ARM_FEATURE_FMA)
#error "this target needs a Cortex-M with its floating-point unit: see runtime/toolchains"
#endif

KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return __builtin_fmaf(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) { return km_fma(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) {
    return KM_FNMA(a, b, c, __builtin_fmaf(-a, b, c));
}
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) { return km_fma(a, b, c); }

/* In assembly, because GCC provides __fp16 only under a flag that changes the ABI attributes. */
KM_ALWAYS_INLINE float km_read_f16(const uint16_t *p) {
    float value;
    __asm__("vcvtb.f32.f16 %0, %1" : "=t"(value) : "t"(km_from_bits(*p)));
    return value;
}

KM_ALWAYS_INLINE void km_write_f16(uint16_t *p, float value) {
    __asm__("vcvtb.f16.f32 %0, %0" : "+t"(value));
    *p = (uint16_t)km_to_bits(value);
}

#include "kernelmill/simd/shared/scalar_memory.h"

#include "kernelmill/simd/shared/math.h"

#endif
