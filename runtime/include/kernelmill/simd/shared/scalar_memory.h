/* Loads and stores for KM_LANES == 1. The target's header defines `km_read_f16` and
 * `km_write_f16`. */
#ifndef KERNELMILL_SIMD_SCALAR_MEMORY_H
#define KERNELMILL_SIMD_SCALAR_MEMORY_H

KM_ALWAYS_INLINE float km_read_f32(const float *p) { return *p; }
KM_ALWAYS_INLINE void km_write_f32(float *p, float value) { *p = value; }
KM_ALWAYS_INLINE void km_store_u32(uint32_t *p, km_vec_u32 v) { *p = v; }
KM_ALWAYS_INLINE float km_read_bf16(const uint16_t *p) { return km_from_bf16_bits(*p); }
KM_ALWAYS_INLINE void km_write_bf16(uint16_t *p, float value) {
    *p = (uint16_t)km_to_bf16_bits(value);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KM_DEFINE_ACCESS(T, element)                                                               \
    KM_ALWAYS_INLINE km_vec km_load_##T(const element *p) { return km_read_##T(p); }               \
    KM_ALWAYS_INLINE void km_store_##T(element *p, km_vec v) { km_write_##T(p, v); }               \
    KM_ALWAYS_INLINE km_vec km_load_partial_##T(const element *p, km_index count) {                \
        return count > 0 ? km_read_##T(p) : 0.0F;                                                  \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_partial_##T(element *p, km_vec v, km_index count) {             \
        if (count > 0) {                                                                           \
            km_write_##T(p, v);                                                                    \
        }                                                                                          \
    }                                                                                              \
    KM_ALWAYS_INLINE km_vec km_gather_##T(const element *p, const uint32_t *indices) {             \
        return km_read_##T(p + *indices);                                                          \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_gather_pairs_##T(const element *p, const uint32_t *indices,           \
                                              km_vec *first, km_vec *second) {                     \
        *first = km_gather_##T(p, indices);                                                        \
        *second = km_gather_##T(p + 1, indices);                                                   \
    }                                                                                              \
    KM_ALWAYS_INLINE km_vec km_load_strided_##T(const element *p, km_index stride,                 \
                                                km_index count) {                                  \
        (void)stride;                                                                              \
        return km_load_partial_##T(p, count);                                                      \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_strided_##T(element *p, km_index stride, km_vec v,              \
                                               km_index count) {                                   \
        (void)stride;                                                                              \
        km_store_partial_##T(p, v, count);                                                         \
    }
// NOLINTEND(bugprone-macro-parentheses)

KM_DEFINE_ACCESS(f32, float)
KM_DEFINE_ACCESS(f16, uint16_t)
KM_DEFINE_ACCESS(bf16, uint16_t)

KM_ALWAYS_INLINE km_vec km_gather_small_table(const float *p, km_index vector_count,
                                              const uint32_t *indices) {
    (void)vector_count;
    return p[*indices];
}

KM_ALWAYS_INLINE void km_transpose(float *dst, km_index dst_stride, const float *src,
                                   km_index src_stride) {
    (void)dst_stride;
    (void)src_stride;
    *dst = *src;
}

#endif
