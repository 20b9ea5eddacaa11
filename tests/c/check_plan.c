/* Selection of a specialization, and the error messages of calls that cannot be planned. */
#include <math.h>

#include "fixture.h"
#include "suite.h"

enum { INPUT, WEIGHT, BIAS, RESIDUAL, OUTPUT };

static test_call *conv;
static test_call *grid;
static test_call *norm;

/* Creates a call of the spec entry `entry`, to be planned against the whole library. */
static test_call *create_entry_call(const km_library *entry) {
    test_call *call = create_call(entry, 0, 1);
    call->library = &fixture_library;
    return call;
}

static void set_up_fixture(void) {
    conv = create_entry_call(&fixture_only_any_batch);
    grid = create_entry_call(&fixture_only_grid);
    norm = create_entry_call(&fixture_only_blocked);
}

static void tear_down_fixture(void) {
    free_call(conv);
    free_call(grid);
    free_call(norm);
}

static km_status plan_batch(ptrdiff_t batch) {
    conv->tensors[INPUT].shape[0] = conv->tensors[OUTPUT].shape[0] = batch;
    return plan_call(conv);
}

#define ASSERT_INVALID(call, expected_message)                                                     \
    ASSERT_FAILS(call, plan_call(call), KM_INVALID_ARGUMENT, expected_message)

START_TEST(exact_batch_is_preferred_to_run_time_batch) {
    for (ptrdiff_t batch = 1; batch <= 3; batch++) {
        ASSERT_OK(conv, plan_batch(batch));
        ck_assert_str_eq(conv->plan.specialization->name, batch == 2 ? "two" : "any_batch");
        ck_assert_int_eq(conv->plan.batch, batch == 2 ? 1 : batch);
    }
}
END_TEST

START_TEST(invalid_or_inconsistent_batch_is_rejected) {
    const ptrdiff_t batches[] = {0, -1, (ptrdiff_t)INT32_MAX + 1, PTRDIFF_MAX, PTRDIFF_MIN};
    for (int i = 0; i < COUNT(batches); i++) {
        ASSERT_FAILS(conv, plan_batch(batches[i]), KM_INVALID_ARGUMENT, "2147483647");
        ck_assert_ptr_null(conv->plan.specialization);
    }
    conv->tensors[INPUT].shape[0] = 3;
    conv->tensors[OUTPUT].shape[0] = 4;
    ASSERT_INVALID(conv, "output: expected 3 on axis 0, got 4");
}
END_TEST

START_TEST(equivalent_layouts_match) {
    norm->tensors[0].layout = norm->tensors[3].layout = KM_CHANNELS_LAST;
    ASSERT_OK(norm, plan_call(norm));
    conv->tensors[WEIGHT].layout = KM_CHANNELS_LAST;
    ASSERT_OK(conv, plan_call(conv));
    norm->tensors[0].layout = KM_PLAIN;
    ASSERT_FAILS(norm, plan_call(norm), KM_NO_SPECIALIZATION, "f32[1, 16, 4, 4] blocked");
}
END_TEST

START_TEST(typed_wrappers_plan_and_run) {
    const km_conv2d_attributes attributes = {.stride = {1, 1}, .dilation = {1, 1}, .groups = 1};
    const km_tensor *tensors = conv->tensors;
    ASSERT_OK(conv, km_conv2d_plan(&conv->plan, &fixture_library, tensors, tensors + 1, tensors + 2,
                                   NULL, tensors + 4, &attributes, &conv->error));
    ck_assert_uint_le(km_workspace_size(&conv->plan, 1, false), FIXTURE_ARENA_BYTES);
    allocate_workspace(conv);
    ASSERT_OK(conv, km_conv2d(&fixture_library, tensors, tensors + 1, tensors + 2, NULL,
                              tensors + 4, &attributes, &conv->context, &conv->error));
    float expected = *(const float *)conv->data[BIAS];
    for (ptrdiff_t channel = 0; channel < 8; channel++) {
        expected += ((const float *)conv->data[INPUT])[64 * channel] *
                    ((const float *)conv->data[WEIGHT])[channel];
    }
    ck_assert_float_eq_tol(*(const float *)conv->data[OUTPUT], expected, 1e-5F);
}
END_TEST

START_TEST(null_pointer_message_names_argument) {
    km_error *error = &conv->error;
    km_plan *plan = &conv->plan;
    const km_library *library = conv->library;
    const void *attribute_words = conv->attributes;
    ASSERT_FAILS(
        conv,
        km_plan_call(NULL, library, KM_CONV2D, conv->tensor_pointers, 5, attribute_words, error),
        KM_NULL_POINTER, "plan");
    ASSERT_FAILS(
        conv, km_plan_call(plan, NULL, KM_CONV2D, conv->tensor_pointers, 5, attribute_words, error),
        KM_NULL_POINTER, "library");
    ASSERT_FAILS(conv, km_plan_call(plan, library, KM_CONV2D, NULL, 5, attribute_words, error),
                 KM_NULL_POINTER, "tensors");
    ASSERT_FAILS(conv,
                 km_plan_call(plan, library, KM_CONV2D, conv->tensor_pointers, 5, NULL, error),
                 KM_NULL_POINTER, "attributes");
    ASSERT_FAILS(conv,
                 km_plan_call(plan, library, 99, conv->tensor_pointers, 5, attribute_words, error),
                 KM_INVALID_ARGUMENT, "op");
    ASSERT_FAILS(
        conv,
        km_plan_call(plan, library, KM_CONV2D, conv->tensor_pointers, 4, attribute_words, error),
        KM_INVALID_ARGUMENT, "count");
    conv->tensor_pointers[WEIGHT] = NULL;
    ASSERT_FAILS(conv, plan_call(conv), KM_NULL_POINTER, "weight: expected a tensor, got NULL");
    ck_assert_int_eq(
        km_plan_call(plan, library, KM_CONV2D, conv->tensor_pointers, 5, attribute_words, NULL),
        KM_NULL_POINTER);
}
END_TEST

static km_status run_affine_grid(void) {
    const km_affine_grid_attributes attributes = {0};
    return km_affine_grid(&fixture_library, &grid->tensors[0], &grid->tensors[1], &attributes, NULL,
                          &grid->error);
}

/* The call starts with all errors at once. Each is reported once the earlier ones are fixed. */
START_TEST(affine_grid_checks_in_order) {
    km_tensor *theta = &grid->tensors[0];
    km_tensor *output = &grid->tensors[1];
    *theta = (km_tensor){grid->data[0], KM_F32, KM_PLAIN, 3, {0, 2, 4}, NULL};
    *output = (km_tensor){NULL, KM_F16, KM_PLAIN, 3, {3, 3, 4, 2}, NULL};
    ASSERT_FAILS(grid, run_affine_grid(), KM_NULL_POINTER, "grid: expected data");
    output->data = grid->data[1];
    ASSERT_FAILS(grid, run_affine_grid(), KM_INVALID_ARGUMENT, "grid: expected dtype f32, got f16");
    output->dtype = KM_F32;
    ASSERT_FAILS(grid, run_affine_grid(), KM_INVALID_ARGUMENT,
                 "theta: expected 1 to 2147483647 on axis 0, got 0");
    theta->shape[0] = 2;
    ASSERT_FAILS(grid, run_affine_grid(), KM_INVALID_ARGUMENT, "grid: expected 4 to 5 axes, got 3");
    output->rank = 4;
    ASSERT_FAILS(grid, run_affine_grid(), KM_INVALID_ARGUMENT,
                 "theta: expected 3 on axis 2, got 4");
    theta->shape[2] = 3;
    ASSERT_FAILS(grid, run_affine_grid(), KM_INVALID_ARGUMENT, "grid: expected 2 on axis 0, got 3");
    ck_assert(is_poisoned(grid->data[1], grid->bytes[1]));
}
END_TEST

START_TEST(invalid_convolution_reports_expected_and_actual) {
    km_conv2d_attributes attributes = {.stride = {1, 1}, .dilation = {1, 1}, .groups = 1};
    km_tensor *tensors = conv->tensors;
    const char *expected_message = NULL;
    switch (_i) {
    case 0:
        tensors[OUTPUT].shape[3] = 7, expected_message = "output: expected 8 on axis 3, got 7";
        break;
    case 1:
        tensors[WEIGHT].shape[1] = 4, expected_message = "weight: expected 8 on axis 1, got 4";
        break;
    case 2:
        tensors[WEIGHT].shape[2] = 9,
        expected_message = "within the padded input's 8 on axis 2, got 9";
        break;
    case 3:
        tensors[BIAS].dtype = KM_F16, expected_message = "bias: expected dtype f32, got f16";
        break;
    case 4:
        tensors[INPUT].dtype = 7, expected_message = "input: expected a km_dtype, got 7";
        break;
    case 5:
        tensors[INPUT].rank = 99, expected_message = "input: expected at most 8 axes, got 99";
        break;
    case 6:
        tensors[INPUT].layout = KM_FRACTAL_Z,
        expected_message = "channels_last or blocked, got fractal_z";
        break;
    case 7:
        attributes.groups = 3, expected_message = "groups: expected a divisor of 8";
        break;
    case 8:
        attributes.stride[1] = 0, expected_message = "stride: expected 1 to 2147483647, got 0";
        break;
    case 9:
        attributes.padding_after[0] = -1,
        expected_message = "padding_after: expected 0 to 2147483647, got -1";
        break;
    default:
        attributes.activation = 50, expected_message = "activation: expected 0 to 7, got 50";
    }
    memcpy(conv->attributes, &attributes, sizeof attributes);
    ASSERT_INVALID(conv, expected_message);
}
END_TEST

START_TEST(invalid_group_norm_reports_expected_and_actual) {
    memcpy(norm->attributes, &(km_group_norm_attributes){3, 1e-5F, KM_NONE}, 12);
    ASSERT_INVALID(norm, "groups: expected a divisor of 16");
    memcpy(norm->attributes, &(km_group_norm_attributes){2, -0.25F, KM_NONE}, 12);
    ASSERT_INVALID(norm, "eps: expected a finite number of at least 0, got -25e-2");
    memcpy(norm->attributes, &(km_group_norm_attributes){2, NAN, KM_NONE}, 12);
    ASSERT_INVALID(norm, "got nan");
}
END_TEST

START_TEST(missing_shape_reports_nearest_and_spec_entry) {
    conv->tensors[INPUT].shape[3] = conv->tensors[OUTPUT].shape[3] = 9;
    ASSERT_FAILS(conv, plan_call(conv), KM_NO_SPECIALIZATION,
                 "differs:\n  any_batch: input f32[N, 8, 8, 8], output f32[N, 16, 8, 8]\n  two: ");
    ASSERT_FAILS(conv, plan_call(conv), KM_NO_SPECIALIZATION,
                 "[[kernel]]\noperator = \"conv2d\"\ndtype = \"f32\"\ninput = [1, 8, 8, 9]\n");
}
END_TEST

START_TEST(abi_version_mismatch_is_rejected) {
    km_library newer_library = fixture_library;
    newer_library.abi_version++;
    conv->library = &newer_library;
    ASSERT_FAILS(conv, plan_call(conv), KM_VERSION_MISMATCH, "expected ABI version 1, got 2");
}
END_TEST

START_TEST(dense_strides_add_no_workspace) {
    ASSERT_OK(conv, plan_call(conv));
    const size_t dense_workspace_bytes = km_workspace_size(&conv->plan, 1, false);
    conv->tensors[INPUT].strides = (const ptrdiff_t[]){PTRDIFF_MIN, 64, 8, 1};
    ASSERT_OK(conv, plan_call(conv));
    ck_assert_uint_eq(km_workspace_size(&conv->plan, 1, false), dense_workspace_bytes);
    conv->tensors[INPUT].strides = (const ptrdiff_t[]){0, 0, 0, 0};
    ASSERT_OK(conv, plan_call(conv));
    ck_assert_uint_eq(km_workspace_size(&conv->plan, 1, false),
                      dense_workspace_bytes + conv->bytes[INPUT]);
}
END_TEST

START_TEST(invalid_strides_are_rejected) {
    conv->tensors[OUTPUT].strides = (const ptrdiff_t[]){0, 64, 7, 1};
    ASSERT_INVALID(
        conv,
        "output: expected strides that give each element a distinct address, got [0, 64, 7, 1]");
    conv->tensors[INPUT].strides = (const ptrdiff_t[]){0, PTRDIFF_MAX / 8, 8, 1};
    ASSERT_INVALID(conv, "input: expected strides that stay within memory");
    norm->tensors[0].strides = (const ptrdiff_t[]){256, 1, 64, 16};
    ASSERT_INVALID(norm, "input: expected no strides in the layout blocked");
}
END_TEST

START_TEST(specialization_is_planned_by_index) {
    const km_library *batch_2_library = &fixture_only_two;
    const int last_index = batch_2_library->count - 1;
    ASSERT_OK(conv,
              km_plan_specialization(&conv->plan, batch_2_library, last_index, 1, &conv->error));
    ck_assert_str_eq(conv->plan.specialization->target, "portable");
    ASSERT_FAILS(conv,
                 km_plan_specialization(&conv->plan, batch_2_library, last_index, 2, &conv->error),
                 KM_INVALID_ARGUMENT, "batch");
    ASSERT_FAILS(
        conv, km_plan_specialization(&conv->plan, batch_2_library, last_index + 1, 1, &conv->error),
        KM_INVALID_ARGUMENT, "index");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_checked_fixture(tests, set_up_fixture, tear_down_fixture);
    tcase_add_test(tests, exact_batch_is_preferred_to_run_time_batch);
    tcase_add_test(tests, invalid_or_inconsistent_batch_is_rejected);
    tcase_add_test(tests, equivalent_layouts_match);
    tcase_add_test(tests, typed_wrappers_plan_and_run);
    tcase_add_test(tests, null_pointer_message_names_argument);
    tcase_add_test(tests, affine_grid_checks_in_order);
    tcase_add_loop_test(tests, invalid_convolution_reports_expected_and_actual, 0, 11);
    tcase_add_test(tests, invalid_group_norm_reports_expected_and_actual);
    tcase_add_test(tests, missing_shape_reports_nearest_and_spec_entry);
    tcase_add_test(tests, abi_version_mismatch_is_rejected);
    tcase_add_test(tests, dense_strides_add_no_workspace);
    tcase_add_test(tests, invalid_strides_are_rejected);
    tcase_add_test(tests, specialization_is_planned_by_index);
}
