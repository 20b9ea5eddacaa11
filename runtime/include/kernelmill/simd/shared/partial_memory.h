/* Partial loads and stores, one lane at a time, for ISAs without masked memory access. */
#ifndef KERNELMILL_SIMD_PARTIAL_MEMORY_H
#define KERNELMILL_SIMD_PARTIAL_MEMORY_H

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KM_DEFINE_PARTIAL_ACCESS(T, vector, element)                                               \
    KM_ALWAYS_INLINE vector km_load_partial_##T(const element *p, km_index count) {                \
        if (count == KM_LANES) {                                                                   \
            return km_load_##T(p);                                                                 \
        }                                                                                          \
        vector v = {0};                                                                            \
        KM_LOAD_STRIDED(v, p, 1, count)                                                            \
        return v;                                                                                  \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_partial_##T(element *p, vector v, km_index count) {             \
        if (count == KM_LANES) {                                                                   \
            km_store_##T(p, v);                                                                    \
        } else {                                                                                   \
            KM_STORE_STRIDED(v, p, 1, count)                                                       \
        }                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

KM_DEFINE_PARTIAL_ACCESS(f32, km_vec, float)
KM_DEFINE_PARTIAL_ACCESS(u16, km_vec_u16, uint16_t)

#endif
