/* Register hints and two-vector shuffles for convolution kernels. Include it after a SIMD header.
 *
 * concat(a, b) is the 2 * KM_LANES lanes of `a` followed by `b`. */
#ifndef KERNELMILL_CONV_PRIMITIVES_H
#define KERNELMILL_CONV_PRIMITIVES_H

/* Forces `v` into a register. On x86, GCC otherwise reloads it from memory at each use. */
KM_ALWAYS_INLINE km_vec km_force_register(km_vec v) {
#if defined(__AVX512F__) || (defined(__AVX__) && KM_LANES == 8)
    __asm__("" : "+v"(v));
#endif
    return v;
}

/* accumulator += a * b. The SIMD header may pin `accumulator` to the vector register
 * `register_index`. Assign indices downward from the last register: compilers take the first ones
 * for operands. */
#if !defined(KM_ACCUMULATE)
#define KM_ACCUMULATE(register_index, accumulator, a, b) ((accumulator) = km_fma(a, b, accumulator))
#endif

#if KM_LANES > 1
/* result[i] = concat(a, b)[indices[i]]. With constant `indices`, this is one shuffle. */
KM_ALWAYS_INLINE km_vec km_shuffle(km_vec a, km_vec b, km_vec_i32 indices) {
#if defined(__clang__)
    km_vec result = a;
    KM_FOR_EACH_LANE(KM_LANES,
                     result[lane] = (indices[lane] < KM_LANES ? a : b)[indices[lane] % KM_LANES])
    return result;
#else
    return __builtin_shuffle(a, b, indices);
#endif
}

/* result[i] = concat(a, b)[first + i * stride] */
KM_ALWAYS_INLINE km_vec km_shuffle_strided(km_vec a, km_vec b, km_index first, km_index stride) {
    km_vec_i32 indices = {0};
    KM_FOR_EACH_LANE(KM_LANES, indices[lane] = (int32_t)(first + lane * stride))
    return km_shuffle(a, b, indices);
}

/* Interleaves the low halves of `a` and `b` if `half` is 0, or the high halves if it is 1. */
KM_ALWAYS_INLINE km_vec km_interleave(km_vec a, km_vec b, km_index half) {
    km_vec_i32 indices = {0};
    KM_FOR_EACH_LANE(KM_LANES,
                     indices[lane] = (int32_t)((half * KM_LANES + lane) / 2 + lane % 2 * KM_LANES))
    return km_shuffle(a, b, indices);
}

/* Broadcasts p[0] to the even lanes and p[1] to the odd lanes. */
KM_ALWAYS_INLINE km_vec km_splat_pair(const float *p) {
    typedef uint64_t pair __attribute__((aligned(4), may_alias));
    typedef uint64_t pairs __attribute__((vector_size(sizeof(km_vec))));
    return (km_vec)((pairs){0} + *(const pair *)p);
}

/* result[i] = v[i + shift], or a lane of `padding` where that index is out of range. */
KM_ALWAYS_INLINE km_vec km_shift_lanes(km_vec v, km_index shift, km_vec padding) {
    if (shift <= -KM_LANES || shift >= KM_LANES) {
        return padding;
    }
    return shift < 0 ? km_shuffle_strided(padding, v, KM_LANES + shift, 1)
                     : km_shuffle_strided(v, padding, shift, 1);
}

/* As `km_shuffle_strided`, but an index outside [0, valid_count) selects padding. The lanes of `b`
 * from index `valid_count` of concat(a, b) on must hold the padding value. */
KM_ALWAYS_INLINE km_vec km_shuffle_padded(km_vec a, km_vec b, km_index valid_count, km_index first,
                                          km_index stride) {
    km_vec_i32 indices = {0};
    KM_FOR_EACH_LANE(KM_LANES, const km_index index = first + lane * stride;
                     const km_index padding = km_max_index(valid_count, KM_LANES + lane);
                     indices[lane] = (int32_t)(index >= 0 && index < valid_count ? index : padding))
    return km_shuffle(a, b, indices);
}

/* Select the even or the odd elements of two vectors. The lane order of the result depends on the
 * ISA; `km_restore_lane_order` converts it to ascending order. */
#if !defined(KM_HAS_DEINTERLEAVE)
KM_ALWAYS_INLINE km_vec km_deinterleave(km_vec a, km_vec b, int is_odd) {
    return km_shuffle_strided(a, b, is_odd, 2);
}
KM_ALWAYS_INLINE km_vec km_load_deinterleaved(const float *p) { return km_load_even(p); }
KM_ALWAYS_INLINE km_vec km_restore_lane_order(km_vec v) { return v; }
#endif

/* result[i] = concat(a, b)[2 * i] + concat(a, b)[2 * i + 1] */
KM_ALWAYS_INLINE km_vec km_add_pairwise(km_vec a, km_vec b) {
    return km_restore_lane_order(km_add(km_deinterleave(a, b, 0), km_deinterleave(a, b, 1)));
}
#endif

#endif
