/* One model at two input widths, generated three times: with its weights as arrays, linked in, and
 * in a file. */
#include "arrays.h"
#include "kernelmill/checksum.h"
#include "linked.h"
#include "mapped.h"
#include "suite.h"

enum { HEADER_BYTES = 64 };

static test_call *call;
static char *file;
static size_t file_bytes;
static float expected[ARRAYS_OUT_INT_ELEMENTS_1];

static void set_up_fixture(void) {
    int wider_index = 0;
    while (arrays_library.specializations[wider_index]->tensors[2].bytes != sizeof expected) {
        wider_index++;
    }
    call = create_call(&arrays_library, wider_index, 1);
    call->context.workspace_bytes = ARRAYS_ARENA_BYTES;
    call->context.workspace = allocate_for_call(call, ARRAYS_ARENA_BYTES);
    ASSERT_OK(call,
              arrays_run_1(call->data[0], call->data[1], expected, &call->context, &call->error));
    call->context.weights = file = read_file(WEIGHT_FILE, &file_bytes);
    call->context.weights_bytes = file_bytes;
}

static void tear_down_fixture(void) {
    free(file);
    free_call(call);
}

static km_status run_mapped(void) {
    return mapped_run_1(call->data[0], call->data[1], call->data[2], &call->context, &call->error);
}

START_TEST(linked_weights_match_array_weights) {
    ASSERT_OK(call, linked_run_1(call->data[0], call->data[1], call->data[2], &call->context,
                                 &call->error));
    ck_assert_mem_eq(call->data[2], expected, sizeof expected);
}
END_TEST

START_TEST(mapped_weights_match_array_weights) {
    ck_assert_uint_eq(file_bytes, MAPPED_WEIGHTS_BYTES);
    ASSERT_OK(call, run_mapped());
    ck_assert_mem_eq(call->data[2], expected, sizeof expected);
}
END_TEST

START_TEST(shapes_select_specialization) {
    km_tensor *tensors = call->tensors;
    ASSERT_OK(call, arrays_call(tensors, tensors + 1, tensors + 2, &call->context, &call->error));
    ck_assert_mem_eq(call->data[2], expected, sizeof expected);
    tensors[0].shape[3]++;
    ASSERT_FAILS(call, arrays_call(tensors, tensors + 1, tensors + 2, &call->context, &call->error),
                 KM_NO_SPECIALIZATION, "input:0 f32[1, 4, 6, 9]");
    ASSERT_FAILS(call, arrays_call(tensors, NULL, tensors + 2, &call->context, &call->error),
                 KM_NULL_POINTER, "input_0");
}
END_TEST

START_TEST(invalid_weights_are_rejected) {
    km_status expected_status = KM_VERSION_MISMATCH;
    const char *expected_message = NULL;
    switch (_i) {
    case 0:
        call->context.weights = linked_library.constants, expected_message = "another build's";
        break;
    case 1:
        file[8]++, expected_message = "another format (2, not 1)";
        break;
    case 2:
        file[0] = 0, expected_status = KM_INVALID_ARGUMENT,
        expected_message = "expected a weight file";
        break;
    case 3:
        call->context.weights_bytes--, expected_status = KM_BUFFER_TOO_SMALL,
                                       expected_message = "weights_bytes";
        break;
    case 4:
        call->context.weights_bytes = 0, expected_status = KM_BUFFER_TOO_SMALL,
        expected_message = "got 0";
        break;
    case 5:
        call->context.weights = file + 16, expected_status = KM_INVALID_ARGUMENT,
        expected_message = "multiple of 64";
        break;
    default:
        call->context.weights = NULL, expected_status = KM_NULL_POINTER,
        expected_message = "mapped.weights";
    }
    ASSERT_FAILS(call, run_mapped(), expected_status, expected_message);
    ck_assert(is_poisoned(call->data[2], call->bytes[2]));
}
END_TEST

START_TEST(flipped_bit_in_constants_is_rejected) {
    for (size_t offset = HEADER_BYTES; offset < file_bytes; offset++) {
        const char original = file[offset];
        file[offset] = (char)(original ^ 1 << offset % 8);
        ck_assert(!mapped_verify_weights(file, file_bytes));
        file[offset] = original;
    }
    ck_assert(mapped_verify_weights(file, file_bytes));
    ck_assert(!mapped_verify_weights(file, file_bytes - 1));
    ck_assert(!mapped_verify_weights(NULL, file_bytes));
}
END_TEST

START_TEST(zeroed_constants_at_verified_address_are_rejected) {
    ASSERT_OK(call, run_mapped());
    memset(call->data[2], POISON_BYTE, call->bytes[2]);
    memset(file + HEADER_BYTES, 0, file_bytes - HEADER_BYTES);
    ASSERT_FAILS(call, run_mapped(), KM_INVALID_ARGUMENT, "checksum of mapped.weights");
    ck_assert_int_eq(km_plan_specialization(&call->plan, &mapped_library, 0, 1, NULL), KM_OK);
    ASSERT_FAILS(call, run_call(call), KM_INVALID_ARGUMENT, "checksum of mapped.weights");
    ck_assert(is_poisoned(call->data[2], call->bytes[2]));
}
END_TEST

/* The expected sum changes, so a second computation would fail. */
START_TEST(checksum_is_computed_once_per_copy) {
    static const uint32_t copies[3][2] = {{1, 2}, {1, 2}, {1, 2}};
    static km_checksum_cache cache;
    km_checksum checksum = {.word_count = 2, .sum = 3, .sum_of_sums = 4};
    ck_assert(km_verify_checksum_once(&checksum, copies[0], &cache));
    ck_assert(km_verify_checksum_once(&checksum, copies[1], &cache));
    checksum.sum++;
    ck_assert(km_verify_checksum_once(&checksum, copies[0], &cache));
    ck_assert(km_verify_checksum_once(&checksum, copies[1], &cache));
    ck_assert(!km_verify_checksum_once(&checksum, copies[2], &cache));
}
END_TEST

/* Simulates a library of ABI version 1 that was generated without a checksum. */
START_TEST(library_without_verify_constants_field_runs) {
    km_specialization specialization = *mapped_library.specializations[0];
    specialization.has_checksum = 0;
    const km_specialization *const specializations[] = {&specialization};
    km_library library = mapped_library;
    library.specializations = specializations;
    library.count = 1;
    const size_t library_bytes = offsetof(km_library, verify_constants);
    const km_library *truncated =
        memcpy(allocate_for_call(call, library_bytes), &library, library_bytes);
    ASSERT_OK(call, km_run_first(truncated, call->data, &call->context, &call->error));
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up_fixture, tear_down_fixture);
    tcase_add_test(tests, linked_weights_match_array_weights);
    tcase_add_test(tests, mapped_weights_match_array_weights);
    tcase_add_test(tests, shapes_select_specialization);
    tcase_add_loop_test(tests, invalid_weights_are_rejected, 0, 7);
    tcase_add_test(tests, flipped_bit_in_constants_is_rejected);
    tcase_add_test(tests, zeroed_constants_at_verified_address_are_rejected);
    tcase_add_test(tests, checksum_is_computed_once_per_copy);
    tcase_add_test(tests, library_without_verify_constants_field_runs);
}
