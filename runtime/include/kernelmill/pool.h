/* A thread pool for POSIX systems, in storage that the caller owns. */
#ifndef KERNELMILL_POOL_H
#define KERNELMILL_POOL_H

#include "kernelmill/kernelmill.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KM_POOL_MAX_THREADS 256

/* A pool must not move between `km_pool_start` and `km_pool_stop`. It is thread-safe, and usable in
 * a forked child. While it runs one caller's tasks, other callers run their tasks serially on their
 * own threads. */
typedef struct km_pool {
    km_threads threads; /* for `km_context.threads` */
    uint64_t state[448];
} km_pool;

/* `threads` includes the calling thread. If the system creates fewer threads, those run all
 * tasks. */
km_status km_pool_start(km_pool *pool, int threads, km_error *error);

/* Stops and joins the worker threads. No run may be using `pool`. */
void km_pool_stop(km_pool *pool);

#ifdef __cplusplus
}
#endif

#endif
