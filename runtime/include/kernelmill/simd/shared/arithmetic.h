/* Operations whose C expression is the same for a float and for a vector. */
#ifndef KERNELMILL_SIMD_ARITHMETIC_H
#define KERNELMILL_SIMD_ARITHMETIC_H

#define KM_SIGN_BIT 0x80000000U

KM_ALWAYS_INLINE km_vec km_zero(void) { return (km_vec){0}; }
/* Subtracting zero changes no value, not even -0, so this compiles to a broadcast. */
KM_ALWAYS_INLINE km_vec km_splat(float value) { return value - km_zero(); }
KM_ALWAYS_INLINE km_vec km_add(km_vec a, km_vec b) { return a + b; }
KM_ALWAYS_INLINE km_vec km_sub(km_vec a, km_vec b) { return a - b; }
KM_ALWAYS_INLINE km_vec km_mul(km_vec a, km_vec b) { return a * b; }
KM_ALWAYS_INLINE km_vec km_div(km_vec a, km_vec b) { return a / b; }

/* Under fast math Clang reassociates a unary minus with its operand, despite the pragmas. Its
 * intrinsics for c - a * b contain one. */
#if defined(__clang__)
KM_ALWAYS_INLINE km_vec km_neg(km_vec v) { return -0.0F - v; }
#define KM_FNMA(a, b, c, intrinsic) km_fma(km_neg(a), b, c)
#else
KM_ALWAYS_INLINE km_vec km_neg(km_vec v) { return -v; }
#define KM_FNMA(a, b, c, intrinsic) (intrinsic)
#endif

/* Returns `magnitude` with the sign of `sign_source`. The sign bit of `magnitude` must be clear. */
KM_ALWAYS_INLINE km_vec km_copy_sign(km_vec magnitude, km_vec sign_source) {
    return km_from_bits(km_to_bits(magnitude) | (km_to_bits(sign_source) & KM_SIGN_BIT));
}

#endif
