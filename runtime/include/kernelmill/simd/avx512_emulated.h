/* Emulates AVX-512's 16 lanes with generic vectors, so that `verify` can run AVX-512 schedules,
 * slowly, on any processor. */
#ifndef KERNELMILL_SIMD_AVX512_EMULATED_H
#define KERNELMILL_SIMD_AVX512_EMULATED_H

#define KM_LANES 16

#include "kernelmill/simd/shared/generic.h"

#endif
