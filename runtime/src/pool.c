/* Idle workers spin briefly, then sleep. The calling thread also runs tasks, including all that no
 * worker has claimed, so a call never waits for a thread to wake. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE // NOLINT(*-reserved-identifier,cert-dcl*)
#endif

#include "kernelmill/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "internal.h"

/* Longer than the typical interval between a model's layers, and a few times the cost of a sleep
 * and wake-up. */
#define SPIN_NANOSECONDS 300000
/* In an oversubscribed pool, yield after this long: the awaited thread may need this core. */
#define YIELD_NANOSECONDS 20000
#define SPINS_PER_CLOCK_READ 64

/* A counter that threads wait on. */
typedef struct waitable_counter {
    atomic_int value;
    atomic_int sleeper_count;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} waitable_counter;

typedef struct pool_state {
    waitable_counter unclaimed; /* task count; -1 tells the workers to exit */
    waitable_counter unfinished;
    /* The current job. A thread that has claimed a task may read these: they are constant until
     * that task finishes. */
    km_task *task;
    void *argument;
    atomic_int caller_core;

    atomic_uint lock_generation; /* `fork_generation` when a caller locked the pool, or 0 */
    unsigned start_generation;
    bool is_oversubscribed; /* it may have more threads than cores */
    int worker_count;
    pthread_t threads[KM_POOL_MAX_THREADS - 1];
} pool_state;

_Static_assert(sizeof(pool_state) <= sizeof(((km_pool *)0)->state), "km_pool holds the state");
_Static_assert(_Alignof(pool_state) <= _Alignof(km_pool), "km_pool aligns the state");
_Static_assert(sizeof(km_pool) <= 4096, "bindings set aside this much for a pool");

/* Incremented in the child of each fork, where a pool has no workers and its locks may be held. */
static atomic_uint fork_generation = 1;

static void increment_fork_generation(void) { fork_generation++; }

static void register_fork_handler(void) { pthread_atfork(NULL, NULL, increment_fork_generation); }

static void pause_cpu(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t get_time_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

#if defined(__linux__)
static int get_current_core(void) { return sched_getcpu(); }

static int get_core_count(void) {
    cpu_set_t allowed_cores;
    return sched_getaffinity(0, sizeof allowed_cores, &allowed_cores) == 0
               ? CPU_COUNT(&allowed_cores)
               : 0;
}

/* Migrates the calling thread if it runs on `core`. Linux may wake a worker on the caller's core,
 * and keep it there while the other cores have any background load. Removing `core` from the
 * affinity mask temporarily forces a migration. */
static void migrate_from_core(int core) {
    cpu_set_t allowed_cores;
    if (core >= 0 && core == get_current_core() &&
        sched_getaffinity(0, sizeof allowed_cores, &allowed_cores) == 0) {
        cpu_set_t other_cores = allowed_cores;
        CPU_CLR((size_t)core, &other_cores);
        if (sched_setaffinity(0, sizeof other_cores, &other_cores) == 0) {
            sched_setaffinity(0, sizeof allowed_cores, &allowed_cores);
        }
    }
}
#else
static int get_current_core(void) { return -1; }
static int get_core_count(void) { return 0; }
static void migrate_from_core(int core) { (void)core; }
#endif

static void avoid_caller_core(pool_state *pool, const waitable_counter *awaited) {
    if (awaited == &pool->unclaimed && !pool->is_oversubscribed) { /* only workers wait on it */
        migrate_from_core(pool->caller_core);
    }
}

/* Waits until `counter->value` is zero if `expects_zero`, or else until it is nonzero. */
static void wait_until(pool_state *pool, waitable_counter *counter, bool expects_zero) {
    int64_t start = 0;
    for (int spin_count = 1; (counter->value == 0) != expects_zero; spin_count++) {
        if (spin_count % SPINS_PER_CLOCK_READ != 0) {
            pause_cpu();
            continue;
        }
        avoid_caller_core(pool, counter);
        const int64_t now = get_time_nanoseconds();
        start = start != 0 ? start : now;
        if (now - start < SPIN_NANOSECONDS) {
            /* Yield only if oversubscribed: another process would keep the core for its whole time
             * slice. */
            if (pool->is_oversubscribed && now - start > YIELD_NANOSECONDS) {
                sched_yield();
            }
            continue;
        }
        pthread_mutex_lock(&counter->mutex);
        counter->sleeper_count++;
        if ((counter->value == 0) != expects_zero) {
            pthread_cond_wait(&counter->changed, &counter->mutex);
        }
        counter->sleeper_count--;
        pthread_mutex_unlock(&counter->mutex);
        start = 0; /* spin again: if it missed this job, it catches the next */
        spin_count = 0;
    }
}

/* Call after changing `counter->value`. All accesses are sequentially consistent, so either this
 * function sees the sleeper, or the sleeper sees the new value. */
static void wake_sleepers(waitable_counter *counter) {
    if (counter->sleeper_count > 0) {
        pthread_mutex_lock(&counter->mutex);
        pthread_mutex_unlock(&counter->mutex);
        pthread_cond_broadcast(&counter->changed);
    }
}

/* Runs tasks until all are claimed. Returns false if the pool is stopping. */
static bool run_unclaimed_tasks(pool_state *pool) {
    int index = pool->unclaimed.value;
    while (index > 0) {
        if (atomic_compare_exchange_weak(&pool->unclaimed.value, &index, index - 1)) {
            pool->task(pool->argument, index);
            if (--pool->unfinished.value == 0) {
                wake_sleepers(&pool->unfinished);
            }
            index = pool->unclaimed.value;
        }
    }
    return index == 0;
}

static void *run_worker(void *argument) {
    pool_state *pool = argument;
    do {
        wait_until(pool, &pool->unclaimed, false);
        avoid_caller_core(pool, &pool->unclaimed);
    } while (run_unclaimed_tasks(pool));
    return NULL;
}

static void init_counter(waitable_counter *counter) {
    counter->value = 0;
    counter->sleeper_count = 0;
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->changed, NULL);
}

static void start_workers(pool_state *pool, int thread_count) {
    init_counter(&pool->unclaimed);
    init_counter(&pool->unfinished);
    pool->start_generation = fork_generation;
    pool->is_oversubscribed = thread_count > get_core_count();
    pool->caller_core = get_current_core();
    /* Workers inherit this signal mask, so that the program's signal handlers run on its own
     * threads. */
    sigset_t worker_mask;
    sigset_t saved_mask;
    sigfillset(&worker_mask);
    const int synchronous_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    for (size_t i = 0; i < sizeof synchronous_signals / sizeof *synchronous_signals; i++) {
        sigdelset(&worker_mask, synchronous_signals[i]);
    }
    pthread_sigmask(SIG_SETMASK, &worker_mask, &saved_mask);
    pool->worker_count = 0;
    while (pool->worker_count < thread_count - 1 &&
           pthread_create(&pool->threads[pool->worker_count], NULL, run_worker, pool) == 0) {
        pool->worker_count++;
    }
    pthread_sigmask(SIG_SETMASK, &saved_mask, NULL);
}

static void parallel_for(void *context, km_task *task, void *argument, int task_count) {
    km_pool *owner = context;
    pool_state *pool = (pool_state *)owner->state;
    const unsigned current_generation = fork_generation;
    if (task_count < 2 ||
        atomic_exchange(&pool->lock_generation, current_generation) == current_generation) {
        for (int i = 0; i < task_count; i++) {
            task(argument, i);
        }
        return;
    }
    if (pool->start_generation != current_generation) {
        start_workers(pool, owner->threads.count);
    }
    pool->task = task;
    pool->argument = argument;
    atomic_store_explicit(&pool->caller_core, get_current_core(), memory_order_relaxed);
    pool->unfinished.value = task_count - 1;
    pool->unclaimed.value = task_count - 1;
    wake_sleepers(&pool->unclaimed);
    task(argument, 0);
    run_unclaimed_tasks(pool);
    wait_until(pool, &pool->unfinished, true);
    pool->lock_generation = 0;
}

km_status km_pool_start(km_pool *pool, int threads, km_error *error) {
    km_clear_error(error);
    if (!pool) {
        return KM_FAIL(KM_NULL_POINTER, "pool: expected a pointer, got NULL");
    }
    if (threads < 1 || threads > KM_POOL_MAX_THREADS) {
        return KM_FAIL(KM_INVALID_ARGUMENT, "threads: expected 1 to %d, got %d",
                       KM_POOL_MAX_THREADS, threads);
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handler);
    memset(pool, 0, sizeof *pool);
    pool->threads = (km_threads){threads, parallel_for, pool};
    start_workers((pool_state *)pool->state, threads);
    return KM_OK;
}

static void destroy_counter(waitable_counter *counter) {
    pthread_mutex_destroy(&counter->mutex);
    pthread_cond_destroy(&counter->changed);
}

void km_pool_stop(km_pool *pool) {
    pool_state *state = pool ? (pool_state *)pool->state : NULL;
    if (!state || state->start_generation != fork_generation) {
        return; /* stopped already, or its workers stayed in the parent process */
    }
    state->unclaimed.value = -1;
    wake_sleepers(&state->unclaimed);
    for (int i = 0; i < state->worker_count; i++) {
        pthread_join(state->threads[i], NULL);
    }
    destroy_counter(&state->unclaimed);
    destroy_counter(&state->unfinished);
    state->start_generation = 0;
    pool->threads.count = 1;
}
