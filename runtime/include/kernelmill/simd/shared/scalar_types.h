/* Vectors of one lane, in ISO C. */
#ifndef KERNELMILL_SIMD_SCALAR_TYPES_H
#define KERNELMILL_SIMD_SCALAR_TYPES_H

#include "kernelmill/kernel.h"

#define KM_LANES 1

typedef float km_vec;
typedef uint32_t km_vec_u32;
typedef int km_mask;

typedef union km_float_bits {
    km_vec value;
    km_vec_u32 bits;
} km_float_bits;

KM_ALWAYS_INLINE km_vec_u32 km_to_bits(km_vec v) { return (km_float_bits){.value = v}.bits; }
KM_ALWAYS_INLINE km_vec km_from_bits(km_vec_u32 bits) {
    return (km_float_bits){.bits = bits}.value;
}

KM_ALWAYS_INLINE km_vec km_iota(void) { return 0.0F; }
KM_ALWAYS_INLINE km_vec km_mask_lanes(km_vec v, km_index count) { return count > 0 ? v : 0.0F; }
KM_ALWAYS_INLINE km_vec km_abs(km_vec v) { return fabsf(v); }
KM_ALWAYS_INLINE km_vec km_sqrt(km_vec v) { return sqrtf(v); }
KM_ALWAYS_INLINE km_mask km_less(km_vec a, km_vec b) { return a < b; }
KM_ALWAYS_INLINE km_mask km_equal(km_vec a, km_vec b) { return a == b; }
KM_ALWAYS_INLINE km_vec km_select(km_mask mask, km_vec if_true, km_vec if_false) {
    return mask ? if_true : if_false;
}
KM_ALWAYS_INLINE km_vec km_max_magnitude(km_vec a, km_vec b) {
    return km_to_bits(a) > km_to_bits(b) ? a : b;
}
KM_ALWAYS_INLINE float km_reduce_add(km_vec v) { return v; }
KM_ALWAYS_INLINE float km_reduce_max(km_vec v) { return v; }

#include "kernelmill/simd/shared/arithmetic.h"
#include "kernelmill/simd/shared/min_max.h"
#include "kernelmill/simd/shared/rounding.h"
#include "kernelmill/simd/shared/soft_float16.h"

#endif
