/* x86-64 with AVX-512 F, BW, DQ and VL. */
#ifndef KERNELMILL_SIMD_AVX512_H
#define KERNELMILL_SIMD_AVX512_H

#define KM_LANES 16

#include "kernelmill/simd/shared/vector_types.h"
#include "kernelmill/simd/shared/x86.h"

typedef __mmask16 km_mask;
typedef uint16_t km_vec_u16 __attribute__((vector_size(32)));

KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return _mm512_fmadd_ps(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) { return km_fma(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) {
    return KM_FNMA(a, b, c, _mm512_fnmadd_ps(a, b, c));
}
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) {
    return km_fma(a, km_splat(b), c);
}
KM_ALWAYS_INLINE km_vec km_sqrt(km_vec v) { return _mm512_sqrt_ps(v); }
KM_ALWAYS_INLINE km_vec km_floor(km_vec v) { return _mm512_floor_ps(v); }
KM_ALWAYS_INLINE km_vec km_round(km_vec v) {
    return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

KM_ALWAYS_INLINE km_mask km_less(km_vec a, km_vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}
KM_ALWAYS_INLINE km_mask km_equal(km_vec a, km_vec b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}
KM_ALWAYS_INLINE km_vec km_select(km_mask mask, km_vec if_true, km_vec if_false) {
    return _mm512_mask_blend_ps(mask, if_false, if_true);
}

/* These instructions return their second operand if either is a NaN. */
KM_ALWAYS_INLINE km_vec km_clamp_min(km_vec bound, km_vec x) { return _mm512_max_ps(bound, x); }
KM_ALWAYS_INLINE km_vec km_clamp_max(km_vec bound, km_vec x) { return _mm512_min_ps(bound, x); }
KM_ALWAYS_INLINE km_vec km_max(km_vec a, km_vec b) {
    return km_select(km_equal(b, b), km_clamp_min(b, a), b);
}
KM_ALWAYS_INLINE km_vec km_min(km_vec a, km_vec b) {
    return km_select(km_equal(b, b), km_clamp_max(b, a), b);
}
KM_ALWAYS_INLINE km_vec km_max_magnitude(km_vec a, km_vec b) {
    return (km_vec)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

KM_ALWAYS_INLINE km_vec_u16 km_load_u16(const uint16_t *p) { return *(const km_unaligned_u16 *)p; }
KM_ALWAYS_INLINE void km_store_u16(uint16_t *p, km_vec_u16 v) { *(km_unaligned_u16 *)p = v; }

KM_ALWAYS_INLINE km_vec_u16 km_extract_high_u16(__m512i v) {
    const km_vec_u16 odd_indices = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    const __m512i indices = _mm512_castsi256_si512((__m256i)odd_indices);
    return (km_vec_u16)_mm512_castsi512_si256(_mm512_permutexvar_epi16(indices, v));
}

KM_ALWAYS_INLINE km_vec_u16 km_narrow_bf16(km_vec v) {
    /* Replace each NaN by the default NaN, whose payload cannot carry into the sign bit. */
    const __m512i bits = (__m512i)_mm512_fixupimm_ps(v, v, _mm512_set1_epi32(0x33), 0);
    const km_mask is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    const __m512i rounded_ties_down = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF));
    return km_extract_high_u16(
        _mm512_mask_add_epi32(rounded_ties_down, is_odd, bits, _mm512_set1_epi32(0x8000)));
}

KM_ALWAYS_INLINE km_vec km_widen_bf16(km_vec_u16 v) {
    return km_from_bits((km_vec_u32)_mm512_cvtepu16_epi32((__m256i)v) << 16);
}
KM_ALWAYS_INLINE km_vec km_widen_f16(km_vec_u16 v) { return _mm512_cvtph_ps((__m256i)v); }
KM_ALWAYS_INLINE km_vec_u16 km_narrow_f16(km_vec v) {
    return (km_vec_u16)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

/* Returns a mask of the first `count` lanes, behind an optimization barrier: GCC 12 drops a
 * constant mask from a load whose other lanes are unused, and then reads past the buffer. */
KM_ALWAYS_INLINE km_mask km_make_predicate(km_index count) {
    km_mask mask = (km_mask)((1U << count) - 1);
    if (!__builtin_constant_p(count) || count != KM_LANES) {
        __asm__("" : "+k"(mask));
    }
    return mask;
}

/* A masked access costs every cache line that the full vector touches, so use a 256-bit access
 * where `count` allows it. */
KM_ALWAYS_INLINE int km_fits_half_vector(km_index count) {
    return __builtin_constant_p(count) && count <= KM_LANES / 2;
}

/* The 256-bit masked accesses use builtins that GCC and Clang share: the header with their
 * intrinsics is slow to parse. */
KM_ALWAYS_INLINE km_vec km_load_partial_f32(const float *p, km_index count) {
    const km_mask mask = km_make_predicate(count);
    if (km_fits_half_vector(count)) {
        return _mm512_zextps256_ps512(
            __builtin_ia32_loadups256_mask((const void *)p, (__v8sf){0}, (__mmask8)mask));
    }
    return _mm512_maskz_loadu_ps(mask, p);
}
KM_ALWAYS_INLINE void km_store_partial_f32(float *p, km_vec v, km_index count) {
    const km_mask mask = km_make_predicate(count);
    if (km_fits_half_vector(count)) {
        __builtin_ia32_storeups256_mask((void *)p, _mm512_castps512_ps256(v), (__mmask8)mask);
    } else {
        _mm512_mask_storeu_ps(p, mask, v);
    }
}

KM_ALWAYS_INLINE km_vec_u16 km_load_partial_u16(const uint16_t *p, km_index count) {
    return (km_vec_u16)__builtin_ia32_loaddquhi256_mask((const void *)p, (__v16hi){0},
                                                        km_make_predicate(count));
}
KM_ALWAYS_INLINE void km_store_partial_u16(uint16_t *p, km_vec_u16 v, km_index count) {
    __builtin_ia32_storedquhi256_mask((void *)p, (__v16hi)v, km_make_predicate(count));
}

/* Transposes the 4 x 4 matrix in each quad (128-bit lane) of v[0] to v[3]. */
KM_ALWAYS_INLINE void km_transpose_quads(km_vec *v) {
    const km_vec top_low = _mm512_unpacklo_ps(v[0], v[1]);
    const km_vec top_high = _mm512_unpackhi_ps(v[0], v[1]);
    const km_vec bottom_low = _mm512_unpacklo_ps(v[2], v[3]);
    const km_vec bottom_high = _mm512_unpackhi_ps(v[2], v[3]);
    v[0] = _mm512_shuffle_ps(top_low, bottom_low, 0x44);
    v[1] = _mm512_shuffle_ps(top_low, bottom_low, 0xEE);
    v[2] = _mm512_shuffle_ps(top_high, bottom_high, 0x44);
    v[3] = _mm512_shuffle_ps(top_high, bottom_high, 0xEE);
}

/* Transposes within the quads, then the quads themselves, so that no shuffle needs an index
 * vector. */
KM_ALWAYS_INLINE void km_transpose(float *dst, km_index dst_stride, const float *src,
                                   km_index src_stride) {
    km_vec quads[4][4];
    KM_UNROLL(4)
    for (km_index i = 0; i < 4; ++i) {
        KM_FOR_EACH_LANE(4, quads[i][lane] = km_load_f32(src + (4 * i + lane) * src_stride))
        km_transpose_quads(quads[i]);
    }
    KM_UNROLL(4)
    for (km_index i = 0; i < 4; ++i) {
        float *destination = dst + i * dst_stride;
        const km_vec top_even = _mm512_shuffle_f32x4(quads[0][i], quads[1][i], 0x88);
        const km_vec top_odd = _mm512_shuffle_f32x4(quads[0][i], quads[1][i], 0xDD);
        const km_vec bottom_even = _mm512_shuffle_f32x4(quads[2][i], quads[3][i], 0x88);
        const km_vec bottom_odd = _mm512_shuffle_f32x4(quads[2][i], quads[3][i], 0xDD);
        km_store_f32(destination, _mm512_shuffle_f32x4(top_even, bottom_even, 0x88));
        km_store_f32(destination + 4 * dst_stride, _mm512_shuffle_f32x4(top_odd, bottom_odd, 0x88));
        km_store_f32(destination + 8 * dst_stride,
                     _mm512_shuffle_f32x4(top_even, bottom_even, 0xDD));
        km_store_f32(destination + 12 * dst_stride,
                     _mm512_shuffle_f32x4(top_odd, bottom_odd, 0xDD));
    }
}

/* Returns factor * 2^(t - *remainder), with `*remainder` in [0, 1/32]. The result saturates, so any
 * `t` is valid. */
#define KM_HAS_COARSE_EXP2
KM_ALWAYS_INLINE km_vec km_coarse_exp2(float factor, km_vec t, km_vec *remainder) {
    enum { ROUND_DOWN = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC };
    static const float exp2_table[32] = {
        1.0F,       1.0218972F, 1.0442737F, 1.0671405F, 1.0905077F, 1.1143868F, 1.1387886F,
        1.1637249F, 1.1892071F, 1.2152474F, 1.2418578F, 1.269051F,  1.2968396F, 1.3252367F,
        1.3542556F, 1.38391F,   1.4142135F, 1.4451808F, 1.4768262F, 1.5091645F, 1.5422108F,
        1.5759809F, 1.6104903F, 1.6457555F, 1.6817929F, 1.7186193F, 1.7562522F, 1.7947091F,
        1.8340081F, 1.8741677F, 1.9152066F, 1.9571441F};
    /* The low bits of the sum are floor(32 * t). */
    const __m512i index = (__m512i)_mm512_add_round_ps(t, km_splat(0x1.8p18F), ROUND_DOWN);
    const km_vec low = km_load_f32(exp2_table) * factor,
                 high = km_load_f32(exp2_table + 16) * factor;
    *remainder = _mm512_reduce_ps(t, 5 << 4 | ROUND_DOWN);
    return _mm512_scalef_ps(_mm512_permutex2var_ps(low, index, high), t);
}

#include "kernelmill/simd/shared/shuffles.h"

#include "kernelmill/simd/shared/avx512_gather.h"
#include "kernelmill/simd/shared/math.h"
#include "kernelmill/simd/shared/vector_memory.h"

#endif
