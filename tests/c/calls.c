#define _POSIX_C_SOURCE 200809L // NOLINT(bugprone-reserved-identifier)

#include "calls.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const size_t attribute_bytes[KM_MODEL + 1] = {
    [KM_CONV2D] = sizeof(km_conv2d_attributes),
    [KM_CONV3D] = sizeof(km_conv3d_attributes),
    [KM_GROUP_NORM] = sizeof(km_group_norm_attributes),
    [KM_AFFINE_GRID] = sizeof(km_affine_grid_attributes),
    [KM_GRID_SAMPLE] = sizeof(km_grid_sample_attributes),
    [KM_AFFINE_SAMPLE] = sizeof(km_affine_sample_attributes),
    [KM_MHC_PRE] = sizeof(km_mhc_pre_attributes),
    [KM_MHC_SINKHORN] = sizeof(km_mhc_sinkhorn_attributes),
};

size_t get_element_size(int dtype) { return dtype == KM_F32 ? 4 : 2; }

/* Fills `data` with random values of either sign and magnitudes in [1/8, 2): two random exponent
 * bits and a random mantissa. */
static void fill_random(void *data, size_t bytes, int dtype, uint32_t state) {
    static const int mantissa_bits[] = {23, 10, 7};
    static const uint32_t min_exponent[] = {124, 12, 124};
    const size_t size = get_element_size(dtype);
    for (size_t offset = 0; offset < bytes; offset += size) {
        state = state * 1664525U + 1013904223U;
        const int shift = mantissa_bits[dtype];
        const uint32_t sign = (state >> 31) << (8 * size - 1);
        const uint32_t bits =
            sign | ((min_exponent[dtype] << shift) + (state << 1 >> (30 - shift)));
        memcpy((char *)data + offset, &bits, size);
    }
}

void *allocate_for_call(test_call *call, size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory || call->allocation_count == sizeof call->allocations / sizeof *call->allocations) {
        abort();
    }
    return call->allocations[call->allocation_count++] = memset(memory, POISON_BYTE, bytes);
}

test_call *create_call(const km_library *library, int index, ptrdiff_t batch) {
    test_call *call = calloc(1, sizeof *call);
    call->library = library;
    call->specialization = library->specializations[index];
    call->tensor_count = call->specialization->tensor_count;
    if (call->specialization->attributes) {
        memcpy(call->attributes, call->specialization->attributes,
               attribute_bytes[call->specialization->op]);
    }
    for (int i = 0; i < call->tensor_count; i++) {
        const km_tensor_type *type = &call->specialization->tensors[i];
        if (!type->flags) {
            continue;
        }
        const ptrdiff_t batch_size = type->flags & KM_BATCHED ? batch : 1;
        call->bytes[i] = type->bytes * (size_t)batch_size;
        call->data[i] = allocate_for_call(call, call->bytes[i]);
        call->tensors[i] =
            (km_tensor){call->data[i], type->dtype, type->layout, type->rank, {0}, NULL};
        for (int axis = 0; axis < type->rank; axis++) {
            call->tensors[i].shape[axis] = type->shape[axis] * (axis == 0 ? batch_size : 1);
        }
        call->tensor_pointers[i] = &call->tensors[i];
        if (!is_output_tensor(call, i)) {
            fill_random(call->data[i], call->bytes[i], type->dtype, (uint32_t)i * 2654435761U);
        }
    }
    return call;
}

void free_call(test_call *call) {
    for (int i = 0; i < call->allocation_count; i++) {
        free(call->allocations[i]);
    }
    free(call);
}

km_status plan_call(test_call *call) {
    return km_plan_call(&call->plan, call->library, call->specialization->op, call->tensor_pointers,
                        call->tensor_count, call->attributes, &call->error);
}

void allocate_workspace(test_call *call) {
    const int threads = call->context.threads ? call->context.threads->count : 1;
    call->context.workspace_bytes =
        km_workspace_size(&call->plan, threads, call->context.weights != NULL);
    call->context.workspace = allocate_for_call(call, call->context.workspace_bytes);
}

km_status pack_weights(test_call *call) {
    const size_t bytes = km_packed_size(&call->plan);
    void *packed = allocate_for_call(call, bytes);
    call->context.weights = packed;
    call->context.weights_bytes = bytes;
    allocate_workspace(call);
    return km_pack(&call->plan, call->data, packed, bytes, &call->context, &call->error);
}

km_status run_call(test_call *call) {
    return km_run(&call->plan, call->data, &call->context, &call->error);
}

bool is_output_tensor(const test_call *call, int tensor_index) {
    return call->specialization->tensors[tensor_index].flags & KM_OUTPUT;
}

bool is_poisoned(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        if (((const unsigned char *)data)[i] != POISON_BYTE) {
            return false;
        }
    }
    return true;
}

void *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    void *contents = NULL;
    if (!file || fseek(file, 0, SEEK_END) != 0) {
        abort();
    }
    *bytes = (size_t)ftell(file);
    if (fseek(file, 0, SEEK_SET) != 0 || posix_memalign(&contents, 64, *bytes) != 0 ||
        fread(contents, 1, *bytes, file) != *bytes || fclose(file) != 0) {
        abort();
    }
    return contents;
}
