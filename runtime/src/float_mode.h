/* Access to the thread's floating-point control register. Kernels need the default mode: round to
 * nearest, keep denormals, trap no exception. A program linked with -ffast-math starts in another
 * mode. */
#ifndef KERNELMILL_FLOAT_MODE_H
#define KERNELMILL_FLOAT_MODE_H

#include <stdint.h>

typedef uintptr_t km_float_mode;

#if defined(__SSE__) || defined(_M_X64)

#include <xmmintrin.h>

/* MXCSR: DAZ, the exception masks, the rounding direction and FTZ. */
enum { KM_FLOAT_MODE_MASK = 0xFFC0, KM_DEFAULT_FLOAT_MODE = 0x1F80 };
static inline km_float_mode km_get_float_mode(void) { return _mm_getcsr(); }
static inline void km_set_float_mode(km_float_mode mode) { _mm_setcsr((unsigned)mode); }

#elif defined(__GNUC__) && defined(__ARM_FP)

#if defined(__aarch64__)
#define KM_READ_FLOAT_MODE "mrs %0, fpcr"
#define KM_WRITE_FLOAT_MODE "msr fpcr, %0"
#else
#define KM_READ_FLOAT_MODE "vmrs %0, fpscr"
#define KM_WRITE_FLOAT_MODE "vmsr fpscr, %0"
#endif

/* FPCR and FPSCR: AHP, DN, FZ and the rounding direction; the trap enables. */
enum { KM_FLOAT_MODE_MASK = 0x07C00000 | 0x9F00, KM_DEFAULT_FLOAT_MODE = 0 };

static inline km_float_mode km_get_float_mode(void) {
    km_float_mode mode;
    __asm__ volatile(KM_READ_FLOAT_MODE : "=r"(mode));
    return mode;
}

static inline void km_set_float_mode(km_float_mode mode) {
    __asm__ volatile(KM_WRITE_FLOAT_MODE : : "r"(mode) : "memory");
}

#else

#if defined(__unix__)
#include <fenv.h>
#endif

/* ISO C controls only the rounding direction, which is RISC-V's only mode setting. */
#if defined(FE_TONEAREST)
enum { KM_FLOAT_MODE_MASK = -1, KM_DEFAULT_FLOAT_MODE = FE_TONEAREST };
static inline km_float_mode km_get_float_mode(void) { return (km_float_mode)fegetround(); }
static inline void km_set_float_mode(km_float_mode mode) { fesetround((int)mode); }
#else
enum { KM_FLOAT_MODE_MASK = 0, KM_DEFAULT_FLOAT_MODE = 0 };
static inline km_float_mode km_get_float_mode(void) { return 0; }
static inline void km_set_float_mode(km_float_mode mode) { (void)mode; }
#endif

#endif

#endif
