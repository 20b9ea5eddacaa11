/* Kernels run in the default floating-point mode on every thread, and each thread's mode is
 * restored. */
#include <fenv.h>
#include <float.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "suite.h"

enum { TASK_COUNT = 2 };

typedef struct mode {
    bool rounds_to_nearest;
    bool keeps_denormals;
} mode;

static mode task_modes[TASK_COUNT];
static mode entry_mode;

/* Detects the mode by arithmetic: on x86, fegetround reads only the x87 control word. */
static mode measure_mode(void) {
    volatile float one = 1;
    volatile float denormal = FLT_MIN;
    denormal = denormal / 4;
    return (mode){one + 0.75F * FLT_EPSILON > one, denormal * 4 == FLT_MIN};
}

static mode set_non_default_mode(void) {
    fesetround(FE_TOWARDZERO);
#ifdef __SSE__
    _mm_setcsr(_mm_getcsr() | 0x8040); /* FTZ and DAZ */
#endif
    return measure_mode();
}

static void assert_mode(mode actual, mode expected) {
    ck_assert_int_eq(actual.rounds_to_nearest, expected.rounds_to_nearest);
    ck_assert_int_eq(actual.keeps_denormals, expected.keeps_denormals);
}

static void record_mode(void *modes, int index) { ((mode *)modes)[index] = measure_mode(); }

static void run_entry(const km_call *arguments) {
    entry_mode = measure_mode();
    arguments->threads.parallel_for(arguments->threads.context, record_mode, task_modes,
                                    TASK_COUNT);
}

/* Simulates an application's threads, each in a non-default mode. */
static void run_tasks_in_non_default_mode(void *context, km_task *task, void *argument,
                                          int task_count) {
    (void)context;
    for (int i = 0; i < task_count; i++) {
        const mode thread_mode = set_non_default_mode();
        task(argument, i);
        assert_mode(measure_mode(), thread_mode);
        fesetenv(FE_DFL_ENV);
    }
}

START_TEST(kernels_run_in_the_default_mode) {
    const km_tensor_type absent = {.name = "absent"};
    const km_specialization specialization = {
        .tensors = &absent, .tensor_count = 1, .run = run_entry, .alignment = 1};
    const km_specialization *const specializations[] = {&specialization};
    const km_library library = {
        .abi_version = KM_ABI_VERSION, .specializations = specializations, .count = 1};
    const km_threads threads = {TASK_COUNT, run_tasks_in_non_default_mode, NULL};
    void *const data[] = {NULL};

    const mode caller_mode = set_non_default_mode();
    ck_assert(!caller_mode.rounds_to_nearest);
    ck_assert_int_eq(km_run_first(&library, data, &(km_context){.threads = &threads}, NULL), KM_OK);
    assert_mode(measure_mode(), caller_mode);
    fesetenv(FE_DFL_ENV);
    assert_mode(entry_mode, (mode){true, true});
    for (int i = 0; i < TASK_COUNT; i++) {
        assert_mode(task_modes[i], (mode){true, true});
    }
}
END_TEST

void add_tests(TCase *tests) { tcase_add_test(tests, kernels_run_in_the_default_mode); }
