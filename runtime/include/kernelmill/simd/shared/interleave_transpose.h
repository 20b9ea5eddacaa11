/* The KM_LANES x KM_LANES transpose, for ISAs that interleave two vectors in one instruction. */
#ifndef KERNELMILL_SIMD_INTERLEAVE_TRANSPOSE_H
#define KERNELMILL_SIMD_INTERLEAVE_TRANSPOSE_H

#include "kernelmill/simd/shared/permute.h"

#define KM_INTERLEAVE(lane, first) ((first) + (lane) / 2 + (lane) % 2 * KM_LANES)

/* Each interleaving stage moves one bit of the row index into the column index. */
KM_ALWAYS_INLINE void km_transpose(float *dst, km_index dst_stride, const float *src,
                                   km_index src_stride) {
    km_vec rows[KM_LANES], interleaved[KM_LANES];
    KM_FOR_EACH_LANE(KM_LANES, rows[lane] = km_load_f32(src + lane * src_stride))
    KM_UNROLL(4)
    for (int stage = 0; stage < __builtin_ctz(KM_LANES); ++stage) {
        KM_UNROLL(8)
        for (km_index i = 0; i < KM_LANES / 2; ++i) {
            interleaved[2 * i] = KM_SHUFFLE(rows[i], rows[i + KM_LANES / 2], KM_INTERLEAVE, 0);
            interleaved[2 * i + 1] =
                KM_SHUFFLE(rows[i], rows[i + KM_LANES / 2], KM_INTERLEAVE, KM_LANES / 2);
        }
        KM_FOR_EACH_LANE(KM_LANES, rows[lane] = interleaved[lane])
    }
    KM_FOR_EACH_LANE(KM_LANES, km_store_f32(dst + lane * dst_stride, rows[lane]))
}

#endif
