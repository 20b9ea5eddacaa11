/* Invariants of every specialization of the library named by -DLIBRARY. If KM_RESULTS names a
 * directory, each specialization's tensors are saved there for comparison with the float64
 * reference. */
#include <stdio.h>

#include "kernelmill/pool.h"
#include "suite.h"

extern const km_library LIBRARY;

enum { BATCH = 3 };

/* A library with only the specialization under test, so that selection cannot prefer another
 * target's. */
static km_library single_library;

static test_call *create_planned_call(int index, ptrdiff_t batch) {
    single_library = LIBRARY;
    single_library.specializations += index;
    single_library.count = 1;
    test_call *call = create_call(&single_library, 0, batch);
    ASSERT_OK(call, plan_call(call));
    return call;
}

static test_call *allocate_and_run(test_call *call) {
    allocate_workspace(call);
    ASSERT_OK(call, run_call(call));
    return call;
}

static void assert_equal_to_baseline_run(test_call *call, int index) {
    test_call *baseline = allocate_and_run(create_planned_call(index, BATCH));
    for (int i = 0; i < call->tensor_count; i++) {
        ck_assert_msg(!call->data[i] ||
                          memcmp(call->data[i], baseline->data[i], call->bytes[i]) == 0,
                      "%s for %s: %s differs", call->specialization->name,
                      call->specialization->target, call->specialization->tensors[i].name);
    }
    free_call(baseline);
    free_call(call);
}

static void save_tensors(const test_call *call, const char *directory) {
    char path[4096];
    ck_assert_int_gt(
        snprintf(path, sizeof path, "%s/%u.bin", directory, (unsigned)call->specialization->id), 0);
    FILE *file = fopen(path, "wb");
    ck_assert_ptr_nonnull(file);
    for (int i = 0; i < call->tensor_count; i++) {
        ck_assert(!call->data[i] || fwrite(call->data[i], call->bytes[i], 1, file) == 1);
    }
    ck_assert_int_eq(fclose(file), 0);
}

START_TEST(run_writes_every_output_and_no_input) {
    test_call *call = allocate_and_run(create_planned_call(_i, BATCH));
    test_call *unexecuted = create_planned_call(_i, BATCH);
    for (int i = 0; i < call->tensor_count; i++) {
        const size_t size = get_element_size(call->tensors[i].dtype);
        size_t mismatch_count = 0;
        for (size_t byte_offset = 0; byte_offset < call->bytes[i]; byte_offset += size) {
            const char *element = (const char *)call->data[i] + byte_offset;
            mismatch_count +=
                is_output_tensor(call, i)
                    ? is_poisoned(element, size)
                    : memcmp(element, (const char *)unexecuted->data[i] + byte_offset, size) != 0;
        }
        ck_assert_msg(mismatch_count == 0, "%s for %s: %zu of %s", call->specialization->name,
                      call->specialization->target, mismatch_count,
                      call->specialization->tensors[i].name);
    }
    const char *directory = getenv("KM_RESULTS");
    if (directory) {
        save_tensors(call, directory);
    }
    free_call(unexecuted);
    free_call(call);
}
END_TEST

START_TEST(prepacking_preserves_outputs) {
    test_call *call = create_planned_call(_i, BATCH);
    ASSERT_OK(call, pack_weights(call));
    assert_equal_to_baseline_run(allocate_and_run(call), _i);
}
END_TEST

START_TEST(thread_count_preserves_outputs) {
    km_pool pool;
    ck_assert_int_eq(km_pool_start(&pool, 3, NULL), KM_OK);
    test_call *call = create_planned_call(_i, BATCH);
    call->context.threads = &pool.threads;
    assert_equal_to_baseline_run(allocate_and_run(call), _i);
    km_pool_stop(&pool);
}
END_TEST

/* Sets `strides` to transposed, negative strides with gaps, for a buffer of twice the tensor's
 * size. Returns the offset of element 0 in that buffer. */
static ptrdiff_t make_irregular_strides(const km_tensor *tensor, ptrdiff_t *strides) {
    ptrdiff_t stride = 2;
    for (int axis = 0; axis < tensor->rank; axis++) {
        strides[axis] = -stride;
        stride *= tensor->shape[axis];
    }
    return stride - 1;
}

/* Returns the strided offset of the element at `index` in the tensor's dense layout. */
static ptrdiff_t get_strided_offset(const km_tensor *tensor, ptrdiff_t index) {
    ptrdiff_t offset = 0;
    const bool channels_last = tensor->layout == KM_CHANNELS_LAST;
    if (channels_last) {
        offset = index % tensor->shape[1] * tensor->strides[1];
        index /= tensor->shape[1];
    }
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        if (axis != 1 || !channels_last) {
            offset += index % tensor->shape[axis] * tensor->strides[axis];
            index /= tensor->shape[axis];
        }
    }
    return offset;
}

/* Swaps the elements of `dense` with those of the strided `tensor`. */
static void swap_elements(const km_tensor *tensor, char *dense, size_t bytes) {
    const size_t size = get_element_size(tensor->dtype);
    for (size_t byte_offset = 0; tensor->strides && byte_offset < bytes; byte_offset += size) {
        char *element =
            (char *)tensor->data +
            get_strided_offset(tensor, (ptrdiff_t)(byte_offset / size)) * (ptrdiff_t)size;
        char temporary[4];
        memcpy(temporary, element, size);
        memcpy(element, dense + byte_offset, size);
        memcpy(dense + byte_offset, temporary, size);
    }
}

static void check_strided(int index, bool is_packed) {
    test_call *call = create_planned_call(index, BATCH);
    ptrdiff_t strides[KM_MAX_STAGED][KM_MAX_RANK] = {{0}};
    char *dense[KM_MAX_STAGED] = {NULL};
    char *strided_buffers[KM_MAX_STAGED] = {NULL};
    for (int i = 0; i < call->tensor_count; i++) {
        km_tensor *tensor = &call->tensors[i];
        if (call->data[i] && tensor->layout <= KM_CHANNELS_LAST) {
            dense[i] = call->data[i];
            strided_buffers[i] = allocate_for_call(call, 2 * call->bytes[i]);
            tensor->strides = strides[i];
            tensor->data = call->data[i] =
                strided_buffers[i] + make_irregular_strides(tensor, strides[i]) *
                                         (ptrdiff_t)get_element_size(tensor->dtype);
            swap_elements(tensor, dense[i], call->bytes[i]);
        }
    }
    ASSERT_OK(call, plan_call(call));
    ASSERT_OK(call, is_packed ? pack_weights(call) : KM_OK);
    allocate_and_run(call);
    for (int i = 0; i < call->tensor_count; i++) {
        if (strided_buffers[i]) {
            swap_elements(&call->tensors[i], dense[i], call->bytes[i]);
            call->data[i] = dense[i];
            ck_assert(is_poisoned(strided_buffers[i], 2 * call->bytes[i]));
        }
    }
    assert_equal_to_baseline_run(call, index);
}

START_TEST(strided_tensors_preserve_outputs) {
    check_strided(_i, false);
    check_strided(_i, true);
}
END_TEST

START_TEST(selection_prefers_best_supported_target) {
    test_call *call = create_call(&LIBRARY, _i, BATCH);
    ASSERT_OK(call, plan_call(call));
    const km_specialization *selected = call->plan.specialization;
    ck_assert_str_eq(selected->name, call->specialization->name);
    ck_assert(km_cpu_supports(selected->cpu));
    ck_assert(!km_cpu_supports(call->specialization->cpu) ||
              selected->cpu >= call->specialization->cpu);
    free_call(call);
}
END_TEST

START_TEST(unsupported_target_is_rejected) {
    km_plan plan;
    km_error error;
    ck_assert_int_eq(km_plan_specialization(&plan, &LIBRARY, _i, 1, &error), KM_UNSUPPORTED_CPU);
    ck_assert_ptr_nonnull(strstr(error.message, LIBRARY.specializations[_i]->target));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, selection_prefers_best_supported_target, 0, LIBRARY.count);
    for (int i = 0; i < LIBRARY.count; i++) {
        if (!km_cpu_supports(LIBRARY.specializations[i]->cpu)) {
            tcase_add_loop_test(tests, unsupported_target_is_rejected, i, i + 1);
            continue;
        }
        tcase_add_loop_test(tests, run_writes_every_output_and_no_input, i, i + 1);
        tcase_add_loop_test(tests, prepacking_preserves_outputs, i, i + 1);
        tcase_add_loop_test(tests, thread_count_preserves_outputs, i, i + 1);
        tcase_add_loop_test(tests, strided_tensors_preserve_outputs, i, i + 1);
    }
}
