/* Gathers built from masked broadcast loads, which beat the gather instructions of some processors
 * by half. */
#ifndef KERNELMILL_SIMD_AVX512_GATHER_H
#define KERNELMILL_SIMD_AVX512_GATHER_H

/* Broadcasts the `load_bytes` (4 or 8) at element `*indices` of `p`, an array with elements of
 * `element_bytes`. */
KM_ALWAYS_INLINE __m512i km_broadcast_element(const void *p, size_t element_bytes,
                                              const uint32_t *indices, size_t load_bytes) {
    int32_t word;
    int64_t pair;
    __builtin_memcpy(load_bytes == 4 ? (void *)&word : &pair,
                     (const char *)p + *indices * element_bytes, load_bytes);
    return load_bytes == 4 ? _mm512_set1_epi32(word) : _mm512_set1_epi64(pair);
}

KM_ALWAYS_INLINE __m512i km_blend_elements(__m512i a, __m512i b, km_mask select_b,
                                           size_t load_bytes) {
    return load_bytes == 4 ? _mm512_mask_mov_epi32(a, select_b, b)
                           : _mm512_mask_mov_epi64(a, (__mmask8)select_b, b);
}

KM_ALWAYS_INLINE __m512i km_gather_2_elements(const void *p, size_t element_bytes,
                                              const uint32_t *indices, size_t load_bytes) {
    return km_blend_elements(km_broadcast_element(p, element_bytes, indices, load_bytes),
                             km_broadcast_element(p, element_bytes, indices + 1, load_bytes),
                             0xAAAA, load_bytes);
}

KM_ALWAYS_INLINE __m512i km_gather_4_elements(const void *p, size_t element_bytes,
                                              const uint32_t *indices, size_t load_bytes) {
    const __m512i low = km_gather_2_elements(p, element_bytes, indices, load_bytes);
    return km_blend_elements(low, km_gather_2_elements(p, element_bytes, indices + 2, load_bytes),
                             0xCCCC, load_bytes);
}

KM_ALWAYS_INLINE __m512i km_gather_8_elements(const void *p, size_t element_bytes,
                                              const uint32_t *indices, size_t load_bytes) {
    const __m512i low = km_gather_4_elements(p, element_bytes, indices, load_bytes);
    return km_blend_elements(low, km_gather_4_elements(p, element_bytes, indices + 4, load_bytes),
                             0xF0F0, load_bytes);
}

KM_ALWAYS_INLINE __m512i km_gather_words(const void *p, size_t element_bytes,
                                         const uint32_t *indices) {
    return km_blend_elements(km_gather_8_elements(p, element_bytes, indices, 4),
                             km_gather_8_elements(p, element_bytes, indices + 8, 4), 0xFF00, 4);
}

KM_ALWAYS_INLINE km_vec km_gather_f32(const float *p, const uint32_t *indices) {
    return (km_vec)km_gather_words(p, sizeof *p, indices);
}

#define KM_HAS_GATHER_SMALL_TABLE
KM_ALWAYS_INLINE km_vec km_gather_small_table(const float *p, km_index vector_count,
                                              const uint32_t *indices) {
    const __m512i index = (__m512i)km_load_u32(indices);
    km_vec v = km_zero();
    KM_UNROLL(8)
    for (km_index i = 0; i < vector_count; i += 2) {
        const float *table = p + i * KM_LANES;
        const km_vec low = km_load_f32(table);
        const km_vec gathered =
            i + 1 < vector_count ? _mm512_permutex2var_ps(low, index, km_load_f32(table + KM_LANES))
                                 : _mm512_permutexvar_ps(index, low);
        const __m512i first_index = _mm512_set1_epi32((int)i * KM_LANES);
        v = i ? km_select(_mm512_cmpge_epi32_mask(index, first_index), gathered, v) : gathered;
    }
    return v;
}

KM_ALWAYS_INLINE void km_gather_pairs_f32(const float *p, const uint32_t *indices, km_vec *first,
                                          km_vec *second) {
    const km_vec a = (km_vec)km_gather_8_elements(p, sizeof *p, indices, 8);
    const km_vec b = (km_vec)km_gather_8_elements(p, sizeof *p, indices + 8, 8);
    *first = KM_SHUFFLE(a, b, KM_DEINTERLEAVE, 0);
    *second = KM_SHUFFLE(a, b, KM_DEINTERLEAVE, 1);
}

/* Concatenates the four floats at p + indices[i], for i = 0, 4, 8 and 12. */
KM_ALWAYS_INLINE km_vec km_gather_4_quads(const float *p, const uint32_t *indices) {
    km_vec v = _mm512_broadcast_f32x4(_mm_loadu_ps(p + indices[0]));
    v = _mm512_mask_broadcast_f32x4(v, 0x00F0, _mm_loadu_ps(p + indices[4]));
    v = _mm512_mask_broadcast_f32x4(v, 0x0F00, _mm_loadu_ps(p + indices[8]));
    return _mm512_mask_broadcast_f32x4(v, 0xF000, _mm_loadu_ps(p + indices[12]));
}

#define KM_HAS_GATHER_QUADS
KM_ALWAYS_INLINE void km_gather_quads_f32(const float *p, const uint32_t *indices, km_vec *first,
                                          km_vec *second, km_vec *third, km_vec *fourth) {
    km_vec quads[4] = {km_gather_4_quads(p, indices), km_gather_4_quads(p, indices + 1),
                       km_gather_4_quads(p, indices + 2), km_gather_4_quads(p, indices + 3)};
    km_transpose_quads(quads);
    *first = quads[0], *second = quads[1], *third = quads[2], *fourth = quads[3];
}

KM_ALWAYS_INLINE void km_gather_pairs_u16(const uint16_t *p, const uint32_t *indices,
                                          km_vec_u16 *first, km_vec_u16 *second) {
    const __m512i pairs = km_gather_words(p, sizeof *p, indices);
    *first = (km_vec_u16)_mm512_cvtepi32_epi16(pairs);
    *second = km_extract_high_u16(pairs);
}

#endif
