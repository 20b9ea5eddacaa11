/* Loads and stores of every storage type, built from a few primitives of the ISA.
 *
 * `km_vec_u16` holds KM_LANES 16-bit values in the ISA's preferred form. The ISA's header defines
 * its full and partial loads and stores, `km_gather_pairs_u16`, and `km_widen_T` and `km_narrow_T`
 * for f16 and bf16. */
#ifndef KERNELMILL_SIMD_VECTOR_MEMORY_H
#define KERNELMILL_SIMD_VECTOR_MEMORY_H

KM_ALWAYS_INLINE float km_read_f32(const float *p) { return *p; }
KM_ALWAYS_INLINE void km_write_f32(float *p, float value) { *p = value; }

#if KM_LANES >= 8
#include "kernelmill/simd/shared/permute.h"

/* Shuffle indices for strides 2 and 3. The last source vector ends at the last requested element,
 * so that nothing is read past it. */
#define KM_STRIDE_2(lane, x) (2 * (lane) + (2 * (lane) >= KM_LANES))
#define KM_STRIDE_3_HEAD(lane, x) (3 * (lane) % (2 * KM_LANES))
#define KM_STRIDE_3_TAIL(lane, x) (3 * (lane) < 2 * KM_LANES ? (lane) : 3 * (lane) + 2 - KM_LANES)
#endif

KM_ALWAYS_INLINE km_vec km_load_strided_f32(const float *p, km_index stride, km_index count) {
#if KM_LANES >= 8
    /* Fast path for interleaved coordinates or color channels. */
    if (__builtin_constant_p(stride) && (stride == 2 || stride == 3) && count == KM_LANES) {
        const km_vec first = km_load_f32(p), last = km_load_f32(p + (stride - 1) * (KM_LANES - 1));
        if (stride == 2) {
            return KM_SHUFFLE(first, last, KM_STRIDE_2, 0);
        }
        const km_vec head = KM_SHUFFLE(first, km_load_f32(p + KM_LANES), KM_STRIDE_3_HEAD, 0);
        return KM_SHUFFLE(head, last, KM_STRIDE_3_TAIL, 0);
    }
#endif
    km_vec v = {0};
    KM_LOAD_STRIDED(v, p, stride, count)
    return v;
}

KM_ALWAYS_INLINE void km_store_strided_f32(float *p, km_index stride, km_vec v,
                                           km_index count){KM_STORE_STRIDED(v, p, stride, count)}

KM_ALWAYS_INLINE km_vec_u16
    km_load_strided_u16(const uint16_t *p, km_index stride, km_index count) {
    km_vec_u16 v = {0};
    KM_LOAD_STRIDED(v, p, stride, count)
    return v;
}

KM_ALWAYS_INLINE void km_store_strided_u16(uint16_t *p, km_index stride, km_vec_u16 v,
                                           km_index count) {
    KM_STORE_STRIDED(v, p, stride, count)
}

#if !defined(KM_HAS_GATHER_SMALL_TABLE)
/* A gather from a table of `vector_count` vectors at `p`. The whole table must be readable, so that
 * an ISA can implement this as a shuffle. */
KM_ALWAYS_INLINE km_vec km_gather_small_table(const float *p, km_index vector_count,
                                              const uint32_t *indices) {
    (void)vector_count;
    return km_gather_f32(p, indices);
}
#endif

KM_ALWAYS_INLINE km_vec_u16 km_gather_u16(const uint16_t *p, const uint32_t *indices) {
    km_vec_u16 v = {0};
    KM_FOR_EACH_LANE(KM_LANES, v[lane] = p[indices[lane]])
    return v;
}

#define KM_DEFINE_16_BIT_ACCESS(T)                                                                 \
    KM_ALWAYS_INLINE km_vec km_load_##T(const uint16_t *p) {                                       \
        return km_widen_##T(km_load_u16(p));                                                       \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_##T(uint16_t *p, km_vec v) {                                    \
        km_store_u16(p, km_narrow_##T(v));                                                         \
    }                                                                                              \
    KM_ALWAYS_INLINE km_vec km_load_partial_##T(const uint16_t *p, km_index count) {               \
        return km_widen_##T(km_load_partial_u16(p, count));                                        \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_partial_##T(uint16_t *p, km_vec v, km_index count) {            \
        km_store_partial_u16(p, km_narrow_##T(v), count);                                          \
    }                                                                                              \
    KM_ALWAYS_INLINE km_vec km_load_strided_##T(const uint16_t *p, km_index stride,                \
                                                km_index count) {                                  \
        return km_widen_##T(km_load_strided_u16(p, stride, count));                                \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_store_strided_##T(uint16_t *p, km_index stride, km_vec v,             \
                                               km_index count) {                                   \
        km_store_strided_u16(p, stride, km_narrow_##T(v), count);                                  \
    }                                                                                              \
    KM_ALWAYS_INLINE km_vec km_gather_##T(const uint16_t *p, const uint32_t *indices) {            \
        return km_widen_##T(km_gather_u16(p, indices));                                            \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_gather_pairs_##T(const uint16_t *p, const uint32_t *indices,          \
                                              km_vec *first, km_vec *second) {                     \
        km_vec_u16 low, high;                                                                      \
        km_gather_pairs_u16(p, indices, &low, &high);                                              \
        *first = km_widen_##T(low);                                                                \
        *second = km_widen_##T(high);                                                              \
    }                                                                                              \
    KM_ALWAYS_INLINE float km_read_##T(const uint16_t *p) {                                        \
        return km_widen_##T((km_vec_u16){*p})[0];                                                  \
    }                                                                                              \
    KM_ALWAYS_INLINE void km_write_##T(uint16_t *p, float value) {                                 \
        *p = (uint16_t)km_narrow_##T(km_splat(value))[0];                                          \
    }

KM_DEFINE_16_BIT_ACCESS(f16) KM_DEFINE_16_BIT_ACCESS(bf16)

#endif
