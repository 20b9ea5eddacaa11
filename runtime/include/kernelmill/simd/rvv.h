/* RISC-V with the V extension, at any vector length.
 *
 * The compiler maps eight lanes to a group of two registers (LMUL = 2), each of at least 128 bits.
 * Unlike the intrinsics' types, generic vectors have a size and support C operators. */
#ifndef KERNELMILL_SIMD_RVV_H
#define KERNELMILL_SIMD_RVV_H

#if !defined(__riscv_vector)
#error "this target needs -march=rv64gcv"
#endif

#define KM_LANES 8

#include "kernelmill/simd/shared/generic.h"

#endif
