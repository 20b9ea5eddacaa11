/* x86-64 with AVX2, FMA and F16C. */
#ifndef KERNELMILL_SIMD_AVX2_H
#define KERNELMILL_SIMD_AVX2_H

#define KM_LANES 8

#include "kernelmill/simd/shared/vector_types.h"
#include "kernelmill/simd/shared/x86.h"

typedef km_vec km_mask;
typedef uint16_t km_vec_u16 __attribute__((vector_size(16)));

KM_ALWAYS_INLINE km_vec km_fma(km_vec a, km_vec b, km_vec c) { return _mm256_fmadd_ps(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fma_exact(km_vec a, km_vec b, km_vec c) { return km_fma(a, b, c); }
KM_ALWAYS_INLINE km_vec km_fnma(km_vec a, km_vec b, km_vec c) {
    return KM_FNMA(a, b, c, _mm256_fnmadd_ps(a, b, c));
}
KM_ALWAYS_INLINE km_vec km_fma_scalar(km_vec a, float b, km_vec c) {
    return km_fma(a, km_splat(b), c);
}
KM_ALWAYS_INLINE km_vec km_sqrt(km_vec v) { return _mm256_sqrt_ps(v); }
KM_ALWAYS_INLINE km_vec km_floor(km_vec v) { return _mm256_floor_ps(v); }
KM_ALWAYS_INLINE km_vec km_round(km_vec v) {
    return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

/* Written with C operators, so that the compiler recognizes a mask and selects against zero with
 * one AND. */
KM_ALWAYS_INLINE km_mask km_less(km_vec a, km_vec b) { return (km_mask)(a < b); }
KM_ALWAYS_INLINE km_mask km_equal(km_vec a, km_vec b) { return (km_mask)(a == b); }
KM_ALWAYS_INLINE km_vec km_select(km_mask mask, km_vec if_true, km_vec if_false) {
    return _mm256_blendv_ps(if_false, if_true, mask);
}

/* Returns `v`, with all bits set (a NaN) in each lane where `source` is a NaN. */
KM_ALWAYS_INLINE km_vec km_propagate_nan(km_vec v, km_vec source) {
    return _mm256_or_ps(v, _mm256_cmp_ps(source, source, _CMP_UNORD_Q));
}

/* These instructions return their second operand if either is a NaN. */
KM_ALWAYS_INLINE km_vec km_clamp_min(km_vec bound, km_vec x) { return _mm256_max_ps(bound, x); }
KM_ALWAYS_INLINE km_vec km_clamp_max(km_vec bound, km_vec x) { return _mm256_min_ps(bound, x); }
KM_ALWAYS_INLINE km_vec km_max(km_vec a, km_vec b) {
    return km_propagate_nan(km_clamp_min(b, a), b);
}
KM_ALWAYS_INLINE km_vec km_min(km_vec a, km_vec b) {
    return km_propagate_nan(km_clamp_max(b, a), b);
}
KM_ALWAYS_INLINE km_vec km_max_magnitude(km_vec a, km_vec b) {
    return (km_vec)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

KM_ALWAYS_INLINE float km_reduce_add(km_vec v) {
    __m128 sum = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    sum += _mm_movehl_ps(sum, sum);
    return sum[0] + sum[1];
}

KM_ALWAYS_INLINE float km_reduce_max(km_vec v) {
    v = km_max(v, _mm256_permute2f128_ps(v, v, 1));
    v = km_max(v, _mm256_permute_ps(v, _MM_SHUFFLE(1, 0, 3, 2)));
    return km_max(v, _mm256_permute_ps(v, _MM_SHUFFLE(2, 3, 0, 1)))[0];
}

KM_ALWAYS_INLINE km_vec km_widen_f16(km_vec_u16 v) { return _mm256_cvtph_ps((__m128i)v); }
KM_ALWAYS_INLINE km_vec_u16 km_narrow_f16(km_vec v) {
    return (km_vec_u16)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

/* With `v` in memory, this is a broadcast load and one shuffle within 128-bit halves. */
KM_ALWAYS_INLINE km_vec km_widen_bf16(km_vec_u16 v) {
    const km_vec_u32 byte_indices = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                     0x09088080, 0x0B0A8080, 0x0D0C8080, 0x0F0E8080};
    return (km_vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)v),
                                       (__m256i)byte_indices);
}

KM_ALWAYS_INLINE km_vec_u16 km_narrow_bf16(km_vec v) {
    const km_vec_u32 byte_indices = {0x07060302, 0x0F0E0B0A, 0, 0, 0x07060302, 0x0F0E0B0A, 0, 0};
    const km_vec_u32 bits = km_to_bits(v);
    const km_vec rounded = km_propagate_nan(km_from_bits(bits + 0x7FFF + ((bits >> 16) & 1)), v);
    const __m256i packed = _mm256_shuffle_epi8((__m256i)rounded, (__m256i)byte_indices);
    return (km_vec_u16)_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08));
}

/* Shuffles across the 128-bit halves are slow, so a strided convolution accumulates in a permuted
 * lane order and restores it once. */
#define KM_HAS_DEINTERLEAVE
KM_ALWAYS_INLINE km_vec km_deinterleave(km_vec a, km_vec b, int is_odd) {
    return is_odd ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
}
KM_ALWAYS_INLINE km_vec km_load_deinterleaved(const float *p) {
    return km_deinterleave(km_load_f32(p), km_load_f32(p + KM_LANES), 0);
}
KM_ALWAYS_INLINE km_vec km_restore_lane_order(km_vec v) {
    return (km_vec)_mm256_permute4x64_pd((__m256d)v, 0xD8);
}

KM_ALWAYS_INLINE km_vec_u16 km_load_u16(const uint16_t *p) { return *(const km_unaligned_u16 *)p; }
KM_ALWAYS_INLINE void km_store_u16(uint16_t *p, km_vec_u16 v) { *(km_unaligned_u16 *)p = v; }

KM_ALWAYS_INLINE km_vec km_load_partial_f32(const float *p, km_index count) {
    if (__builtin_constant_p(count) && count == KM_LANES) {
        return km_load_f32(p);
    }
    return _mm256_maskload_ps(p, (__m256i)km_make_lane_mask(count));
}

KM_ALWAYS_INLINE km_vec_u16 km_load_partial_u16(const uint16_t *p, km_index count) {
    if (count == KM_LANES) {
        return km_load_u16(p);
    }
    const __m128i pair_mask = _mm256_castsi256_si128((__m256i)km_make_lane_mask(count >> 1));
    km_vec_u16 v = (km_vec_u16)_mm_maskload_epi32((const int *)(const void *)p, pair_mask);
    if (count & 1) {
        const km_vec_u16 lane_indices = {0, 1, 2, 3, 4, 5, 6, 7};
        v |= (km_vec_u16)(lane_indices == (uint16_t)(count - 1)) & p[count - 1];
    }
    return v;
}

/* Stores the first `byte_count` bytes of `v`; `byte_count` is even and below 16. AMD's masked
 * stores are far slower. */
KM_ALWAYS_INLINE void km_store_partial_bytes(char *p, __m128i v, km_index byte_count) {
    uint64_t word = (uint64_t)v[0];
    if (byte_count & 8) {
        __builtin_memcpy(p, &word, 8);
        word = (uint64_t)v[1];
        p += 8;
    }
    if (byte_count & 4) {
        __builtin_memcpy(p, &word, 4);
        word >>= 32;
        p += 4;
    }
    if (byte_count & 2) {
        __builtin_memcpy(p, &word, 2);
    }
}

KM_ALWAYS_INLINE void km_store_partial_f32(float *p, km_vec v, km_index count) {
    if (count == KM_LANES) {
        km_store_f32(p, v);
        return;
    }
    __m128 half = _mm256_castps256_ps128(v);
    if (count & 4) {
        _mm_storeu_ps(p, half);
        half = _mm256_extractf128_ps(v, 1);
        p += 4;
    }
    km_store_partial_bytes((char *)p, (__m128i)half, (count & 3) * 4);
}

KM_ALWAYS_INLINE void km_store_partial_u16(uint16_t *p, km_vec_u16 v, km_index count) {
    if (count == KM_LANES) {
        km_store_u16(p, v);
    } else {
        km_store_partial_bytes((char *)p, (__m128i)v, count * 2);
    }
}

/* Loads four floats at `p` and four at p + 4 * stride, so that the transpose needs no shuffle
 * across 128-bit halves. */
KM_ALWAYS_INLINE km_vec km_load_quads(const float *p, km_index stride) {
    const km_vec low_half = _mm256_castps128_ps256(_mm_loadu_ps(p));
    return _mm256_insertf128_ps(low_half, _mm_loadu_ps(p + 4 * stride), 1);
}

KM_ALWAYS_INLINE void km_transpose(float *dst, km_index dst_stride, const float *src,
                                   km_index src_stride) {
    KM_UNROLL(2)
    for (km_index column = 0; column < 8; column += 4) {
        const float *source = src + column;
        float *destination = dst + column * dst_stride;
        const km_vec a = km_load_quads(source, src_stride);
        const km_vec b = km_load_quads(source + src_stride, src_stride);
        const km_vec c = km_load_quads(source + 2 * src_stride, src_stride);
        const km_vec d = km_load_quads(source + 3 * src_stride, src_stride);
        const km_vec ab_low = _mm256_unpacklo_ps(a, b), ab_high = _mm256_unpackhi_ps(a, b);
        const km_vec cd_low = _mm256_unpacklo_ps(c, d), cd_high = _mm256_unpackhi_ps(c, d);
        km_store_f32(destination, _mm256_shuffle_ps(ab_low, cd_low, 0x44));
        km_store_f32(destination + dst_stride, _mm256_shuffle_ps(ab_low, cd_low, 0xEE));
        km_store_f32(destination + 2 * dst_stride, _mm256_shuffle_ps(ab_high, cd_high, 0x44));
        km_store_f32(destination + 3 * dst_stride, _mm256_shuffle_ps(ab_high, cd_high, 0xEE));
    }
}

#include "kernelmill/simd/shared/avx2_gather.h"
#include "kernelmill/simd/shared/math.h"
#include "kernelmill/simd/shared/vector_memory.h"

#endif
