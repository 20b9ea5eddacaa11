/* NaN-propagating minimum and maximum, for ISAs without such instructions. The clamps propagate a
 * NaN in `x` only. */
#ifndef KERNELMILL_SIMD_MIN_MAX_H
#define KERNELMILL_SIMD_MIN_MAX_H

KM_ALWAYS_INLINE km_vec km_clamp_min(km_vec bound, km_vec x) {
    return km_select(km_less(x, bound), bound, x);
}
KM_ALWAYS_INLINE km_vec km_clamp_max(km_vec bound, km_vec x) {
    return km_select(km_less(bound, x), bound, x);
}
KM_ALWAYS_INLINE km_vec km_max(km_vec a, km_vec b) {
    return km_select(km_equal(b, b), km_clamp_min(b, a), b);
}
KM_ALWAYS_INLINE km_vec km_min(km_vec a, km_vec b) {
    return km_select(km_equal(b, b), km_clamp_max(b, a), b);
}

#endif
