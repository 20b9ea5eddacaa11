/* Constant permutations of two vectors. The compiler selects the instructions. */
#ifndef KERNELMILL_SIMD_PERMUTE_H
#define KERNELMILL_SIMD_PERMUTE_H

#define KM_LIST_4_LANES(index_macro, first, argument)                                              \
    index_macro((first), argument), index_macro((first) + 1, argument),                            \
        index_macro((first) + 2, argument), index_macro((first) + 3, argument)
#define KM_LIST_8_LANES(index_macro, first, argument)                                              \
    KM_LIST_4_LANES(index_macro, first, argument),                                                 \
        KM_LIST_4_LANES(index_macro, (first) + 4, argument)
#if KM_LANES == 4
#define KM_LIST_ALL_LANES(index_macro, argument) KM_LIST_4_LANES(index_macro, 0, argument)
#elif KM_LANES == 8
#define KM_LIST_ALL_LANES(index_macro, argument) KM_LIST_8_LANES(index_macro, 0, argument)
#else
#define KM_LIST_ALL_LANES(index_macro, argument)                                                   \
    KM_LIST_8_LANES(index_macro, 0, argument), KM_LIST_8_LANES(index_macro, 8, argument)
#endif

/* Lane i of the result is lane `index_macro(i, argument)` of the concatenation of `a` and `b`. */
#if defined(__clang__)
#define KM_SHUFFLE(a, b, index_macro, argument)                                                    \
    __builtin_shufflevector(a, b, KM_LIST_ALL_LANES(index_macro, argument))
#else
#define KM_SHUFFLE(a, b, index_macro, argument)                                                    \
    __builtin_shuffle(a, b, (km_vec_i32){KM_LIST_ALL_LANES(index_macro, argument)})
#endif

#define KM_DEINTERLEAVE(lane, first) ((first) + 2 * (lane))

#endif
