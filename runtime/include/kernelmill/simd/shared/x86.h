/* Definitions common to AVX2 and AVX-512. */
#ifndef KERNELMILL_SIMD_X86_H
#define KERNELMILL_SIMD_X86_H

/* Parsing all of <immintrin.h> takes longer than compiling a kernel, so this includes only the
 * needed sub-headers. They require the include guard of GCC's or Clang's <immintrin.h>. */
#if !defined(_IMMINTRIN_H_INCLUDED) && !defined(__IMMINTRIN_H)
// NOLINTBEGIN(bugprone-reserved-identifier)
#define _IMMINTRIN_H_INCLUDED
#define __IMMINTRIN_H
// NOLINTEND(bugprone-reserved-identifier)
#include <smmintrin.h>

#include <avxintrin.h>

#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#if KM_LANES == 16
#include <avx512fintrin.h>
/* Defined by a sub-header that is not included. */
typedef unsigned int __mmask32; // NOLINT(bugprone-reserved-identifier)
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#endif
#undef _IMMINTRIN_H_INCLUDED
#undef __IMMINTRIN_H
#endif

/* Pins `accumulator` to the register `register_index`. Otherwise GCC moves accumulators into the
 * registers of dead operands, and spills some to move them back for the next iteration. The name
 * xmmN selects that register at any width. The pin applies to this instruction only, since a
 * function call might clobber the register. */
#if !defined(__clang__)
#define KM_ACCUMULATE(register_index, accumulator, a, b)                                           \
    do {                                                                                           \
        const km_vec km_a = (a), km_b = (b);                                                       \
        register km_vec km_accumulator __asm__("xmm" #register_index) = (accumulator);             \
        __asm__("vfmadd231ps {%2, %1, %0|%0, %1, %2}"                                              \
                : "+v"(km_accumulator)                                                             \
                : "v"(km_a), "v"(km_b));                                                           \
        (accumulator) = km_accumulator;                                                            \
    } while (0)
#endif

#endif
