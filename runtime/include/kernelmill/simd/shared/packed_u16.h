/* `km_vec_u16` as KM_LANES contiguous 16-bit elements, and bf16 narrowing by the compiler's vector
 * conversion. */
#ifndef KERNELMILL_SIMD_PACKED_U16_H
#define KERNELMILL_SIMD_PACKED_U16_H

#include "kernelmill/simd/shared/soft_float16.h"

typedef uint16_t km_vec_u16 __attribute__((vector_size(2 * KM_LANES)));

KM_ALWAYS_INLINE km_vec_u16 km_load_u16(const uint16_t *p) { return *(const km_unaligned_u16 *)p; }
KM_ALWAYS_INLINE void km_store_u16(uint16_t *p, km_vec_u16 v) { *(km_unaligned_u16 *)p = v; }

KM_ALWAYS_INLINE km_vec_u16 km_narrow_bf16(km_vec v) {
    return __builtin_convertvector(km_to_bf16_bits(v), km_vec_u16);
}

#endif
