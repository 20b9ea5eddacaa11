/* Overrides the compiler flags that would change a result or exceed the stack bound. Include it
 * before any function: it applies to the rest of the translation unit. */
#ifndef KERNELMILL_COMPILER_H
#define KERNELMILL_COMPILER_H

#if defined(__clang__)

/* Under -ffinite-math-only, Clang marks arguments, results and selects as finite despite the
 * pragmas. */
#if __FINITE_MATH_ONLY__
#error "-ffinite-math-only (part of -ffast-math and -Ofast) breaks kernelmill: add -fno-fast-math"
#endif

/* No macro reports the other flags. Some architectures ignore the first pragma. */
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas"
#pragma float_control(precise, on)
#pragma clang diagnostic pop
#if __clang_major__ >= 13
#pragma clang fp reassociate(off)
#endif
#if __clang_major__ >= 18
#pragma clang fp reciprocal(off)
/* Only this diagnostic reveals -fno-honor-nans or -fno-honor-infinities alone. */
#pragma clang diagnostic error "-Wnan-infinity-disabled"
#endif

#elif defined(__GNUC__)

#if !defined(__OPTIMIZE__)
#pragma GCC optimize("O2", "inline")
#endif

/* On x86, -ffinite-math-only also selects scalar comparisons that mishandle NaN. The target pragma
 * undoes that for one function only, so this macro adds the attribute to every static function,
 * which includes all that compute. */
#if __FINITE_MATH_ONLY__ && (defined(__x86_64__) || defined(__i386__))
#pragma GCC diagnostic ignored "-Wattributes" /* on static variables */
#define static static __attribute__((target("ieee-fp")))
#endif

/* Before GCC 12, only __GCC_IEC_559 reports -fassociative-math and the related flags. */
#if __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) ||       \
    defined(__NO_SIGNED_ZEROS__) || (__GNUC__ < 12 && __GCC_IEC_559 == 0)
#pragma GCC optimize("no-unsafe-math-optimizations", "no-associative-math", "no-reciprocal-math")
#pragma GCC optimize("no-finite-math-only", "signed-zeros", "trapping-math", "fp-contract=off")
#if __GNUC__ >= 10 /* -Ofast also lets a thread rewrite the elements of another thread's task. */
#pragma GCC optimize("no-allow-store-data-races")
#endif
#endif

#endif

#endif
