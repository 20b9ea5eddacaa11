/* The interface between the runtime and generated code. */
#ifndef KERNELMILL_CALL_H
#define KERNELMILL_CALL_H

#include <stddef.h>

/* The macros of GCC and Clang, of Arm's C language extensions, and of other compilers. */
#if (defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__) ||                         \
    defined(__ARM_BIG_ENDIAN) || (defined(__BIG_ENDIAN__) && __BIG_ENDIAN__)
#define KM_IS_BIG_ENDIAN 1
#else
#define KM_IS_BIG_ENDIAN 0
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef void km_task(void *argument, int index);

/* A thread pool of `count` threads. `parallel_for` calls `task(argument, i)` once for each i in [0,
 * tasks), in any order and on any threads, and returns when all calls have finished. */
typedef struct km_threads {
    int count;
    void (*parallel_for)(void *context, km_task *task, void *argument, int tasks);
    void *context;
} km_threads;

/* The validated arguments of one call of a generated program. */
typedef struct km_call {
    void *const *tensors;  /* dense, in the order of the operator's signature */
    void *weights;         /* packed weights: written by `pack`, read by `run`; aligned */
    const void *constants; /* the library's constants; aligned */
    void *workspace;       /* aligned */
    ptrdiff_t batch;       /* the leading extent, if it is a run-time value */
    km_threads threads;    /* `count` is at least 1, and `workspace` is sized for it */
    /* If not NULL, called after each step of `run`, to measure the time per layer. */
    void (*trace)(void *context, int step);
    void *trace_context;
} km_call;

typedef void km_entry(const km_call *call);

#ifdef __cplusplus
}
#endif

#endif
