/* Horizontal reductions of KM_LANES vectors at once, each into one lane of the result. Include it
 * after a SIMD header with KM_LANES > 1.
 *
 * This takes two shuffles per vector, and later operations on the results are vectorized. Most
 * shuffles stay within a quad (four adjacent lanes), since x86 needs several instructions for the
 * others. */
#ifndef KERNELMILL_REDUCE_VECTORS_H
#define KERNELMILL_REDUCE_VECTORS_H

#include "kernelmill/simd/shared/permute.h"

#define KM_DEINTERLEAVE_IN_QUADS(lane, first)                                                      \
    ((lane) / 4 * 4 + (lane) % 4 / 2 * KM_LANES + KM_DEINTERLEAVE((lane) % 2, first))
#define KM_DEINTERLEAVE_QUADS(lane, first) (KM_DEINTERLEAVE((lane) / 4, first) * 4 + (lane) % 4)
#define KM_REDUCE_PAIRWISE(reduction_op, a, b, index_macro)                                        \
    reduction_op(KM_SHUFFLE(a, b, index_macro, 0), KM_SHUFFLE(a, b, index_macro, 1))

/* Defines `name(p)`, whose lane i is the reduction by `reduction_op` of the vector at p + i *
 * KM_LANES. */
#define KM_DEFINE_REDUCE_VECTORS(name, reduction_op)                                               \
    KM_ALWAYS_INLINE km_vec name(const float *p) {                                                 \
        km_vec tree[2 * KM_LANES];                                                                 \
        KM_FOR_EACH_LANE(KM_LANES, tree[KM_LANES + lane] = km_load_f32(p + lane * KM_LANES))       \
        KM_UNROLL(16)                                                                              \
        for (km_index i = KM_LANES - 1; i > 0; --i) {                                              \
            const km_vec a = tree[2 * i], b = tree[2 * i + 1];                                     \
            tree[i] = i >= KM_LANES / 4                                                            \
                          ? KM_REDUCE_PAIRWISE(reduction_op, a, b, KM_DEINTERLEAVE_IN_QUADS)       \
                          : KM_REDUCE_PAIRWISE(reduction_op, a, b, KM_DEINTERLEAVE_QUADS);         \
        }                                                                                          \
        return tree[1];                                                                            \
    }

KM_DEFINE_REDUCE_VECTORS(km_reduce_vectors_add, km_add)
KM_DEFINE_REDUCE_VECTORS(km_reduce_vectors_max, km_clamp_min) /* may drop a NaN */

#endif
