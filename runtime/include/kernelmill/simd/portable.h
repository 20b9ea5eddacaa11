/* Any processor: ISO C11. */
#ifndef KERNELMILL_SIMD_PORTABLE_H
#define KERNELMILL_SIMD_PORTABLE_H

#include "kernelmill/simd/shared/scalar_types.h"

/* Not fmaf, which is a slow library call on processors without an FMA instruction. */
KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return a * b + c; }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) { return c - a * b; }
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) { return km_fma(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) { return fmaf(a, b, c); }

KM_ALWAYS_INLINE float km_read_f16(const uint16_t *p) { return km_from_f16_bits(*p); }
KM_ALWAYS_INLINE void km_write_f16(uint16_t *p, float value) {
    *p = (uint16_t)km_to_f16_bits(value);
}

#include "kernelmill/simd/shared/scalar_memory.h"

#include "kernelmill/simd/shared/math.h"

#endif
