/* Loops that measure peak FMA throughput and copy bandwidth, the roofline that `bench` compares
 * kernels with. KM_HEADER names the SIMD header. */
#include <string.h>

#include KM_HEADER

/* Enough independent accumulators to hide the FMA latency, and few enough for 16 registers. */
#define ACCUMULATOR_COUNT 12

/* Returns the number of floating-point operations executed. */
double km_run_fma_loop(long iteration_count, float *sink) {
    const km_vec factor = km_splat(sink[0]), term = km_splat(sink[1]);
    km_vec accumulators[ACCUMULATOR_COUNT];
    KM_UNROLL(ACCUMULATOR_COUNT)
    for (int i = 0; i < ACCUMULATOR_COUNT; ++i) {
        accumulators[i] = km_iota() + sink[0] * (float)i;
    }
    for (long iteration = 0; iteration < iteration_count; ++iteration) {
        KM_UNROLL(ACCUMULATOR_COUNT)
        for (int i = 0; i < ACCUMULATOR_COUNT; ++i) {
            accumulators[i] = km_fma(accumulators[i], factor, term);
        }
    }
    KM_UNROLL(ACCUMULATOR_COUNT)
    for (int i = 0; i < ACCUMULATOR_COUNT; ++i) {
        sink[2] += km_reduce_add(accumulators[i]);
    }
    return 2.0 * KM_LANES * ACCUMULATOR_COUNT * (double)iteration_count;
}

/* Returns the bytes read plus the bytes written. */
double km_run_copy_loop(long iteration_count, void *destination, const void *source, size_t bytes) {
    for (long iteration = 0; iteration < iteration_count; ++iteration) {
        memcpy(destination, source, bytes);
        __asm__ volatile("" : : : "memory");
    }
    return 2.0 * (double)bytes * (double)iteration_count;
}
