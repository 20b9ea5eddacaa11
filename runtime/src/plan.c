/* Selects the specialization for a call. A call that matches a specialization is valid, so only a
 * call without a match is validated further. */
#include "internal.h"

#define C0 16

_Static_assert(sizeof(km_plan) <= 1024, "bindings set aside this much for a plan");

size_t km_saturating_multiply_add(size_t a, size_t b, size_t c) {
    const size_t limit = PTRDIFF_MAX;
    return a > limit || (c != 0 && b > (limit - a) / c) ? SIZE_MAX : a + b * c;
}

/* Returns the simplest layout with the same element order as `layout`, for the shape of
 * `tensor`. */
static int get_simplest_layout(const km_tensor *tensor, int layout) {
    if (tensor->rank < 2) {
        return layout == KM_CHANNELS_LAST ? KM_PLAIN : layout;
    }
    const ptrdiff_t channel_count = tensor->shape[1];
    int last_spatial_axis = 0; /* the last spatial axis with an extent above 1, or 0 */
    for (int axis = 2; axis < tensor->rank; axis++) {
        last_spatial_axis = tensor->shape[axis] == 1 ? last_spatial_axis : axis;
    }
    const bool are_blocks_contiguous =
        last_spatial_axis == 0 || last_spatial_axis < tensor->rank - 2;
    if (layout == KM_BLOCKED &&
        (channel_count == C0 || (channel_count % C0 == 0 && are_blocks_contiguous))) {
        layout = KM_CHANNELS_LAST;
    }
    return layout == KM_CHANNELS_LAST && (channel_count == 1 || last_spatial_axis == 0) ? KM_PLAIN
                                                                                        : layout;
}

bool km_is_layout_equivalent(const km_tensor *tensor, int layout) {
    return tensor->layout == layout ||
           get_simplest_layout(tensor, tensor->layout) == get_simplest_layout(tensor, layout);
}

/* The generator computes each `km_specialization.key` with the same hash function. */
static uint32_t combine_hash(uint32_t hash, uint32_t word) {
    return (hash ^ word) * 0x9E3779B1U + (hash >> 15);
}

/* Excludes the layouts, since different layouts can be equivalent, and the leading extents. */
static uint32_t hash_request(const km_request *request) {
    uint32_t hash = (uint32_t)request->op;
    for (int i = 0; i < km_signatures[request->op].word_count; i++) {
        hash = combine_hash(hash, km_read_word(request->attributes, i));
    }
    for (int i = 0; i < request->tensor_count; i++) {
        const km_tensor *tensor = request->tensors[i];
        hash = combine_hash(hash, tensor ? (uint32_t)tensor->dtype + 1 : 0);
        for (int axis = 1; tensor && axis < tensor->rank && axis < KM_MAX_RANK; axis++) {
            hash = combine_hash(hash, (uint32_t)tensor->shape[axis]);
        }
    }
    return hash;
}

/* Returns the batch size at which `specialization` matches `request`, or 0 if it does not match. */
static ptrdiff_t match_specialization(const km_specialization *specialization,
                                      const km_request *request) {
    if (specialization->op != request->op ||
        specialization->tensor_count != request->tensor_count) {
        return 0;
    }
    ptrdiff_t batch = 0;
    for (int i = 0; i < request->tensor_count; i++) {
        const km_tensor *tensor = request->tensors[i];
        const km_tensor_type *type = &specialization->tensors[i];
        if (!tensor != !type->flags) {
            return 0;
        }
        if (!tensor) {
            continue;
        }
        if (tensor->dtype != type->dtype || tensor->rank != type->rank ||
            !km_is_layout_equivalent(tensor, type->layout)) {
            return 0;
        }
        int axis = 0;
        if (type->flags & KM_BATCHED) {
            if (tensor->shape[0] < 1 || (batch != 0 && batch != tensor->shape[0])) {
                return 0;
            }
            batch = tensor->shape[axis++];
        }
        for (; axis < type->rank; axis++) {
            if (tensor->shape[axis] != type->shape[axis]) {
                return 0;
            }
        }
    }
    for (int i = 0; i < km_signatures[specialization->op].word_count; i++) {
        if (specialization->attributes[i] != km_read_word(request->attributes, i)) {
            return 0;
        }
    }
    return batch != 0 ? batch : 1;
}

/* Returns the index of the first specialization whose key is at least `key`, by branchless binary
 * search. */
static int find_lower_bound(const km_library *library, uint32_t key) {
    int first = 0;
    for (int count = library->count; count > 0; count /= 2) {
        const int half = count / 2;
        first += library->specializations[first + half]->key < key ? count - half : 0;
    }
    return first;
}

static km_status reset_plan(km_plan *plan, const km_library *library, km_error *error) {
    km_clear_error(error);
    if (plan) {
        plan->library = library;
        plan->specialization = NULL;
    }
    if (!plan || !library) {
        return KM_FAIL(KM_NULL_POINTER, "%s: expected a pointer, got NULL",
                       plan ? "library" : "plan");
    }
    if (library->abi_version != KM_ABI_VERSION) {
        return KM_FAIL(KM_VERSION_MISMATCH,
                       "library: expected ABI version %d, got %lld; generate all of a program's "
                       "libraries with one kernelmill",
                       KM_ABI_VERSION, (long long)library->abi_version);
    }
    return KM_OK;
}

static km_status check_pointers(const km_request *request, bool requires_data, km_error *error) {
    if (request->op < 0 || request->op > KM_MODEL) {
        return KM_FAIL(KM_INVALID_ARGUMENT, "op: expected a km_operator, got %d", request->op);
    }
    const km_signature *signature = &km_signatures[request->op];
    if (request->op == KM_MODEL ? request->tensor_count < 1
                                : request->tensor_count != signature->tensor_count) {
        return KM_FAIL(KM_INVALID_ARGUMENT,
                       "count: expected the number of tensors that %s takes, got %d",
                       km_get_operator_name(request->op), request->tensor_count);
    }
    if (!request->tensors || (!request->attributes && signature->word_count != 0)) {
        return KM_FAIL(KM_NULL_POINTER, "%s: expected a pointer, got NULL",
                       request->tensors ? "attributes" : "tensors");
    }
    unsigned optional_mask = signature->optional_mask;
    for (int i = 0; i < request->tensor_count; i++, optional_mask >>= 1) {
        const km_tensor *tensor = request->tensors[i];
        if (tensor ? requires_data && !tensor->data : !(optional_mask & 1)) {
            return KM_FAIL(KM_NULL_POINTER, "%s: expected %s, got NULL",
                           km_get_tensor_name(request, i), tensor ? "data" : "a tensor");
        }
    }
    return KM_OK;
}

/* `tensors` may be NULL if all tensors are dense. */
static km_status fill_plan(km_plan *plan, const km_specialization *specialization, ptrdiff_t batch,
                           const km_tensor *const *tensors, km_error *error) {
    if (!km_cpu_supports(specialization->cpu)) {
        return KM_FAIL(KM_UNSUPPORTED_CPU,
                       "%s: expected a CPU and an operating system that support %s; generate the "
                       "target portable too",
                       specialization->name, specialization->target);
    }
    plan->specialization = specialization;
    plan->batch = batch;
    plan->staged = 0;
    size_t workspace_bytes = km_saturating_multiply_add(specialization->fixed_bytes,
                                                        specialization->item_bytes, (size_t)batch);
    km_status status = KM_OK;
    for (int i = 0; i < specialization->tensor_count && status == KM_OK; i++) {
        const km_tensor_type *type = &specialization->tensors[i];
        if ((type->flags & KM_BATCHED) &&
            km_saturating_multiply_add(0, type->bytes, (size_t)batch) == SIZE_MAX) {
            workspace_bytes = SIZE_MAX;
        } else if (tensors && tensors[i] && tensors[i]->strides) {
            status = km_plan_strides(plan, i, tensors[i], error);
            if (km_is_staged(plan, i)) {
                const size_t dense_bytes = km_get_tensor_bytes(plan, type);
                workspace_bytes = km_saturating_multiply_add(
                    workspace_bytes,
                    dense_bytes + km_get_alignment_padding(dense_bytes, specialization->alignment),
                    1);
            }
        }
    }
    plan->workspace_bytes = workspace_bytes;
    if (status == KM_OK && (workspace_bytes == SIZE_MAX || batch > INT32_MAX)) {
        status = KM_FAIL(KM_INVALID_ARGUMENT,
                         "batch: expected at most 2147483647, and tensors and a workspace that "
                         "memory can hold, got %td",
                         batch);
    }
    plan->specialization = status == KM_OK ? specialization : NULL;
    return status;
}

/* Returns the first matching specialization that the CPU supports, else any matching one, else
 * NULL. */
static const km_specialization *select_specialization(const km_request *request, ptrdiff_t *batch) {
    const km_library *library = request->library;
    const km_tensor *first_tensor = request->tensors[0];
    const uint32_t hash = hash_request(request);
    const km_specialization *selected = NULL;
    /* Try the exact leading extent first, then a run-time batch, which is hashed as 0. */
    for (int is_exact = 1; is_exact >= 0; is_exact--) {
        const uint32_t key = combine_hash(
            hash, is_exact && first_tensor->rank > 0 ? (uint32_t)first_tensor->shape[0] : 0);
        for (int i = find_lower_bound(library, key);
             i < library->count && library->specializations[i]->key == key; i++) {
            const ptrdiff_t matched_batch =
                match_specialization(library->specializations[i], request);
            if (matched_batch != 0) {
                selected = library->specializations[i];
                *batch = matched_batch;
                if (km_cpu_supports(selected->cpu)) {
                    return selected;
                }
            }
        }
    }
    return selected;
}

static km_status plan_request(km_plan *plan, const km_request *request, bool requires_data,
                              km_error *error) {
    KM_TRY(reset_plan(plan, request->library, error));
    KM_TRY(check_pointers(request, requires_data, error));
    ptrdiff_t batch = 0;
    const km_specialization *specialization = select_specialization(request, &batch);
    return specialization ? fill_plan(plan, specialization, batch, request->tensors, error)
                          : km_diagnose(request, error);
}

km_status km_plan_call(km_plan *plan, const km_library *library, int op,
                       const km_tensor *const *tensors, int count, const void *attributes,
                       km_error *error) {
    const km_request request = {library, op, tensors, count, attributes};
    return plan_request(plan, &request, false, error);
}

km_status km_plan_specialization(km_plan *plan, const km_library *library, int index,
                                 ptrdiff_t batch, km_error *error) {
    KM_TRY(reset_plan(plan, library, error));
    if (index < 0 || index >= library->count) {
        return KM_FAIL(KM_INVALID_ARGUMENT, "index: expected 0 to %d, got %d",
                       (int)library->count - 1, index);
    }
    const km_specialization *specialization = library->specializations[index];
    const bool is_batched = specialization->tensors[0].flags & KM_BATCHED;
    if (batch < 1 || (batch > 1 && !is_batched)) {
        return KM_FAIL(KM_INVALID_ARGUMENT, "batch: expected %s1, got %td",
                       is_batched ? "at least " : "", batch);
    }
    return fill_plan(plan, specialization, batch, NULL, error);
}

km_status km_plan_and_run(const km_library *library, int op, const km_tensor *const *tensors,
                          void **data, int count, const void *attributes, const km_context *context,
                          km_error *error) {
    const km_request request = {library, op, tensors, count, attributes};
    km_plan plan;
    KM_TRY(plan_request(&plan, &request, true, error));
    for (int i = 0; data && i < count; i++) {
        data[i] = tensors[i] ? tensors[i]->data : NULL;
    }
    return km_run(&plan, data, context, error);
}

km_status km_run_first(const km_library *library, void *const *data, const km_context *context,
                       km_error *error) {
    km_plan plan;
    km_status status;
    int index = 0;
    do {
        status = km_plan_specialization(&plan, library, index++, 1, error);
    } while (status == KM_UNSUPPORTED_CPU && index < library->count);
    return status == KM_OK ? km_run(&plan, data, context, error) : status;
}
