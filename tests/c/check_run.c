/* Packing and running: an invalid call returns an error status, and writes nothing. */
#include "fixture.h"
#include "suite.h"

enum { INPUT, WEIGHT, BIAS, RESIDUAL, OUTPUT };

static test_call *call;
static test_call *baseline; /* the same call, already run */

static void set_up_fixture(void) {
    call = create_call(&fixture_only_any_batch, 0, 3);
    baseline = create_call(&fixture_only_any_batch, 0, 3);
    ASSERT_OK(call, plan_call(call));
    allocate_workspace(call);
    baseline->plan = call->plan;
    allocate_workspace(baseline);
    ASSERT_OK(baseline, run_call(baseline));
}

static void tear_down_fixture(void) {
    free_call(call);
    free_call(baseline);
}

static void assert_run_rejected(km_status expected, const char *expected_message) {
    ASSERT_FAILS(call, run_call(call), expected, expected_message);
    ck_assert(is_poisoned(call->tensors[OUTPUT].data, call->bytes[OUTPUT]));
    ck_assert_mem_eq(call->tensors[INPUT].data, baseline->data[INPUT], call->bytes[INPUT]);
}

static void assert_run_matches_baseline(void) {
    ASSERT_OK(call, run_call(call));
    ck_assert_str_eq(call->error.message, "");
    ck_assert_int_eq(memcmp(call->data[OUTPUT], baseline->data[OUTPUT], call->bytes[OUTPUT]), 0);
}

START_TEST(invalid_run_writes_nothing) {
    const km_context original_context = call->context;
    const km_threads zero_threads = {0, NULL, NULL};
    const km_threads null_parallel_for = {2, NULL, NULL};
    km_status expected_status = KM_INVALID_ARGUMENT;
    const char *expected_message = NULL;
    switch (_i) {
    case 0:
        call->data[BIAS] = NULL, expected_status = KM_NULL_POINTER,
        expected_message = "bias: expected data, got NULL";
        break;
    case 1:
        call->context.workspace = NULL, expected_status = KM_NULL_POINTER,
        expected_message = "workspace: expected";
        break;
    case 2:
        call->context.workspace_bytes -= 64,
            expected_status = KM_BUFFER_TOO_SMALL,
            expected_message = "workspace_bytes: expected at least";
        break;
    case 3:
        call->data[WEIGHT] = (char *)call->data[WEIGHT] + 2,
        expected_message = "weight: expected an address that is a multiple of 4";
        break;
    case 4:
        call->data[BIAS] = (char *)call->data[OUTPUT] + call->bytes[OUTPUT] - 4,
        expected_message = "output: expected memory of its own, got an overlap with bias";
        break;
    case 5:
        call->data[BIAS] = (char *)original_context.workspace + 64,
        expected_message = "overlap with the workspace";
        break;
    case 6:
        call->context.threads = &zero_threads,
        expected_message = "threads: expected a count of at least 1, got 0";
        break;
    case 7:
        call->context.threads = &null_parallel_for, expected_status = KM_NULL_POINTER,
        expected_message = "parallel_for";
        break;
    default:
        call->plan.specialization = NULL, expected_message = "plan: expected one that was made";
    }
    assert_run_rejected(expected_status, expected_message);
    ck_assert(is_poisoned(original_context.workspace, original_context.workspace_bytes));
}
END_TEST

START_TEST(null_arguments_are_rejected) {
    ASSERT_FAILS(call, km_run(NULL, call->data, &call->context, &call->error), KM_NULL_POINTER,
                 "plan");
    ASSERT_FAILS(call, km_run(&call->plan, NULL, &call->context, &call->error), KM_NULL_POINTER,
                 "data");
    ASSERT_FAILS(call, km_run(&call->plan, call->data, NULL, &call->error), KM_NULL_POINTER,
                 "workspace");
    ASSERT_FAILS(call, km_pack(&call->plan, call->data, NULL, 0, NULL, &call->error),
                 KM_NULL_POINTER, "packed");
    ck_assert_uint_eq(km_workspace_size(NULL, 1, false) + km_packed_size(NULL), 0);
}
END_TEST

START_TEST(buffers_need_no_alignment) {
    const size_t workspace_bytes = km_workspace_size(&call->plan, 1, true);
    const size_t packed_bytes = km_packed_size(&call->plan);
    char *workspace = allocate_for_call(call, workspace_bytes + 64);
    char *packed = allocate_for_call(call, packed_bytes + 64);
    for (size_t offset = 0; offset < 64; offset++) {
        memset(workspace, POISON_BYTE, workspace_bytes + 64);
        memset(packed, POISON_BYTE, packed_bytes + 64);
        ASSERT_OK(call, km_pack(&call->plan, call->data, packed + offset, packed_bytes, NULL,
                                &call->error));
        call->context = (km_context){.workspace = workspace + offset,
                                     .workspace_bytes = workspace_bytes,
                                     .weights = packed + offset,
                                     .weights_bytes = packed_bytes};
        assert_run_matches_baseline();
        ck_assert(is_poisoned(workspace, offset) && is_poisoned(packed, offset));
        ck_assert(is_poisoned(workspace + offset + workspace_bytes, 64 - offset));
        ck_assert(is_poisoned(packed + offset + packed_bytes, 64 - offset));
    }
}
END_TEST

START_TEST(invalid_pack_writes_nothing) {
    const size_t bytes = km_packed_size(&call->plan);
    char *packed = allocate_for_call(call, bytes);
    ASSERT_FAILS(call, km_pack(&call->plan, call->data, packed, bytes - 64, NULL, &call->error),
                 KM_BUFFER_TOO_SMALL, "packed_bytes");
    call->data[WEIGHT] = packed + 64;
    ASSERT_FAILS(call, km_pack(&call->plan, call->data, packed, bytes, NULL, &call->error),
                 KM_INVALID_ARGUMENT, "overlap");
    call->data[WEIGHT] = NULL;
    ASSERT_FAILS(call, km_pack(&call->plan, call->data, packed, bytes, NULL, &call->error),
                 KM_NULL_POINTER, "weight");
    ck_assert(is_poisoned(packed, bytes));
}
END_TEST

START_TEST(packed_weights_are_valid_for_any_batch_of_one_specialization) {
    test_call *batch_1_call = create_call(&fixture_only_any_batch, 0, 1);
    test_call *other_call = create_call(&fixture_only_two, 0, 1);
    ASSERT_OK(batch_1_call, plan_call(batch_1_call) || pack_weights(batch_1_call));
    ASSERT_OK(other_call, plan_call(other_call) || pack_weights(other_call));
    call->context.weights_bytes = batch_1_call->context.weights_bytes;
    call->context.weights = other_call->context.weights;
    assert_run_rejected(KM_VERSION_MISMATCH, "another specialization's");
    call->context.weights = allocate_for_call(call, call->context.weights_bytes);
    assert_run_rejected(KM_INVALID_ARGUMENT, "what km_pack wrote");
    call->context.weights = batch_1_call->context.weights;
    assert_run_matches_baseline();
    free_call(batch_1_call);
    free_call(other_call);
}
END_TEST

START_TEST(unpacked_weights_are_read_at_each_run) {
    assert_run_matches_baseline();
    *(float *)call->data[WEIGHT] += 1;
    ASSERT_OK(call, run_call(call));
    ck_assert_float_eq_tol(*(float *)call->data[OUTPUT],
                           *(float *)baseline->data[OUTPUT] + *(float *)call->data[INPUT], 1e-5F);
}
END_TEST

/* The input is the last 8 of each batch element's 24 channels, and the output is the first 16. */
START_TEST(strided_slices_of_one_buffer_are_accepted) {
    const ptrdiff_t strides[] = {1536, 64, 8, 1};
    float(*shared_buffer)[24][64] = allocate_for_call(call, 3 * sizeof *shared_buffer);
    const float(*input)[8][64] = call->data[INPUT];
    const float(*expected)[16][64] = baseline->data[OUTPUT];
    for (int n = 0; n < 3; n++) {
        memcpy(shared_buffer[n] + 16, input[n], sizeof *input);
    }
    call->tensors[INPUT].strides = call->tensors[OUTPUT].strides = strides;
    call->data[INPUT] = shared_buffer[0] + 16;
    call->data[OUTPUT] = shared_buffer;
    ASSERT_OK(call, plan_call(call));
    allocate_workspace(call);
    ASSERT_OK(call, run_call(call));
    for (int n = 0; n < 3; n++) {
        ck_assert_mem_eq(shared_buffer[n], expected[n], sizeof *expected);
        ck_assert_mem_eq(shared_buffer[n] + 16, input[n], sizeof *input);
    }
}
END_TEST

START_TEST(size_overflow_saturates) {
    km_specialization oversized = *call->plan.specialization;
    oversized.thread_bytes = SIZE_MAX / 4;
    call->plan.specialization = &oversized;
    ck_assert_uint_eq(km_workspace_size(&call->plan, 9, false), SIZE_MAX);
    oversized.item_bytes = SIZE_MAX / 4 + 1;
    km_library library = fixture_library;
    library.specializations = &(const km_specialization *){&oversized};
    library.count = 1;
    ASSERT_FAILS(call, km_plan_specialization(&call->plan, &library, 0, 4, &call->error),
                 KM_INVALID_ARGUMENT, "batch");
}
END_TEST

static void count_step(void *step_count, int step) {
    ck_assert_int_eq(step, (*(int *)step_count)++);
}

START_TEST(steps_are_traced) {
    int step_count = 0;
    call->context.trace = count_step;
    call->context.trace_context = &step_count;
    assert_run_matches_baseline();
    ck_assert_int_ge(step_count, 1);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up_fixture, tear_down_fixture);
    tcase_add_loop_test(tests, invalid_run_writes_nothing, 0, 9);
    tcase_add_test(tests, null_arguments_are_rejected);
    tcase_add_test(tests, buffers_need_no_alignment);
    tcase_add_test(tests, invalid_pack_writes_nothing);
    tcase_add_test(tests, packed_weights_are_valid_for_any_batch_of_one_specialization);
    tcase_add_test(tests, unpacked_weights_are_read_at_each_run);
    tcase_add_test(tests, strided_slices_of_one_buffer_are_accepted);
    tcase_add_test(tests, size_overflow_saturates);
    tcase_add_test(tests, steps_are_traced);
}
