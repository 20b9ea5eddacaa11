/* Gathers built from broadcast loads and blends, which are faster than AVX2's gather and insert
 * instructions. */
#ifndef KERNELMILL_SIMD_AVX2_GATHER_H
#define KERNELMILL_SIMD_AVX2_GATHER_H

KM_ALWAYS_INLINE km_vec km_gather_2_floats(const float *p, const uint32_t *indices) {
    return _mm256_blend_ps(km_splat(p[indices[0]]), km_splat(p[indices[1]]), 0xAA);
}

KM_ALWAYS_INLINE km_vec km_gather_4_floats(const float *p, const uint32_t *indices) {
    return _mm256_blend_ps(km_gather_2_floats(p, indices), km_gather_2_floats(p, indices + 2),
                           0xCC);
}

KM_ALWAYS_INLINE km_vec km_gather_f32(const float *p, const uint32_t *indices) {
    return _mm256_blend_ps(km_gather_4_floats(p, indices), km_gather_4_floats(p, indices + 4),
                           0xF0);
}

#define KM_HAS_GATHER_SMALL_TABLE
KM_ALWAYS_INLINE km_vec km_gather_small_table(const float *p, km_index vector_count,
                                              const uint32_t *indices) {
    const km_vec_i32 index = (km_vec_i32)km_load_u32(indices);
    km_vec v = km_zero();
    KM_UNROLL(4)
    for (km_index i = 0; i < vector_count; ++i) {
        const km_vec table = km_load_f32(p + i * KM_LANES);
        const km_vec gathered = _mm256_permutevar8x32_ps(table, (__m256i)index);
        v = i ? km_select((km_mask)(index < (int32_t)i * KM_LANES), v, gathered) : gathered;
    }
    return v;
}

KM_ALWAYS_INLINE __m256d km_broadcast_f32_pair(const float *p) {
    double pair;
    __builtin_memcpy(&pair, p, sizeof pair);
    return _mm256_set1_pd(pair);
}

KM_ALWAYS_INLINE km_vec km_gather_4_f32_pairs(const float *p, const uint32_t *indices) {
    const __m256d low = _mm256_blend_pd(km_broadcast_f32_pair(p + indices[0]),
                                        km_broadcast_f32_pair(p + indices[1]), 0xA);
    const __m256d high = _mm256_blend_pd(km_broadcast_f32_pair(p + indices[4]),
                                         km_broadcast_f32_pair(p + indices[5]), 0xA);
    return (km_vec)_mm256_blend_pd(low, high, 0xC);
}

KM_ALWAYS_INLINE void km_gather_pairs_f32(const float *p, const uint32_t *indices, km_vec *first,
                                          km_vec *second) {
    const km_vec a = km_gather_4_f32_pairs(p, indices), b = km_gather_4_f32_pairs(p, indices + 2);
    *first = _mm256_shuffle_ps(a, b, 0x88);
    *second = _mm256_shuffle_ps(a, b, 0xDD);
}

KM_ALWAYS_INLINE km_vec km_broadcast_u16_pair(const uint16_t *p) {
    float pair;
    __builtin_memcpy(&pair, p, sizeof pair);
    return _mm256_set1_ps(pair);
}

KM_ALWAYS_INLINE km_vec km_gather_2_u16_pairs(const uint16_t *p, const uint32_t *indices) {
    return _mm256_blend_ps(km_broadcast_u16_pair(p + indices[0]),
                           km_broadcast_u16_pair(p + indices[1]), 0xAA);
}

KM_ALWAYS_INLINE km_vec km_gather_4_u16_pairs(const uint16_t *p, const uint32_t *indices) {
    return _mm256_blend_ps(km_gather_2_u16_pairs(p, indices), km_gather_2_u16_pairs(p, indices + 2),
                           0xCC);
}

KM_ALWAYS_INLINE void km_gather_pairs_u16(const uint16_t *p, const uint32_t *indices,
                                          km_vec_u16 *first, km_vec_u16 *second) {
    const km_vec_u32 byte_indices = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A,
                                     0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
    const km_vec pairs = _mm256_blend_ps(km_gather_4_u16_pairs(p, indices),
                                         km_gather_4_u16_pairs(p, indices + 4), 0xF0);
    const __m256i deinterleaved =
        _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)pairs, (__m256i)byte_indices), 0xD8);
    *first = (km_vec_u16)_mm256_castsi256_si128(deinterleaved);
    *second = (km_vec_u16)_mm256_extracti128_si256(deinterleaved, 1);
}

#endif
