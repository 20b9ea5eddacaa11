/* Loads and stores of two vectors, for elementwise operations. Include it after a SIMD header.
 *
 * The mapping of elements to lanes depends on the type: bf16 puts the even elements in one vector
 * and the odd elements in the other, which needs no shuffle. */
#ifndef KERNELMILL_VECTOR_PAIR_H
#define KERNELMILL_VECTOR_PAIR_H

#include <string.h>

#include "kernelmill/kernel.h"

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KM_DEFINE_X2_ACCESS(T, element)                                                            \
    KM_ALWAYS_INLINE void km_load_x2_##T(const element *p, km_vec *pair) {                         \
        pair[0] = km_load_##T(p);                                                                  \
        pair[1] = km_load_##T(p + KM_LANES);                                                       \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_x2_##T(element *p, const km_vec *pair) {                        \
        km_store_##T(p, pair[0]);                                                                  \
        km_store_##T(p + KM_LANES, pair[1]);                                                       \
    }
// NOLINTEND(bugprone-macro-parentheses)

KM_DEFINE_X2_ACCESS(f32, float)
KM_DEFINE_X2_ACCESS(f16, uint16_t)

KM_ALWAYS_INLINE void km_load_x2_bf16(const uint16_t *p, km_vec *pair) {
    km_vec_u32 bits;
    memcpy(&bits, p, sizeof bits);
    pair[0] = km_from_bits(bits << 16);
    pair[1] = km_from_bits(bits & 0xFFFF0000U);
}

/* The high 16 bits of each lane of the result are `v` rounded to the nearest even bf16. */
KM_ALWAYS_INLINE km_vec_u32 km_add_bf16_rounding_bias(km_vec v) {
    const km_vec_u32 bits = km_to_bits(v);
    return bits + 0x7FFFU + ((bits >> 16) & 1U);
}

/* The low 16 bits of each NaN in `pair` must be zero. That holds for NaNs that were loaded from
 * bf16, returned by `km_canonicalize_nan`, or computed from those. */
KM_ALWAYS_INLINE void km_store_x2_bf16(uint16_t *p, const km_vec *pair) {
    const km_vec_u32 bits = km_add_bf16_rounding_bias(pair[0]) >> 16 |
                            (km_add_bf16_rounding_bias(pair[1]) & 0xFFFF0000U);
    memcpy(p, &bits, sizeof bits);
}

KM_ALWAYS_INLINE float km_canonicalize_nan(float x) { return isnan(x) ? NAN : x; }

#endif
