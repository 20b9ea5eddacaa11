/* Vector types for the ISAs whose registers map to the compiler's generic vectors. */
#ifndef KERNELMILL_SIMD_VECTOR_TYPES_H
#define KERNELMILL_SIMD_VECTOR_TYPES_H

#include "kernelmill/kernel.h"
#include "kernelmill/simd/shared/stack_bound.h"

#if KM_IS_BIG_ENDIAN
#error "this target needs a little-endian processor: generate the target portable"
#endif

typedef float km_vec __attribute__((vector_size(4 * KM_LANES)));
typedef uint32_t km_vec_u32 __attribute__((vector_size(4 * KM_LANES)));
typedef int32_t km_vec_i32 __attribute__((vector_size(4 * KM_LANES)));

/* Unlike the intrinsics' types, these are not may_alias, so a store does not force pointers to be
 * reloaded. */
typedef float km_unaligned_f32 __attribute__((vector_size(4 * KM_LANES), aligned(4)));
typedef uint32_t km_unaligned_u32 __attribute__((vector_size(4 * KM_LANES), aligned(4)));
typedef uint16_t km_unaligned_u16 __attribute__((vector_size(2 * KM_LANES), aligned(2)));

KM_ALWAYS_INLINE km_vec_u32 km_to_bits(km_vec v) { return (km_vec_u32)v; }
KM_ALWAYS_INLINE km_vec km_from_bits(km_vec_u32 bits) { return (km_vec)bits; }

KM_ALWAYS_INLINE km_vec km_load_f32(const float *p) { return *(const km_unaligned_f32 *)p; }
KM_ALWAYS_INLINE void km_store_f32(float *p, km_vec v) { *(km_unaligned_f32 *)p = v; }
KM_ALWAYS_INLINE km_vec_u32 km_load_u32(const uint32_t *p) { return *(const km_unaligned_u32 *)p; }
KM_ALWAYS_INLINE void km_store_u32(uint32_t *p, km_vec_u32 v) { *(km_unaligned_u32 *)p = v; }

KM_ALWAYS_INLINE km_vec km_iota(void) {
    static const float lane_indices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return km_load_f32(lane_indices);
}

/* Returns a mask with all bits set in the first `count` lanes. */
KM_ALWAYS_INLINE km_vec_u32 km_make_lane_mask(km_index count) {
    return (km_vec_u32)(__builtin_convertvector(km_iota(), km_vec_i32) < (int32_t)count);
}

/* Returns `v` with the lanes from `count` on set to zero. */
KM_ALWAYS_INLINE km_vec km_mask_lanes(km_vec v, km_index count) {
    return km_from_bits(km_to_bits(v) & km_make_lane_mask(count));
}

/* Runs `statement` for each `lane` in [0, count). Fully unrolled, so that vectors stay in
 * registers. */
#define KM_FOR_EACH_LANE(count, statement)                                                         \
    KM_UNROLL(16) for (km_index lane = 0; lane < KM_LANES; ++lane) {                               \
        if (lane < (count)) {                                                                      \
            statement;                                                                             \
        }                                                                                          \
    }
#define KM_LOAD_STRIDED(v, p, stride, count)                                                       \
    KM_FOR_EACH_LANE(count, (v)[lane] = (p)[lane * (stride)])
#define KM_STORE_STRIDED(v, p, stride, count)                                                      \
    KM_FOR_EACH_LANE(count, (p)[lane * (stride)] = (v)[lane])

#include "kernelmill/simd/shared/arithmetic.h"

KM_ALWAYS_INLINE km_vec km_abs(km_vec v) { return km_from_bits(km_to_bits(v) & ~KM_SIGN_BIT); }

#endif
