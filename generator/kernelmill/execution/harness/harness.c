/* Runs one specialization through the public API, as an application would.
 *
 * Bare metal has no command line, so all I/O uses files in the working directory: `job` has the
 * parameters, `inputs` has the concatenated input tensors, and `outputs` receives the results.
 * Measurements are printed as "name: values". */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "counters.h"
#include "kernelmill/kernelmill.h"
#if HOSTED
#include "kernelmill/pool.h"
#endif

extern const km_library LIBRARY;

enum { VERIFY, BENCH };
enum { GUARD_BYTES = 64, GUARD_VALUE = 0xFF /* a NaN in every dtype */, MAX_SAMPLE_COUNT = 101 };

typedef struct harness_job {
    int32_t mode, id, batch, thread_count, step_count, milliseconds;
} harness_job;

typedef struct harness_session {
    km_plan plan;
    int tensor_count;
    void **data;
    size_t *bytes;
    km_context context;
} harness_session;

static km_error error;

static void require(bool condition, const char *error_message) {
    if (!condition) {
        printf("%s\n", error_message);
        exit(EXIT_FAILURE);
    }
}

static void check_status(km_status status) {
    require(status == KM_OK, error.message[0] ? error.message : km_status_name(status));
}

/* Returns a buffer between two guard regions; it is never freed. It is aligned to a cache line, as
 * a well-tuned application's tensors are. */
static void *allocate_guarded(size_t bytes) {
    const size_t total_bytes = (bytes / GUARD_BYTES + 3) * GUARD_BYTES;
    char *block = total_bytes > bytes ? aligned_alloc(GUARD_BYTES, total_bytes) : NULL;
    require(block, "the tensors and the workspace do not fit in this machine's memory");
    return (char *)memset(block, GUARD_VALUE, total_bytes) + GUARD_BYTES;
}

static void check_guards(const void *buffer, size_t bytes) {
    const unsigned char *before = (const unsigned char *)buffer - GUARD_BYTES;
    const unsigned char *after = (const unsigned char *)buffer + bytes;
    for (int i = 0; i < GUARD_BYTES; ++i) {
        require(before[i] == GUARD_VALUE && after[i] == GUARD_VALUE,
                "a byte outside a buffer was written");
    }
}

static void transfer_bytes(int file, void *buffer, size_t bytes, bool is_write) {
    for (char *cursor = buffer; bytes > 0;) {
        const ssize_t transferred_bytes =
            is_write ? write(file, cursor, bytes) : read(file, cursor, bytes);
        require(transferred_bytes > 0, "cannot read or write the harness's files");
        cursor += transferred_bytes;
        bytes -= (size_t)transferred_bytes;
    }
}

static bool is_output(const harness_session *session, int tensor_index) {
    return session->plan.specialization->tensors[tensor_index].flags & KM_OUTPUT;
}

/* Builds descriptors from the tensor types of specialization `job->id` and plans with them, so that
 * the runtime's selection is tested too. */
static void plan_session(harness_session *session, const harness_job *job) {
    const km_specialization *const *cursor = LIBRARY.specializations;
    while ((*cursor)->id != (uint32_t)job->id) {
        ++cursor;
    }
    const km_specialization *specialization = *cursor;
    const size_t tensor_count = (size_t)specialization->tensor_count;
    km_tensor *tensors = allocate_guarded(tensor_count * sizeof(km_tensor));
    const km_tensor **tensor_pointers = allocate_guarded(tensor_count * sizeof(km_tensor *));
    *session = (harness_session){.tensor_count = specialization->tensor_count,
                                 .data = allocate_guarded(tensor_count * sizeof(void *)),
                                 .bytes = allocate_guarded(tensor_count * sizeof(size_t))};
    for (size_t i = 0; i < tensor_count; ++i) {
        const km_tensor_type *type = &specialization->tensors[i];
        const int32_t batch_size = type->flags & KM_BATCHED ? job->batch : 1;
        tensors[i] = (km_tensor){.dtype = type->dtype, .layout = type->layout, .rank = type->rank};
        for (int axis = 0; axis < type->rank; ++axis) {
            tensors[i].shape[axis] = (ptrdiff_t)type->shape[axis] * (axis ? 1 : batch_size);
        }
        tensor_pointers[i] = type->flags & KM_PRESENT ? &tensors[i] : NULL;
        session->bytes[i] = tensor_pointers[i] ? type->bytes * (size_t)batch_size : 0;
        session->data[i] = tensor_pointers[i] ? allocate_guarded(session->bytes[i]) : NULL;
    }
    check_status(km_plan_call(&session->plan, &LIBRARY, specialization->op, tensor_pointers,
                              session->tensor_count, specialization->attributes, &error));
}

static void read_inputs(const harness_session *session) {
    const int file = open("inputs", O_RDONLY);
    for (int i = 0; i < session->tensor_count; ++i) {
        transfer_bytes(file, session->data[i], is_output(session, i) ? 0 : session->bytes[i],
                       false);
    }
    close(file);
}

static void prepare_context(harness_session *session, int thread_count, bool is_packed) {
    session->context =
        (km_context){.workspace_bytes = km_workspace_size(&session->plan, thread_count, is_packed)};
    session->context.workspace = allocate_guarded(session->context.workspace_bytes);
#if HOSTED
    static km_pool pool;
    if (thread_count > 1) {
        check_status(km_pool_start(&pool, thread_count, &error));
        session->context.threads = &pool.threads;
    }
#endif
    const size_t bytes = km_packed_size(&session->plan);
    if (is_packed && bytes > 0) {
        void *weights = allocate_guarded(bytes);
        check_status(km_pack(&session->plan, session->data, weights, bytes, NULL, &error));
        check_guards(weights, bytes);
        session->context.weights = weights;
        session->context.weights_bytes = bytes;
    }
}

static void run_session(void *argument) {
    const harness_session *session = argument;
    check_status(km_run(&session->plan, session->data, &session->context, &error));
}

/* Appends every tensor, including the inputs, to `file`, then refills the outputs with NaN. */
static void write_tensors(const harness_session *session, int file) {
    check_guards(session->context.workspace, session->context.workspace_bytes);
    for (int i = 0; i < session->tensor_count; ++i) {
        if (session->data[i]) {
            check_guards(session->data[i], session->bytes[i]);
            transfer_bytes(file, session->data[i], session->bytes[i], true);
            memset(session->data[i], GUARD_VALUE, is_output(session, i) ? session->bytes[i] : 0);
        }
    }
}

/* Runs with unpacked weights on one thread, then with packed weights on `job->thread_count`
 * threads. */
static void run_verification(harness_session *session, const harness_job *job) {
    const int file = open("outputs", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    prepare_context(session, 1, false);
    printf("stack: %lu\n", (unsigned long)measure_stack_depth(run_session, session));
    write_tensors(session, file);
    if (job->thread_count > 1 || km_packed_size(&session->plan) > 0) {
        prepare_context(session, job->thread_count, true);
        run_session(session);
        write_tensors(session, file);
    }
    close(file);
}

static void record_step_time(void *step_times, int step) {
    ((double *)step_times)[step] = read_lap_time();
}

/* Each sample is the time of one untraced run, then the time of each step of a traced run. */
static void run_benchmark(harness_session *session, const harness_job *job) {
    prepare_context(session, job->thread_count, true);
    double *step_times = allocate_guarded((size_t)job->step_count * sizeof(double));
    double remaining_time = job->milliseconds * 1e-3;
    int repeat_count = 1;
    for (int sample = 0; sample < MAX_SAMPLE_COUNT && (sample == 0 || remaining_time > 0);
         ++sample) {
        session->context.trace = NULL;
        read_lap_time();
        for (int i = 0; i < repeat_count; ++i) {
            run_session(session);
        }
        const double total_time = read_lap_time();
        session->context.trace = record_step_time;
        session->context.trace_context = step_times;
        read_lap_time();
        run_session(session);
        printf("sample: %.9g", total_time / repeat_count);
        for (int step = 0; step < job->step_count; ++step) {
            printf(" %.9g", step_times[step]);
        }
        printf("\n");
        remaining_time -= total_time + total_time / repeat_count;
        /* Repeat short runs, so that the cost of reading the clock is negligible. */
        repeat_count *= total_time < 2e-4 ? 4 : 1;
    }
}

int main(void) {
    static harness_session session;
    harness_job job;
    transfer_bytes(open("job", O_RDONLY), &job, sizeof job, false);
    plan_session(&session, &job);
    read_inputs(&session);
    (job.mode == VERIFY ? run_verification : run_benchmark)(&session, &job);
    return EXIT_SUCCESS;
}
