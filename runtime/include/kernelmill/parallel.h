/* Distributes a kernel's tasks over threads. Each worker owns a contiguous task range, divided into
 * chunks that other workers may steal. A task's result does not depend on which worker runs it, so
 * the output is deterministic. */
#ifndef KERNELMILL_PARALLEL_H
#define KERNELMILL_PARALLEL_H

#include <stdbool.h>
#if !defined(__STDC_NO_ATOMICS__)
#include <stdatomic.h>
#endif

#include "kernelmill/kernel.h"

#define KM_MAX_WORKER_COUNT 256
#define KM_COUNTERS_PER_CACHE_LINE 16

/* Counts the claimed chunks of one task range. Without lock-free atomic addition, each range is one
 * chunk, which only its owner claims. */
#if defined(ATOMIC_INT_LOCK_FREE) && ATOMIC_INT_LOCK_FREE == 2
#define KM_MAX_CHUNK_COUNT 16
typedef atomic_int km_counter;
KM_ALWAYS_INLINE void km_reset_counter(km_counter *counter) { atomic_init(counter, 0); }
KM_ALWAYS_INLINE int km_claim_chunk(km_counter *counter) {
    return atomic_fetch_add_explicit(counter, 1, memory_order_relaxed);
}
#else
#define KM_MAX_CHUNK_COUNT 1
typedef int km_counter;
KM_ALWAYS_INLINE void km_reset_counter(km_counter *counter) { *counter = 0; }
KM_ALWAYS_INLINE int km_claim_chunk(km_counter *counter) { return (*counter)++; }
#endif

/* Per-worker scratch. Worker 0's is allocated by the memory plan. The other workers' follows the
 * planned buffers, `stride_bytes` apart. */
typedef struct km_scratch {
    void *first_worker;
    void *other_workers;
    km_index stride_bytes;
} km_scratch;

#define KM_SCRATCH(first_worker, other_workers, stride_bytes)                                      \
    ((km_scratch){first_worker, other_workers, stride_bytes})
#define KM_NO_SCRATCH KM_SCRATCH(NULL, NULL, 0)

/* Runs the tasks [first, last). If `is_resumed`, `scratch` is as task `first - 1` left it. */
typedef void km_range_function(const void *arguments, km_index first, km_index last, float *scratch,
                               bool is_resumed);

typedef struct km_parallel_loop {
    km_range_function *function;
    const void *arguments;
    km_index task_count;
    km_index grain_size;
    km_scratch scratch;
    int worker_count;
    int chunk_count;         /* per task range */
    km_index counter_stride; /* spaces the counters to reduce false sharing */
    km_counter *counters;    /* one counter per task range */
} km_parallel_loop;

/* Returns the start of partition `index` when `total` is split into `partition_count` partitions
 * whose sizes differ by at most 1. */
KM_ALWAYS_INLINE km_index km_get_partition_start(km_index total, km_index partition_count,
                                                 km_index index) {
    return index * (total / partition_count) + km_min_index(index, total % partition_count);
}

/* A worker first runs its own task range, whose data is in its cache from the previous layer. It
 * then steals chunks of the other ranges, since cores differ in speed and some threads wake
 * late. */
static inline void km_run_worker(void *argument, int worker_index) {
    const km_parallel_loop *loop = (const km_parallel_loop *)argument;
    void *scratch = loop->scratch.first_worker;
    if (worker_index > 0 && scratch) {
        scratch = km_offset_pointer(loop->scratch.other_workers,
                                    (worker_index - 1) * loop->scratch.stride_bytes);
    }
    km_index previous_last = -1;
    for (int visited_count = 0; visited_count < (loop->chunk_count > 1 ? loop->worker_count : 1);
         visited_count++) {
        const int range_index = (worker_index + visited_count) % loop->worker_count;
        const km_index range_start =
            km_get_partition_start(loop->task_count, loop->worker_count, range_index);
        const km_index range_size =
            km_get_partition_start(loop->task_count, loop->worker_count, range_index + 1) -
            range_start;
        const km_index grain_count = (range_size + loop->grain_size - 1) / loop->grain_size;
        km_counter *counter = loop->counters + range_index * loop->counter_stride;
        while (*counter < loop->chunk_count) {
            const int chunk = km_claim_chunk(counter);
            if (chunk < loop->chunk_count) {
                const km_index chunk_start =
                    loop->grain_size *
                    km_get_partition_start(grain_count, loop->chunk_count, chunk);
                const km_index chunk_end =
                    loop->grain_size *
                    km_get_partition_start(grain_count, loop->chunk_count, chunk + 1);
                const km_index first = range_start + chunk_start;
                const km_index last = range_start + km_min_index(chunk_end, range_size);
                loop->function(loop->arguments, first, last, (float *)scratch,
                               first == previous_last);
                previous_last = last;
            }
        }
    }
}

/* Not inlined, so that a single-threaded run does not allocate the counters on its stack. */
KM_NOINLINE void km_dispatch_workers(const km_threads *threads, km_parallel_loop loop) {
    km_counter counters[KM_MAX_WORKER_COUNT];
    loop.counters = counters;
    loop.counter_stride =
        km_min_index(KM_COUNTERS_PER_CACHE_LINE, KM_MAX_WORKER_COUNT / loop.worker_count);
    for (int range_index = 0; range_index < loop.worker_count; range_index++) {
        km_reset_counter(counters + range_index * loop.counter_stride);
    }
    threads->parallel_for(threads->context, km_run_worker, &loop, loop.worker_count);
}

/* Runs `task_count` tasks in at most `max_partition_count` chunks, which also limits the number of
 * threads. Chunk sizes are multiples of `grain_size` where possible. */
static inline void km_parallel_for(const km_call *call, km_range_function *function,
                                   const void *arguments, km_index task_count, km_index grain_size,
                                   km_index max_partition_count, km_scratch scratch) {
    const km_index partition_count = km_min_index(task_count, max_partition_count);
    const int worker_count =
        (int)km_min_index(partition_count, km_min_index(call->threads.count, KM_MAX_WORKER_COUNT));
    if (worker_count <= 1) {
        function(arguments, 0, task_count, (float *)scratch.first_worker, false);
        return;
    }
    const int chunk_count =
        (int)km_clamp_index(km_min_index(partition_count, task_count / grain_size) / worker_count,
                            1, KM_MAX_CHUNK_COUNT);
    km_dispatch_workers(&call->threads,
                        (km_parallel_loop){function, arguments, task_count, grain_size, scratch,
                                           worker_count, chunk_count, 0, NULL});
}

#endif
