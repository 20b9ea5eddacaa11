/* Kernels access only dense tensors. A strided tensor is staged: copied through the workspace. */
#include "internal.h"

static size_t get_absolute_stride(ptrdiff_t stride) {
    return stride < 0 ? 0 - (size_t)stride : (size_t)stride;
}

static ptrdiff_t get_extent(const km_plan *plan, const km_tensor_type *type, int axis) {
    return axis == 0 && (type->flags & KM_BATCHED) ? plan->batch : type->shape[axis];
}

/* Returns the logical axis at `position` in the dense memory order. A blocked type has strides only
 * where it is equivalent to channels-last. */
static int get_logical_axis(const km_tensor_type *type, int position) {
    if (type->layout == KM_PLAIN || position == 0) {
        return position;
    }
    return position == type->rank - 1 ? 1 : position + 1;
}

km_status km_plan_strides(km_plan *plan, int index, const km_tensor *tensor, km_error *error) {
    const km_tensor_type *type = &plan->specialization->tensors[index];
    if (tensor->layout > KM_CHANNELS_LAST) {
        return KM_FAIL(KM_INVALID_ARGUMENT, "%s: expected no strides in the layout %s", type->name,
                       km_get_layout_name(tensor->layout));
    }
    bool is_dense = true;
    bool is_non_overlapping = true;
    ptrdiff_t dense_stride = 1;
    size_t span_elements = 1;
    for (int position = type->rank - 1; position >= 0; position--) {
        const int axis = get_logical_axis(type, position);
        if (tensor->shape[axis] == 1) {
            continue;
        }
        const size_t stride = get_absolute_stride(tensor->strides[axis]);
        is_dense &= tensor->strides[axis] == dense_stride;
        dense_stride *= tensor->shape[axis];
        span_elements =
            km_saturating_multiply_add(span_elements, stride, (size_t)tensor->shape[axis] - 1);
        /* No two elements overlap if each stride exceeds the total span of the axes with smaller
         * strides. */
        size_t inner_span = 0;
        for (int other_axis = 0; other_axis < type->rank; other_axis++) {
            const size_t other_stride = get_absolute_stride(tensor->strides[other_axis]);
            inner_span += other_axis != axis && other_stride <= stride
                              ? other_stride * ((size_t)tensor->shape[other_axis] - 1)
                              : 0;
        }
        is_non_overlapping &= stride > inner_span;
    }
    if (is_dense) {
        return KM_OK;
    }
    const char *expected = NULL;
    if (km_saturating_multiply_add(0, span_elements, km_get_element_size(type->dtype)) ==
        SIZE_MAX) {
        expected = "strides that stay within memory";
    } else if (!is_non_overlapping && (type->flags & KM_OUTPUT)) {
        expected = "strides that give each element a distinct address";
    } else if (plan->specialization->tensor_count > KM_MAX_STAGED) {
        expected = "dense strides in a call of so many tensors";
    }
    if (expected) {
        KM_IF_MESSAGES(km_append_message(error, "%s: expected %s, got ", type->name, expected));
        KM_IF_MESSAGES(km_append_extents(error, tensor->strides, type->rank));
        return KM_INVALID_ARGUMENT;
    }
    memcpy(plan->strides[index], tensor->strides, type->rank * sizeof(ptrdiff_t));
    plan->staged |= (uint32_t)1 << index;
    return KM_OK;
}

km_address_range km_get_tensor_range(const km_plan *plan, int index, const void *data) {
    const km_tensor_type *type = &plan->specialization->tensors[index];
    const bool is_staged = km_is_staged(plan, index);
    const size_t element_size = km_get_element_size(type->dtype);
    km_address_range range = {(uintptr_t)data,
                              (uintptr_t)data +
                                  (is_staged ? element_size : km_get_tensor_bytes(plan, type))};
    for (int axis = 0; is_staged && axis < type->rank; axis++) {
        const ptrdiff_t last_offset =
            plan->strides[index][axis] * (get_extent(plan, type, axis) - 1);
        *(last_offset < 0 ? &range.start : &range.end) += (uintptr_t)last_offset * element_size;
    }
    return range;
}

static void copy_elements(char *destination, ptrdiff_t destination_stride, const char *source,
                          ptrdiff_t source_stride, ptrdiff_t count, ptrdiff_t element_size) {
    if (destination_stride == source_stride) {
        memcpy(destination, source, (size_t)(count * element_size));
    } else if (element_size == 4) {
        for (ptrdiff_t i = 0; i < count; i++) {
            memcpy(destination + i * destination_stride, source + i * source_stride, 4);
        }
    } else {
        for (ptrdiff_t i = 0; i < count; i++) {
            memcpy(destination + i * destination_stride, source + i * source_stride, 2);
        }
    }
}

void km_copy_staged_tensor(const km_plan *plan, int index, void *strided, void *dense) {
    const km_tensor_type *type = &plan->specialization->tensors[index];
    const ptrdiff_t element_size = (ptrdiff_t)km_get_element_size(type->dtype);

    /* The axes, innermost first. Adjacent axes that one stride can traverse are merged, to lengthen
     * the innermost copy. */
    struct {
        ptrdiff_t extent, stride_bytes, index;
    } axes[KM_MAX_RANK] = {{0}};
    int rank = 0;
    for (int position = type->rank - 1; position >= 0; position--) {
        const int axis = get_logical_axis(type, position);
        const ptrdiff_t extent = get_extent(plan, type, axis);
        if (extent == 1) {
            continue;
        }
        const ptrdiff_t stride_bytes = plan->strides[index][axis] * element_size;
        if (rank > 0 && (size_t)stride_bytes ==
                            (size_t)axes[rank - 1].stride_bytes * (size_t)axes[rank - 1].extent) {
            axes[rank - 1].extent *= extent;
        } else {
            axes[rank].extent = extent;
            axes[rank++].stride_bytes = stride_bytes;
        }
    }

    char *strided_cursor = strided;
    for (char *dense_cursor = dense;; dense_cursor += axes[0].extent * element_size) {
        if (type->flags & KM_OUTPUT) {
            copy_elements(strided_cursor, axes[0].stride_bytes, dense_cursor, element_size,
                          axes[0].extent, element_size);
        } else {
            copy_elements(dense_cursor, element_size, strided_cursor, axes[0].stride_bytes,
                          axes[0].extent, element_size);
        }
        int axis = 1;
        for (; axis < rank && ++axes[axis].index == axes[axis].extent; axis++) {
            strided_cursor -= axes[axis].stride_bytes * (axes[axis].extent - 1);
            axes[axis].index = 0;
        }
        if (axis >= rank) {
            return;
        }
        strided_cursor += axes[axis].stride_bytes;
    }
}
