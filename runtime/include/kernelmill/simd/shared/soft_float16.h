/* f16 and bf16 conversions in integer arithmetic. Each 16-bit value is in the low half of a 32-bit
 * lane. */
#ifndef KERNELMILL_SIMD_SOFT_FLOAT16_H
#define KERNELMILL_SIMD_SOFT_FLOAT16_H

KM_ALWAYS_INLINE km_vec km_from_bf16_bits(km_vec_u32 bits) { return km_from_bits(bits << 16); }

/* Replaces each NaN by the default NaN first: rounding could carry a payload into the sign bit. */
KM_ALWAYS_INLINE km_vec_u32 km_to_bf16_bits(km_vec v) {
    const km_vec_u32 bits = km_to_bits(km_select(km_equal(v, v), v, km_splat(NAN)));
    return (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

/* The difference between the exponent biases of f32 and f16, in f32's exponent field. */
#define KM_F16_REBIAS ((uint32_t)112 << 23)

KM_ALWAYS_INLINE km_vec km_from_f16_bits(km_vec_u32 bits) {
    const km_vec_u32 magnitude = ((bits & 0x7FFFU) << 13) + KM_F16_REBIAS;
    const km_vec normal = km_from_bits(magnitude);
    const km_vec denormal = normal + normal - 0x1p-14F;
    const km_vec non_finite = km_from_bits(magnitude + KM_F16_REBIAS);
    const km_vec finite = km_select(km_less(normal, km_splat(0x1p-14F)), denormal, normal);
    return km_copy_sign(km_select(km_less(normal, km_splat(0x1p16F)), finite, non_finite),
                        km_from_bits(bits << 16));
}

KM_ALWAYS_INLINE km_vec_u32 km_to_f16_bits(km_vec v) {
    const km_vec magnitude = km_clamp_max(km_splat(0x1p16F), km_abs(v));
    const km_vec_u32 bits = km_to_bits(magnitude);
    const km_vec_u32 normal = (bits - KM_F16_REBIAS + 0xFFFU + ((bits >> 13) & 1U)) >> 13;
    /* The ulp of this sum equals the smallest f16 denormal. */
    const km_vec denormal = magnitude + 0.5F;
    const km_mask is_denormal = km_less(magnitude, km_splat(0x1p-14F));
    const km_vec number = km_select(is_denormal, denormal, km_from_bits(normal));
    const km_vec nan = km_from_bits(normal | 0x7E00U);
    const km_vec_u32 sign = (km_to_bits(v) & KM_SIGN_BIT) >> 16;
    return sign | (km_to_bits(km_select(km_equal(v, v), number, nan)) & 0x7FFFU);
}

#endif
