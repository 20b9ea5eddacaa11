/* Elementary functions for every ISA. Each propagates NaN and accepts infinities. The polynomials
 * are minimax fits of the relative error. */
#ifndef KERNELMILL_SIMD_MATH_H
#define KERNELMILL_SIMD_MATH_H

#define KM_LOG2_E 1.44269504F
/* ln 2 as high + low (Cody-Waite). The high term has few bits, so its product with an exponent is
 * exact. */
#define KM_LN2_HIGH 0.693359375F
#define KM_LN2_LOW (-2.12194440e-4F)
/* 1.5 * 2^23. Adding it rounds to an integer, which is then in the low mantissa bits of the sum. */
#define KM_MAGIC_BIAS 12582912.0F
#define KM_EXPONENT_BIAS 127.0F

KM_ALWAYS_INLINE km_vec km_horner(km_vec sum, km_vec x, float coefficient) {
    return km_fma(sum, x, km_splat(coefficient));
}

KM_ALWAYS_INLINE km_vec km_clamp_f32(float low, km_vec x, float high) {
    return km_clamp_max(km_splat(high), km_clamp_min(km_splat(low), x));
}

/* Returns the power of two whose biased exponent is in the low bits of `rounded`. */
KM_ALWAYS_INLINE km_vec km_make_power_of_two(km_vec rounded) {
    return km_from_bits(km_to_bits(rounded) << 23);
}

/* Splits x into n * ln 2 + r. Returns r, and sets `*half_scale` to 2^(n-1), which is finite even
 * where 2^n overflows. */
KM_ALWAYS_INLINE km_vec km_reduce_exp_argument(km_vec x, km_vec *half_scale) {
    const km_vec magic_bias = km_splat(KM_MAGIC_BIAS + KM_EXPONENT_BIAS - 1);
    const km_vec rounded = km_fma(x, km_splat(KM_LOG2_E), magic_bias);
    const km_vec n = rounded - magic_bias;
    *half_scale = km_make_power_of_two(rounded);
    return km_fnma(n, km_splat(KM_LN2_LOW), km_fnma(n, km_splat(KM_LN2_HIGH), x));
}

/* Flushes results below 2e-38 to zero: denormals would slow down later operations, as in a masked
 * softmax. */
KM_ALWAYS_INLINE km_vec km_exp(km_vec x) {
    km_vec half_scale;
    const km_vec r = km_reduce_exp_argument(km_clamp_f32(-87.5F, x, 89.0F), &half_scale);
    km_vec doubled_sum = km_horner(km_splat(0.0165806578F), r, 0.0837959278F);
    doubled_sum = km_horner(doubled_sum, r, 0.333352725F);
    doubled_sum = km_horner(doubled_sum, r, 0.999982986F);
    doubled_sum = km_horner(doubled_sum, r, 1.99999941F);
    return km_horner(doubled_sum, r, 2.0F) * half_scale;
}

/* Returns (e^x - 1) / 2, for x in [-87, 89]. */
KM_ALWAYS_INLINE km_vec km_half_expm1(km_vec x) {
    km_vec half_scale;
    const km_vec r = km_reduce_exp_argument(x, &half_scale);
    km_vec sum = km_horner(km_splat(0.00138825345F), r, 0.00836651881F);
    sum = km_horner(sum, r, 0.0416671997F);
    sum = km_horner(sum, r, 0.166665436F);
    sum = km_horner(sum, r, 0.5F);
    return km_fma(km_horner(sum, r, 1.0F) * r, half_scale, half_scale - 0.5F);
}

KM_ALWAYS_INLINE km_vec km_expm1(km_vec x) {
    return km_half_expm1(km_clamp_f32(-20.0F, x, 89.0F)) * 2.0F;
}

KM_ALWAYS_INLINE km_vec km_tanh(km_vec x) {
    const km_vec half = km_half_expm1(km_clamp_f32(-20.0F, x + x, 20.0F));
    return half / (half + 1.0F);
}

/* Sigmoid and SiLU divide by 1 + e^-x. Both the dividend and the divisor are scaled by this factor,
 * so that the divisor overflows only where SiLU is denormal, and so that x times the factor is the
 * base-2 exponent divided by 32. */
#define KM_LOGISTIC_SCALE (-KM_LOG2_E / 32)

/* KM_LOGISTIC_SCALE * (1 + e^-x) */
KM_ALWAYS_INLINE km_vec km_compute_logistic_divisor(km_vec x) {
#if defined(KM_HAS_COARSE_EXP2)
    km_vec f;
    const km_vec power = km_coarse_exp2(KM_LOGISTIC_SCALE, x * -KM_LOG2_E, &f);
    const km_vec sum = km_horner(km_horner(km_splat(0.242655152F), f, 0.693123664F), f, 1.0F);
    return km_horner(sum, power, KM_LOGISTIC_SCALE);
#else
    const km_vec magic_bias = km_splat((KM_MAGIC_BIAS + KM_EXPONENT_BIAS - 5) / 32);
    const km_vec exponent = km_clamp_f32(-64.0F / 32, x * KM_LOGISTIC_SCALE, 133.0F / 32);
    const km_vec rounded = exponent + magic_bias;
    const km_vec f = exponent - (rounded - magic_bias);
    /* -log2(e) * 2^(32 f) */
    km_vec sum = km_splat(-KM_LOG2_E * 0.00132647499F * 0x1p25F);
    sum = km_horner(sum, f, -KM_LOG2_E * 0.00967152063F * 0x1p20F);
    sum = km_horner(sum, f, -KM_LOG2_E * 0.0555073376F * 0x1p15F);
    sum = km_horner(sum, f, -KM_LOG2_E * 0.24022242F * 0x1p10F);
    sum = km_horner(sum, f, -KM_LOG2_E * 0.693146978F * 0x1p5F);
    sum = km_horner(sum, f, -KM_LOG2_E);
    return km_horner(sum, km_make_power_of_two(rounded), KM_LOGISTIC_SCALE);
#endif
}

KM_ALWAYS_INLINE km_vec km_sigmoid(km_vec x) {
    return KM_LOGISTIC_SCALE / km_compute_logistic_divisor(x);
}
KM_ALWAYS_INLINE km_vec km_silu(km_vec x) {
    return x * KM_LOGISTIC_SCALE / km_compute_logistic_divisor(x);
}

/* sigmoid(km_normal_logit(x)) is the standard normal CDF, to within 3e-8. */
KM_ALWAYS_INLINE km_vec km_normal_logit(km_vec x) {
    const km_vec square = x * x;
    km_vec sum = km_horner(km_splat(3.51234131e-09F), square, -2.64526676e-07F);
    sum = km_horner(sum, square, 7.92948867e-06F);
    sum = km_horner(sum, square, -0.000110612389F);
    sum = km_horner(sum, square, -6.51899536e-05F);
    sum = km_horner(sum, square, 0.0726661682F);
    return km_horner(sum, square, 1.59576988F) * x;
}

/* erf = 1 - e^(ln erfc), with a polynomial approximation of ln erfc. */
KM_ALWAYS_INLINE km_vec km_erf(km_vec x) {
    const km_vec a = km_clamp_max(km_splat(4.0F), km_abs(x));
    km_vec sum = km_horner(km_splat(-2.78330915e-05F), a, 0.000297078976F);
    sum = km_horner(sum, a, -0.00104487179F);
    sum = km_horner(sum, a, -0.000448413816F);
    sum = km_horner(sum, a, 0.019461515F);
    sum = km_horner(sum, a, -0.102850967F);
    sum = km_horner(sum, a, -0.636613079F);
    sum = km_horner(sum, a, -1.12837926F);
    return km_copy_sign(km_abs(km_half_expm1(sum * a) * 2.0F), x);
}

KM_ALWAYS_INLINE km_vec km_log(km_vec x) {
    const uint32_t sqrt_half = 0x3F3504F3U, one = 0x3F800000U;
    const km_mask is_denormal = km_less(x, km_splat(0x1p-126F));
    /* x = m * 2^n, with m between sqrt(1/2) and sqrt(2). */
    const km_vec_u32 bits = km_to_bits(km_select(is_denormal, x * 0x1p23F, x)) + (one - sqrt_half);
    const km_vec m = km_from_bits((bits & 0x007FFFFFU) + sqrt_half);
    const km_vec bias = km_splat(KM_MAGIC_BIAS + KM_EXPONENT_BIAS);
    const km_vec n = km_from_bits((bits >> 23) | km_to_bits(km_splat(KM_MAGIC_BIAS))) -
                     km_select(is_denormal, bias + 23.0F, bias);
    /* ln m = 2 atanh s */
    const km_vec s = (m - 1.0F) / (m + 1.0F);
    const km_vec square = s * s;
    km_vec sum = km_horner(km_splat(2.0F / 9), square, 2.0F / 7);
    sum = km_horner(sum, square, 2.0F / 5);
    sum = km_horner(sum, square, 2.0F / 3);
    sum = km_horner(sum, square, 2.0F);
    km_vec y = km_fma(n, km_splat(KM_LN2_HIGH), km_fma(sum, s, n * KM_LN2_LOW));
    y = km_select(km_less(x, km_splat(INFINITY)), y, x);
    y = km_select(km_less(x, km_zero()), km_splat(NAN), y);
    return km_select(km_equal(x, km_zero()), km_splat(-INFINITY), y);
}

KM_ALWAYS_INLINE km_vec km_log1p(km_vec x) {
    const km_vec sum = x + 1.0F;
    /* First-order correction for the rounding error of `sum`. It is NaN where the logarithm is
     * infinite. */
    const km_vec correction = (x - (sum - 1.0F)) / sum;
    return km_log(sum) + km_select(km_equal(correction, correction), correction, km_zero());
}

/* log1p for x in [0, 1], which needs no range reduction: 2 atanh s. */
KM_ALWAYS_INLINE km_vec km_log1p_of_fraction(km_vec x) {
    const km_vec s = x / (x + 2.0F);
    const km_vec square = s * s;
    km_vec sum = km_horner(km_splat(2.0F / 13), square, 2.0F / 11);
    sum = km_horner(sum, square, 2.0F / 9);
    sum = km_horner(sum, square, 2.0F / 7);
    sum = km_horner(sum, square, 2.0F / 5);
    sum = km_horner(sum, square, 2.0F / 3);
    return km_horner(sum, square, 2.0F) * s;
}

/* Applies a scalar libm `function` to each lane: the fallback for rare and hard cases. */
KM_ALWAYS_INLINE km_vec km_map_lanes(float (*function)(float), km_vec x) {
    float lanes[KM_LANES];
    km_store_f32(lanes, x);
    for (int lane = 0; lane < KM_LANES; ++lane) {
        lanes[lane] = function(lanes[lane]);
    }
    return km_load_f32(lanes);
}

KM_ALWAYS_INLINE km_vec km_pow(km_vec base, km_vec exponent) {
    float bases[KM_LANES], exponents[KM_LANES];
    km_store_f32(bases, base);
    km_store_f32(exponents, exponent);
    for (int lane = 0; lane < KM_LANES; ++lane) {
        bases[lane] = powf(bases[lane], exponents[lane]);
    }
    return km_load_f32(bases);
}

/* Returns sin(x + phase * pi). Lanes with |x| < `reduction_limit` use a three-term Cody-Waite
 * reduction; the others call `fallback`. */
KM_ALWAYS_INLINE km_vec km_sin_with_phase(km_vec x, float phase, float (*fallback)(float)) {
    const float reduction_limit = 4096.0F;
    const km_vec rounded = km_horner(x, km_splat(0.318309886F), phase) + KM_MAGIC_BIAS;
    const km_vec n = rounded - KM_MAGIC_BIAS - phase;
    km_vec r = km_fnma(n, km_splat(3.140625F), x);
    r = km_fnma(n, km_splat(9.67502593994140625e-4F), r);
    r = km_fnma(n, km_splat(1.509957990978376432e-7F), r);
    const km_vec square = r * r;
    km_vec sum = km_horner(km_splat(2.60401704e-06F), square, -0.000198088446F);
    sum = km_horner(sum, square, 0.00833305651F);
    sum = km_horner(sum, square, -0.166666592F);
    const km_vec_u32 sign_flip = km_to_bits(rounded) << 31;
    const km_vec y = km_from_bits(km_to_bits(km_fma(sum * square, r, r)) ^ sign_flip);
    if (km_reduce_max(km_abs(x)) < reduction_limit) {
        return y;
    }
    return km_select(km_less(km_abs(x), km_splat(reduction_limit)), y, km_map_lanes(fallback, x));
}

KM_ALWAYS_INLINE km_vec km_sin(km_vec x) { return km_sin_with_phase(x, 0.0F, sinf); }
KM_ALWAYS_INLINE km_vec km_cos(km_vec x) { return km_sin_with_phase(x, 0.5F, cosf); }

#endif
