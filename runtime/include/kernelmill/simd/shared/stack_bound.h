/* No pragma enables Clang's optimizer, and at -O0 each temporary has its own stack slot. Only the
 * portable target's stack bound allows for that. */
#ifndef KERNELMILL_SIMD_STACK_BOUND_H
#define KERNELMILL_SIMD_STACK_BOUND_H

#if defined(__clang__) && !defined(__OPTIMIZE__)
#error "with Clang at -O0 the kernels exceed the header's STACK_BYTES: compile them with -O2"
#endif

#endif
