/* Times planning, the argument checks of a run, and dispatch to the thread pool. dispatch.py builds
 * this. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernelmill/pool.h"
#include "thousand.h"

enum { SPECIALIZATION_COUNT = 1000, TENSOR_COUNT = 5, SAMPLE_COUNT = 101, CALL_COUNT = 1000 };

static km_tensor requests[SPECIALIZATION_COUNT][TENSOR_COUNT];
static int random_indices[CALL_COUNT];
static km_plan plan;
static km_pool pool;

static double get_time_nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

static void plan_specialization(int index) {
    const km_tensor *tensors = requests[index];
    const km_specialization *expected = thousand_library.specializations[index];
    const km_conv2d_attributes attributes = {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 1, KM_NONE, 0};
    if (km_conv2d_plan(&plan, &thousand_library, tensors, tensors + 1, tensors + 2, NULL,
                       tensors + 4, &attributes, NULL) ||
        plan.specialization != expected) {
        abort();
    }
}

static void plan_same_specialization(int call_index) {
    plan_specialization(random_indices[call_index / CALL_COUNT]);
}

static void plan_random_specialization(int call_index) {
    plan_specialization(random_indices[call_index]);
}

/* The programs are empty, so the addresses are never accessed: they only must not overlap. */
static void run_empty_program(int call_index) {
    (void)call_index;
    static void *const data[] = {(void *)0x10000000, (void *)0x20000000, (void *)0x30000000, NULL,
                                 (void *)0x40000000};
    if (km_run(&plan, data, NULL, NULL)) {
        abort();
    }
}

/* A barrier for two tasks, so the loop finishes only after a worker has started one. */
static void wait_at_barrier(void *arrived_count, int index) {
    (void)index;
    for (++*(atomic_int *)arrived_count; *(atomic_int *)arrived_count < 2;) {
    }
}

static void dispatch_to_pool(int call_index) {
    (void)call_index;
    atomic_int arrived_count = 0;
    pool.threads.parallel_for(pool.threads.context, wait_at_barrier, &arrived_count, 2);
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_median_time(const char *name, void (*function)(int), int call_count,
                              long pause_nanoseconds) {
    double times[SAMPLE_COUNT];
    for (int sample = 0; sample < SAMPLE_COUNT; sample++) {
        for (int i = 0; i < CALL_COUNT; i++) {
            random_indices[i] = rand() % SPECIALIZATION_COUNT; // NOLINT(cert-msc*)
        }
        nanosleep(&(struct timespec){0, pause_nanoseconds}, NULL);
        const double start = get_time_nanoseconds();
        for (int call_index = 0; call_index < call_count; call_index++) {
            function(call_index);
        }
        times[sample] = (get_time_nanoseconds() - start) / call_count;
    }
    qsort(times, SAMPLE_COUNT, sizeof *times, compare_doubles);
    printf("%-58s %7.0f ns\n", name, times[SAMPLE_COUNT / 2]);
}

int main(void) {
    if (thousand_library.count != SPECIALIZATION_COUNT) {
        abort();
    }
    for (int index = 0; index < SPECIALIZATION_COUNT; index++) {
        for (int i = 0; i < TENSOR_COUNT; i++) {
            const km_tensor_type *type = &thousand_library.specializations[index]->tensors[i];
            requests[index][i] =
                (km_tensor){NULL, type->dtype, type->layout, type->rank, {0}, NULL};
            for (int axis = 0; axis < type->rank; axis++) {
                requests[index][i].shape[axis] =
                    axis == 0 && (type->flags & KM_BATCHED) ? 3 : type->shape[axis];
            }
        }
    }
    print_median_time("plan, among 1,000 specializations: one again and again",
                      plan_same_specialization, CALL_COUNT, 0);
    print_median_time("plan, among 1,000 specializations: any, at random",
                      plan_random_specialization, CALL_COUNT, 0);
    print_median_time("the checks of a run", run_empty_program, CALL_COUNT, 0);
    if (km_pool_start(&pool, 2, NULL)) {
        abort();
    }
    print_median_time("a parallel loop's start and end, with a worker that spins", dispatch_to_pool,
                      CALL_COUNT, 0);
    print_median_time("the same with one that sleeps", dispatch_to_pool, 1, 2000000);
    km_pool_stop(&pool);
    return 0;
}
