/* Distinguishes an invalid call from a valid one that was not generated. The order of the checks is
 * documented behavior: pointers, dtypes, shapes, layouts, attributes. */
#include "internal.h"

#ifndef KM_NO_MESSAGES

#define FAIL_INVALID(...) KM_FAIL(KM_INVALID_ARGUMENT, __VA_ARGS__)
#define TENSOR_NAME(index) km_get_tensor_name(request, index)

enum { CONV_INPUT, CONV_WEIGHT, CONV_BIAS, CONV_RESIDUAL, CONV_OUTPUT };
enum { MHC_X, MHC_PHI, MHC_INV_RMS = 8, MHC_H_MIX, MHC_H_PRE };

static km_status check_dtype(const km_request *request, int tensor_index, km_error *error) {
    const int dtype = request->tensors[tensor_index]->dtype;
    if (dtype < KM_F32 || dtype > KM_BF16) {
        return FAIL_INVALID("%s: expected a km_dtype, got %d", TENSOR_NAME(tensor_index), dtype);
    }
    if (request->op == KM_MODEL) {
        return KM_OK;
    }
    const char rule = km_signatures[request->op].dtypes[tensor_index];
    const int expected = rule == 'f' ? KM_F32 : request->tensors[0]->dtype;
    if (dtype != expected && !(rule == '~' && dtype == KM_F32)) {
        return FAIL_INVALID("%s: expected dtype %s%s, got %s", TENSOR_NAME(tensor_index),
                            km_get_dtype_name(expected),
                            rule == '~' && expected != KM_F32 ? " or f32" : "",
                            km_get_dtype_name(dtype));
    }
    return KM_OK;
}

static km_status check_extents(const km_request *request, int tensor_index, km_error *error) {
    const km_tensor *tensor = request->tensors[tensor_index];
    if (tensor->rank < 0 || tensor->rank > KM_MAX_RANK) {
        return FAIL_INVALID("%s: expected at most %d axes, got %d", TENSOR_NAME(tensor_index),
                            KM_MAX_RANK, (int)tensor->rank);
    }
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] < 1 || tensor->shape[axis] > INT32_MAX) {
            return FAIL_INVALID("%s: expected 1 to 2147483647 on axis %d, got %td",
                                TENSOR_NAME(tensor_index), axis, tensor->shape[axis]);
        }
    }
    return KM_OK;
}

static km_status check_layout(const km_request *request, int tensor_index, km_error *error) {
    const km_tensor *tensor = request->tensors[tensor_index];
    const int rule =
        request->op == KM_MODEL ? 'p' : km_signatures[request->op].layouts[tensor_index];
    const int tiled_layout = rule == 'w' ? KM_FRACTAL_Z : KM_BLOCKED;
    if (rule == 'p' ? km_is_layout_equivalent(tensor, KM_PLAIN)
                    : tensor->layout == KM_PLAIN || tensor->layout == KM_CHANNELS_LAST ||
                          tensor->layout == tiled_layout) {
        return KM_OK;
    }
    const bool is_valid_layout = tensor->layout >= KM_PLAIN && tensor->layout <= KM_FRACTAL_Z;
    return FAIL_INVALID("%s: expected the layout plain%s%s, got %s", TENSOR_NAME(tensor_index),
                        rule == 'p' ? "" : ", channels_last or ",
                        rule == 'p' ? "" : km_get_layout_name(tiled_layout),
                        is_valid_layout ? km_get_layout_name(tensor->layout) : "no km_layout");
}

typedef km_status tensor_check(const km_request *request, int tensor_index, km_error *error);

static km_status check_each_tensor(const km_request *request, tensor_check *check,
                                   km_error *error) {
    for (int i = 0; i < request->tensor_count; i++) {
        if (i == 0 || request->tensors[i]) { /* tensor 0 is never optional */
            KM_TRY(check(request, i, error));
        }
    }
    return KM_OK;
}

static int get_pattern_rank(const char *pattern) {
    int rank = 0;
    while (pattern[rank] > ' ' && pattern[rank] != '|') {
        rank++;
    }
    return rank;
}

/* Sets `*variant` to the variant of the signature's `shapes` that has the rank of tensor 0. For
 * affine_grid, theta has the same rank in both variants, so the grid's rank decides. */
static km_status find_shape_variant(const km_request *request, const char **variant,
                                    km_error *error) {
    const int deciding_index = request->op == KM_AFFINE_GRID;
    const int rank = request->tensors[deciding_index]->rank;
    int min_rank = 0;
    int max_rank = 0;
    for (const char *cursor = km_signatures[request->op].shapes; *cursor;
         cursor += *cursor == '|') {
        *variant = cursor;
        max_rank =
            get_pattern_rank(deciding_index ? cursor + get_pattern_rank(cursor) + 1 : cursor);
        min_rank = min_rank != 0 ? min_rank : max_rank;
        if (max_rank == rank) {
            return KM_OK;
        }
        while (*cursor && *cursor != '|') {
            cursor++;
        }
    }
    return min_rank == max_rank
               ? FAIL_INVALID("%s: expected %d axes, got %d", TENSOR_NAME(deciding_index), max_rank,
                              rank)
               : FAIL_INVALID("%s: expected %d to %d axes, got %d", TENSOR_NAME(deciding_index),
                              min_rank, max_rank, rank);
}

static km_status check_shapes(const km_request *request, km_error *error) {
    const char *pattern = "";
    KM_TRY(find_shape_variant(request, &pattern, error));
    ptrdiff_t extent_by_letter['z' - 'a' + 1] = {0};
    for (int i = 0; i < request->tensor_count; i++) {
        const km_tensor *tensor = request->tensors[i];
        const int rank = get_pattern_rank(pattern);
        if (tensor && tensor->rank != rank) {
            return FAIL_INVALID("%s: expected %d axes, got %d", TENSOR_NAME(i), rank,
                                (int)tensor->rank);
        }
        for (int axis = 0; tensor && axis < rank; axis++) {
            ptrdiff_t literal_extent = pattern[axis] - '0';
            ptrdiff_t *expected =
                pattern[axis] >= 'a' ? &extent_by_letter[pattern[axis] - 'a'] : &literal_extent;
            if (*expected != 0 && *expected != tensor->shape[axis]) {
                return FAIL_INVALID("%s: expected %td on axis %d, got %td", TENSOR_NAME(i),
                                    *expected, axis, tensor->shape[axis]);
            }
            *expected = tensor->shape[axis];
        }
        pattern += rank + 1;
    }
    return KM_OK;
}

static km_status check_attributes(const km_request *request, km_error *error) {
    const char *type_codes = km_signatures[request->op].attributes;
    for (int i = 0; type_codes[i]; i++) {
        const uint32_t word = km_read_word(request->attributes, i);
        const uint32_t min_value = type_codes[i] == 'p';
        uint32_t max_value = INT32_MAX;
        switch (type_codes[i]) {
        case 'f':
            max_value = 0x7F7FFFFF; /* FLT_MAX: non-negative floats are ordered like their bits */
            break;
        case 'b':
            max_value = 1;
            break;
        case 'a':
            max_value = KM_HARD_SWISH;
            break;
        case 'm':
            max_value = request->tensors[0]->rank == 4 ? KM_BICUBIC : KM_NEAREST;
            break;
        case 'e':
            max_value = KM_REFLECTION;
            break;
        default:
            break;
        }
        if (word >= min_value && word <= max_value) {
            continue;
        }
        if (type_codes[i] == 'f') {
            km_append_message(error, "%s: expected a finite number of at least 0, got ",
                              km_get_attribute_name(request->op, i));
            km_append_float(error, word);
            return KM_INVALID_ARGUMENT;
        }
        return FAIL_INVALID("%s: expected %d to %d, got %d", km_get_attribute_name(request->op, i),
                            (int)min_value, (int)max_value, (int)word);
    }
    return KM_OK;
}

static km_status check_groups(const km_request *request, int tensor_index, int axis, int word_index,
                              km_error *error) {
    const uint32_t channel_count = (uint32_t)request->tensors[tensor_index]->shape[axis];
    const uint32_t group_count = km_read_word(request->attributes, word_index);
    if (channel_count % group_count != 0) {
        return FAIL_INVALID("groups: expected a divisor of %d, axis %d of %s, got %d",
                            (int)channel_count, axis, TENSOR_NAME(tensor_index), (int)group_count);
    }
    return KM_OK;
}

static km_status check_conv(const km_request *request, km_error *error) {
    const km_tensor *input = request->tensors[CONV_INPUT];
    const km_tensor *weight = request->tensors[CONV_WEIGHT];
    const km_tensor *residual = request->tensors[CONV_RESIDUAL];
    const km_tensor *output = request->tensors[CONV_OUTPUT];
    const void *words = request->attributes; /* stride, both paddings, dilation, groups */
    const int spatial_rank = input->rank - 2;
    KM_TRY(check_groups(request, CONV_INPUT, 1, 4 * spatial_rank, error));
    KM_TRY(check_groups(request, CONV_WEIGHT, 0, 4 * spatial_rank, error));
    const ptrdiff_t channels_per_group =
        input->shape[1] / (ptrdiff_t)km_read_word(words, 4 * spatial_rank);
    if (weight->shape[1] != channels_per_group) {
        return FAIL_INVALID("weight: expected %td on axis 1, got %td", channels_per_group,
                            weight->shape[1]);
    }
    for (int i = 0; i < spatial_rank; i++) {
        const int64_t stride = km_read_word(words, i);
        const int64_t padded_size = (int64_t)input->shape[2 + i] +
                                    km_read_word(words, spatial_rank + i) +
                                    km_read_word(words, 2 * spatial_rank + i);
        const int64_t effective_kernel_size =
            (int64_t)km_read_word(words, 3 * spatial_rank + i) * (weight->shape[2 + i] - 1) + 1;
        const int64_t remainder =
            padded_size - effective_kernel_size - (output->shape[2 + i] - 1) * stride;
        if (remainder < 0 || remainder >= stride) {
            return effective_kernel_size > padded_size
                       ? FAIL_INVALID("weight: expected a window within the padded input's "
                                      "%lld on axis %d, got %lld",
                                      (long long)padded_size, 2 + i,
                                      (long long)effective_kernel_size)
                       : FAIL_INVALID(
                             "output: expected %lld on axis %d, got %td",
                             (long long)((padded_size - effective_kernel_size) / stride + 1), 2 + i,
                             output->shape[2 + i]);
        }
    }
    if (residual && !km_is_layout_equivalent(residual, output->layout)) {
        return FAIL_INVALID("residual: expected the output's layout %s, got %s",
                            km_get_layout_name(output->layout),
                            km_get_layout_name(residual->layout));
    }
    return KM_OK;
}

static km_status check_mhc_pre(const km_request *request, km_error *error) {
    const km_tensor *const *tensors = request->tensors;
    const int64_t stream_count = (int32_t)tensors[MHC_X]->shape[1];
    const int64_t phi_row_count = stream_count * stream_count + 2 * stream_count;
    const int64_t phi_column_count = stream_count * tensors[MHC_X]->shape[2];
    const ptrdiff_t *phi_shape = tensors[MHC_PHI]->shape;
    if (phi_shape[0] != phi_row_count || phi_shape[1] != phi_column_count) {
        return FAIL_INVALID("phi: expected shape [%lld, %lld], got [%td, %td]",
                            (long long)phi_row_count, (long long)phi_column_count, phi_shape[0],
                            phi_shape[1]);
    }
    if (!tensors[MHC_INV_RMS] != !tensors[MHC_H_MIX] ||
        !tensors[MHC_INV_RMS] != !tensors[MHC_H_PRE]) {
        return KM_FAIL(KM_NULL_POINTER, "inv_rms, h_mix, h_pre: expected all or none, got some");
    }
    return KM_OK;
}

/* Checks the constraints that a signature's strings cannot express. */
static km_status check_relations(const km_request *request, km_error *error) {
    switch (request->op) {
    case KM_CONV2D:
    case KM_CONV3D:
        return check_conv(request, error);
    case KM_GROUP_NORM:
        return check_groups(request, 0, 1, 0, error);
    case KM_MHC_PRE:
        return check_mhc_pre(request, error);
    default:
        return KM_OK;
    }
}

km_status km_diagnose(const km_request *request, km_error *error) {
    KM_TRY(check_each_tensor(request, check_dtype, error));
    KM_TRY(check_each_tensor(request, check_extents, error));
    if (request->op != KM_MODEL) {
        KM_TRY(check_shapes(request, error));
    }
    KM_TRY(check_each_tensor(request, check_layout, error));
    KM_TRY(check_attributes(request, error));
    KM_TRY(check_relations(request, error));
    km_append_suggestion(request, error);
    return KM_NO_SPECIALIZATION;
}

#endif
