/* The thread pool, and one plan run by several threads at once. */
#define _POSIX_C_SOURCE 200809L // NOLINT(bugprone-reserved-identifier)

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "fixture.h"
#include "kernelmill/pool.h"
#include "suite.h"

enum { THREAD_COUNT = 3, CALLER_COUNT = 4, OUTPUT = 4 };

static km_pool pool;

static void set_up_fixture(void) {
    ck_assert_int_eq(km_pool_start(&pool, THREAD_COUNT, NULL), KM_OK);
}

static void tear_down_fixture(void) { km_pool_stop(&pool); }

static void parallel_for(km_task *task, void *argument, int task_count) {
    pool.threads.parallel_for(pool.threads.context, task, argument, task_count);
}

static void sleep_past_spin_timeout(void) { nanosleep(&(struct timespec){0, 5000000}, NULL); }

static void increment_count(void *counts, int index) { ((int *)counts)[index]++; }

START_TEST(each_task_runs_once) {
    int counts[40] = {0};
    for (int iteration = 0; iteration < 2000; iteration++) {
        parallel_for(increment_count, counts, iteration % COUNT(counts));
    }
    for (int i = 0; i < COUNT(counts); i++) {
        ck_assert_int_eq(counts[i], 50 * (ptrdiff_t)(COUNT(counts) - 1 - i));
    }
}
END_TEST

/* A barrier of THREAD_COUNT tasks, which finish only if each runs on its own thread. */
typedef struct task_barrier {
    atomic_int arrived_count;
} task_barrier;

static void wait_at_barrier(void *argument, int index) {
    task_barrier *barrier = argument;
    for (barrier->arrived_count++; barrier->arrived_count < THREAD_COUNT;) {
        sched_yield();
    }
    if (index > 0) {
        sleep_past_spin_timeout();
    }
}

START_TEST(sleeping_workers_wake_for_tasks) {
    for (int iteration = 0; iteration < 3; iteration++) {
        sleep_past_spin_timeout();
        task_barrier barrier = {0};
        parallel_for(wait_at_barrier, &barrier, THREAD_COUNT);
        ck_assert_int_eq(barrier.arrived_count, THREAD_COUNT);
    }
}
END_TEST

static void run_nested_loop(void *counts, int index) {
    parallel_for(increment_count, ((int(*)[5])counts)[index], 5);
}

START_TEST(nested_parallel_for_runs_each_task_once) {
    int counts[4][5] = {{0}};
    parallel_for(run_nested_loop, counts, 4);
    for (int i = 0; i < 20; i++) {
        ck_assert_int_eq(counts[i / 5][i % 5], 1);
    }
}
END_TEST

static void run_barrier_in_forked_child(void *status, int index) {
    if (index != 0) {
        return;
    }
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        task_barrier barrier = {0};
        parallel_for(wait_at_barrier, &barrier, THREAD_COUNT);
        km_pool_stop(&pool);
        _exit(0);
    }
    waitpid(child, status, 0);
}

START_TEST(forked_child_starts_new_workers) {
    int idle_pool_status = -1;
    int busy_pool_status = -1;
    run_barrier_in_forked_child(&idle_pool_status, 0);
    parallel_for(run_barrier_in_forked_child, &busy_pool_status, 2);
    ck_assert_int_eq(idle_pool_status, 0);
    ck_assert_int_eq(busy_pool_status, 0);
}
END_TEST

static test_call *baseline;

static void *run_shared_plan(void *argument) {
    test_call *call = argument;
    bool is_correct = true;
    for (int iteration = 0; iteration < 10; iteration++) {
        memset(call->data[OUTPUT], POISON_BYTE, call->bytes[OUTPUT]);
        is_correct &= km_run(&baseline->plan, call->data, &call->context, NULL) == KM_OK;
        is_correct &= memcmp(call->data[OUTPUT], baseline->data[OUTPUT], call->bytes[OUTPUT]) == 0;
    }
    return is_correct ? call : NULL;
}

START_TEST(concurrent_callers_share_plan_weights_and_pool) {
    baseline = create_call(&fixture_only_large, 0, 1);
    ASSERT_OK(baseline, plan_call(baseline) || pack_weights(baseline) || run_call(baseline));
    pthread_t callers[CALLER_COUNT];
    for (int i = 0; i < CALLER_COUNT; i++) {
        test_call *call = create_call(&fixture_only_large, 0, 1);
        call->plan = baseline->plan;
        call->context = baseline->context;
        call->context.threads = &pool.threads;
        allocate_workspace(call);
        ck_assert_int_eq(pthread_create(&callers[i], NULL, run_shared_plan, call), 0);
    }
    for (int i = 0; i < CALLER_COUNT; i++) {
        void *call = NULL;
        pthread_join(callers[i], &call);
        ck_assert_ptr_nonnull(call);
        free_call(call);
    }
    free_call(baseline);
}
END_TEST

START_TEST(invalid_arguments_are_rejected) {
    km_pool other_pool;
    ck_assert_int_eq(km_pool_start(NULL, 2, NULL), KM_NULL_POINTER);
    ck_assert_int_eq(km_pool_start(&other_pool, 0, NULL), KM_INVALID_ARGUMENT);
    ck_assert_int_eq(km_pool_start(&other_pool, KM_POOL_MAX_THREADS + 1, NULL),
                     KM_INVALID_ARGUMENT);
    km_pool_stop(NULL);
    km_pool_stop(&pool); /* the fixture stops it a second time */
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up_fixture, tear_down_fixture);
    tcase_add_test(tests, each_task_runs_once);
    tcase_add_test(tests, sleeping_workers_wake_for_tasks);
    tcase_add_test(tests, nested_parallel_for_runs_each_task_once);
    tcase_add_test(tests, concurrent_callers_share_plan_weights_and_pool);
    tcase_add_test(tests, invalid_arguments_are_rejected);
    /* Sanitizers do not support threads that start in the child of a threaded process. */
    if (!getenv("KM_SANITIZED")) {
        tcase_add_test(tests, forked_child_starts_new_workers);
    }
}
