/* Rounding to integers, for ISAs without a rounding instruction. */
#ifndef KERNELMILL_SIMD_ROUNDING_H
#define KERNELMILL_SIMD_ROUNDING_H

KM_ALWAYS_INLINE km_vec km_round(km_vec v) {
    const km_vec magnitude = km_abs(v);
    const km_vec shifted = magnitude + 0x1p23F; /* rounds off all fraction bits */
    return km_select(km_less(magnitude, km_splat(0x1p23F)), km_copy_sign(shifted - 0x1p23F, v), v);
}

KM_ALWAYS_INLINE km_vec km_floor(km_vec v) {
    const km_vec nearest = km_round(v);
    return km_select(km_less(v, nearest), nearest - 1.0F, nearest);
}

#endif
