/* On Arm, GCC's instruction scheduler hoists loads before register allocation, and then spills the
 * micro-kernel's accumulators. Kernels already order their operations to fit the registers. */
#ifndef KERNELMILL_SIMD_IN_ORDER_H
#define KERNELMILL_SIMD_IN_ORDER_H

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-schedule-insns")
#endif

#endif
