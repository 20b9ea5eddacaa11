/* Packing and running. All checks precede the first write.
 *
 * The workspace holds, each aligned: the staged tensors, the packed weights if this call packs
 * them, and the kernels' buffers. */
#include "internal.h"

#include "float_mode.h"

/* The state of one call of `km_pack` or `km_run`. */
typedef struct job {
    const km_plan *plan;
    void *const *data;
    int phases; /* KM_PACK_READS, KM_RUN_USES or both: the entry points to call */
    km_address_range workspace;
    km_address_range weights;
    km_call call;
} job;

static size_t round_up_to_alignment(const km_specialization *specialization, size_t bytes) {
    return bytes + km_get_alignment_padding(bytes, specialization->alignment);
}

static size_t get_aligned_workspace_size(const km_plan *plan, int thread_count, bool is_packed) {
    const km_specialization *specialization = plan->specialization;
    const size_t bytes = km_saturating_multiply_add(
        plan->workspace_bytes, round_up_to_alignment(specialization, specialization->packed_bytes),
        !is_packed);
    return km_saturating_multiply_add(bytes, specialization->thread_bytes,
                                      thread_count > 1 ? (size_t)thread_count - 1 : 0);
}

size_t km_workspace_size(const km_plan *plan, int threads, bool packed) {
    if (!plan || !plan->specialization) {
        return 0;
    }
    const size_t bytes = get_aligned_workspace_size(plan, threads, packed);
    return km_saturating_multiply_add(bytes, plan->specialization->alignment - 1U, bytes != 0);
}

size_t km_packed_size(const km_plan *plan) {
    const km_specialization *specialization = plan ? plan->specialization : NULL;
    return specialization && specialization->pack
               ? specialization->alignment - 1U + KM_WEIGHTS_HEADER_BYTES +
                     specialization->packed_bytes
               : 0;
}

/* Sets `*range` to the first `required_bytes` aligned bytes of the caller's `buffer`. `name` is the
 * argument's name in messages. */
static km_status reserve_aligned_range(km_address_range *range, const void *buffer,
                                       size_t buffer_bytes, size_t required_bytes, size_t alignment,
                                       const char *name, km_error *error) {
    const size_t padding = km_get_alignment_padding((uintptr_t)buffer, alignment);
    range->start = (uintptr_t)buffer + padding;
    range->end = range->start + required_bytes;
    if (required_bytes != 0 && !buffer) {
        return KM_FAIL(KM_NULL_POINTER, "%s: expected %zu bytes, got NULL", name,
                       km_saturating_multiply_add(required_bytes, alignment - 1, 1));
    }
    if (required_bytes != 0 && (buffer_bytes < padding || buffer_bytes - padding < required_bytes ||
                                required_bytes == SIZE_MAX)) {
        return KM_FAIL(KM_BUFFER_TOO_SMALL, "%s_bytes: expected at least %zu, got %zu", name,
                       km_saturating_multiply_add(required_bytes, padding, 1), buffer_bytes);
    }
    return KM_OK;
}

static char *cast_to_pointer(uintptr_t value) { return (char *)value; } // NOLINT(*-no-int-to-ptr)

static bool ranges_overlap(km_address_range a, km_address_range b) {
    return (a.start > b.start ? a.start : b.start) < (a.end < b.end ? a.end : b.end);
}

static km_status check_tensors(const job *job, km_error *error) {
    const km_plan *plan = job->plan;
    const km_tensor_type *types = plan->specialization->tensors;
    const bool is_packing = job->phases == KM_PACK_READS;
    const int required_flag = is_packing ? KM_PACK_READS : KM_PRESENT;
    if (ranges_overlap(job->workspace, job->weights)) {
        return KM_FAIL(KM_INVALID_ARGUMENT,
                       "workspace: expected memory of its own, got an overlap with the weights");
    }
    for (int i = 0; i < plan->specialization->tensor_count; i++) {
        if (!(types[i].flags & required_flag)) {
            continue;
        }
        if (!job->data[i]) {
            return KM_FAIL(KM_NULL_POINTER, "%s: expected data, got NULL", types[i].name);
        }
        const size_t element_size = km_get_element_size(types[i].dtype);
        if (km_get_alignment_padding((uintptr_t)job->data[i], element_size) != 0) {
            return KM_FAIL(KM_INVALID_ARGUMENT,
                           "%s: expected an address that is a multiple of %zu, got %zu",
                           types[i].name, element_size, (size_t)(uintptr_t)job->data[i]);
        }
        const km_address_range range = km_get_tensor_range(plan, i, job->data[i]);
        const bool is_output = types[i].flags & KM_OUTPUT;
        const char *overlapping_name = NULL;
        if (ranges_overlap(range, job->workspace)) {
            overlapping_name = "the workspace";
        } else if ((is_output || is_packing) && ranges_overlap(range, job->weights)) {
            overlapping_name = "the weights";
        }
        /* Outputs follow the inputs in the tensor list. Staged inputs are copied before the kernels
         * run and staged outputs after, so an input and an output may overlap if either is
         * staged. */
        for (int k = 0; is_output && k < i; k++) {
            const bool may_overlap =
                !(types[k].flags & KM_OUTPUT) && (km_is_staged(plan, i) || km_is_staged(plan, k));
            if (types[k].flags && !may_overlap &&
                ranges_overlap(range, km_get_tensor_range(plan, k, job->data[k]))) {
                overlapping_name = types[k].name;
            }
        }
        if (overlapping_name) {
            return KM_FAIL(KM_INVALID_ARGUMENT,
                           "%s: expected memory of its own, got an overlap with %s", types[i].name,
                           overlapping_name);
        }
    }
    return KM_OK;
}

/* Finds and validates the library's constants: linked in, or else the caller's copy of the weight
 * file. */
static km_status find_constants(job *job, const km_context *context, km_error *error) {
    const km_library *library = job->plan->library;
    const char *image = library->constants;
    size_t bytes = library->constants_bytes;
    if (bytes == 0) {
        return KM_OK;
    }
    if (!image) {
        image = context->weights;
        if (!image) {
            return KM_FAIL(KM_NULL_POINTER,
                           "weights: expected the contents of %s.weights, got NULL", library->name);
        }
        if (km_get_alignment_padding((uintptr_t)image, job->plan->specialization->alignment) != 0) {
            return KM_FAIL(KM_INVALID_ARGUMENT,
                           "weights: expected an address that is a multiple of %d, got %zu",
                           job->plan->specialization->alignment, (size_t)(uintptr_t)image);
        }
        job->weights = (km_address_range){(uintptr_t)image, (uintptr_t)image + bytes};
        bytes = context->weights_bytes;
    }
    KM_TRY(km_check_weights(image, bytes, library, NULL, error));
    job->call.constants = image + KM_WEIGHTS_HEADER_BYTES;
    if (job->plan->specialization->has_checksum &&
        !library->verify_constants(job->call.constants)) {
        return KM_FAIL(KM_INVALID_ARGUMENT,
                       "weights: expected the checksum of %s.weights, got damaged constants",
                       library->name);
    }
    return KM_OK;
}

typedef struct closure {
    km_task *task;
    void *argument;
} closure;

/* Calls the `closure` at `argument` in the default floating-point mode, then restores the thread's
 * mode. */
static void call_in_default_mode(void *argument, int index) {
    const closure *callee = argument;
    const km_float_mode saved_mode = km_get_float_mode();
    const km_float_mode difference = (saved_mode ^ KM_DEFAULT_FLOAT_MODE) & KM_FLOAT_MODE_MASK;
    if (difference) {
        km_set_float_mode(saved_mode ^ difference);
    }
    callee->task(callee->argument, index);
    if (difference) {
        km_set_float_mode(saved_mode);
    }
}

/* `context` is the caller's `km_threads`. Each thread has its own floating-point mode, so every
 * task sets it. */
static void run_parallel_tasks(void *context, km_task *task, void *argument, int task_count) {
    const km_threads *threads = context;
    threads->parallel_for(threads->context, call_in_default_mode, &(closure){task, argument},
                          task_count);
}

static km_status set_threads(job *job, const km_threads *threads, km_error *error) {
    const int thread_count = threads ? threads->count : 1;
    job->call.threads = (km_threads){thread_count, run_parallel_tasks, (void *)threads};
    if (thread_count < 1) {
        return KM_FAIL(KM_INVALID_ARGUMENT, "threads: expected a count of at least 1, got %d",
                       thread_count);
    }
    if (thread_count > 1 && !threads->parallel_for) {
        return KM_FAIL(KM_NULL_POINTER, "threads: expected a parallel_for, got NULL");
    }
    return KM_OK;
}

static void run_job(void *argument, int index) {
    (void)index;
    job *job = argument;
    const km_plan *plan = job->plan;
    const km_specialization *specialization = plan->specialization;
    char *next_buffer = cast_to_pointer(job->workspace.start);
    void *dense[KM_MAX_STAGED] = {NULL};
    job->call.tensors = plan->staged ? dense : job->data;
    for (int i = 0; plan->staged && i < specialization->tensor_count; i++) {
        const int flags = specialization->tensors[i].flags;
        dense[i] = job->data[i];
        if (km_is_staged(plan, i) && (flags & job->phases)) {
            dense[i] = next_buffer;
            next_buffer += round_up_to_alignment(
                specialization, km_get_tensor_bytes(plan, &specialization->tensors[i]));
            if (!(flags & KM_OUTPUT)) {
                km_copy_staged_tensor(plan, i, job->data[i], dense[i]);
            }
        }
    }
    if (job->phases & KM_PACK_READS) {
        if (!job->call.weights) {
            job->call.weights = next_buffer;
            next_buffer = cast_to_pointer(
                (uintptr_t)next_buffer +
                round_up_to_alignment(specialization, specialization->packed_bytes));
        }
        specialization->pack(&job->call);
    }
    if (job->phases & KM_RUN_USES) {
        job->call.workspace = next_buffer;
        specialization->run(&job->call);
        for (int i = 0; plan->staged && i < specialization->tensor_count; i++) {
            if (km_is_staged(plan, i) && (specialization->tensors[i].flags & KM_OUTPUT)) {
                km_copy_staged_tensor(plan, i, job->data[i], job->call.tensors[i]);
            }
        }
    }
}

/* If `is_packing`, only packs into `weights`. Otherwise runs, and first packs into the workspace if
 * `weights` is NULL. */
static km_status validate_and_run(const km_plan *plan, void *const *data, bool is_packing,
                                  const void *weights, size_t weights_bytes,
                                  const km_context *context, km_error *error) {
    km_clear_error(error);
    if (!plan || !data) {
        return KM_FAIL(KM_NULL_POINTER, "%s: expected a pointer, got NULL", plan ? "data" : "plan");
    }
    const km_specialization *specialization = plan->specialization;
    if (!specialization) {
        return KM_FAIL(KM_INVALID_ARGUMENT,
                       "plan: expected one that was made, got one that failed");
    }
    if (is_packing && !specialization->pack) {
        return KM_OK;
    }
    static const km_context empty_context;
    context = context ? context : &empty_context;
    const bool is_packed = specialization->pack && (is_packing || weights);
    job job = {.plan = plan,
               .data = data,
               .call = {.batch = plan->batch,
                        .trace = context->trace,
                        .trace_context = context->trace_context}};
    job.phases = is_packing                           ? KM_PACK_READS
                 : specialization->pack && !is_packed ? KM_PACK_READS | KM_RUN_USES
                                                      : KM_RUN_USES;
    KM_TRY(set_threads(&job, context->threads, error));
    KM_TRY(find_constants(&job, context, error));
    if (is_packed) {
        KM_TRY(reserve_aligned_range(&job.weights, weights, weights_bytes,
                                     KM_WEIGHTS_HEADER_BYTES + specialization->packed_bytes,
                                     specialization->alignment, is_packing ? "packed" : "weights",
                                     error));
        job.call.weights = cast_to_pointer(job.weights.start + KM_WEIGHTS_HEADER_BYTES);
        if (!is_packing) {
            KM_TRY(km_check_weights(cast_to_pointer(job.weights.start), SIZE_MAX, plan->library,
                                    specialization, error));
        }
    }
    size_t required_bytes = get_aligned_workspace_size(plan, job.call.threads.count, is_packed);
    if (is_packing) {
        required_bytes = 0;
        for (int i = 0; i < specialization->tensor_count; i++) {
            const bool is_copied =
                km_is_staged(plan, i) && (specialization->tensors[i].flags & KM_PACK_READS);
            required_bytes +=
                is_copied ? round_up_to_alignment(specialization, specialization->tensors[i].bytes)
                          : 0;
        }
    }
    KM_TRY(reserve_aligned_range(&job.workspace, context->workspace, context->workspace_bytes,
                                 required_bytes, specialization->alignment, "workspace", error));
    KM_TRY(check_tensors(&job, error));
    if (is_packing) {
        km_write_weights_header(cast_to_pointer(job.weights.start), plan->library, specialization);
    }
    call_in_default_mode(&(closure){run_job, &job}, 0);
    return KM_OK;
}

km_status km_pack(const km_plan *plan, void *const *data, void *packed, size_t packed_bytes,
                  const km_context *context, km_error *error) {
    return validate_and_run(plan, data, true, packed, packed_bytes, context, error);
}

km_status km_run(const km_plan *plan, void *const *data, const km_context *context,
                 km_error *error) {
    return validate_and_run(plan, data, false, context ? context->weights : NULL,
                            context ? context->weights_bytes : 0, context, error);
}
