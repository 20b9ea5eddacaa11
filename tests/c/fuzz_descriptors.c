/* Mutates a valid call, one field at a time. If planning still succeeds, runs it on buffers of
 * exactly the size that its descriptors imply. */
#include <assert.h>
#include <string.h>

#include "calls.h"
#include "operators.h"

#define MAX_SPAN_ELEMENTS 100000 /* of one tensor's address range */

typedef struct input_reader {
    const uint8_t *cursor;
    size_t remaining_bytes;
} input_reader;

static unsigned read_byte(input_reader *reader) {
    return reader->remaining_bytes ? (reader->remaining_bytes--, *reader->cursor++) : 0;
}

/* Returns a small integer in most cases, else one near a power of two, of either sign. */
static int64_t read_integer(input_reader *reader) {
    const unsigned selector = read_byte(reader);
    if (selector < 192) {
        return (int64_t)selector - 32;
    }
    const unsigned delta = read_byte(reader);
    const uint64_t value = ((uint64_t)1 << (selector - 192)) + delta % 8 - 4;
    return (int64_t)(delta & 128 ? 0 - value : value);
}

static void mutate_call(test_call *call, ptrdiff_t strides[][KM_MAX_RANK], input_reader *reader) {
    const unsigned mutation = read_byte(reader) % 10;
    const unsigned i = read_byte(reader) % (unsigned)call->tensor_count;
    km_tensor *tensor = &call->tensors[i];
    const unsigned position = read_byte(reader);
    const int64_t value = read_integer(reader);
    switch (mutation) {
    case 0:
        tensor->dtype = (int32_t)value;
        break;
    case 1:
        tensor->layout = (int32_t)value;
        break;
    case 2:
        tensor->rank = (int32_t)value;
        break;
    case 3:
        tensor->shape[position % KM_MAX_RANK] = value;
        break;
    case 4:
        call->attributes[position % 16] = (uint32_t)value;
        break;
    case 5:
        call->tensor_pointers[i] = call->tensor_pointers[i] ? NULL : tensor;
        break;
    case 6: /* replace all extents equal to this one, which often keeps the call valid */
        for (ptrdiff_t old_extent = tensor->shape[position % KM_MAX_RANK], k = 0;
             k < (ptrdiff_t)call->tensor_count * KM_MAX_RANK; k++) {
            ptrdiff_t *extent = &call->tensors[k / KM_MAX_RANK].shape[k % KM_MAX_RANK];
            *extent = *extent == old_extent ? value : *extent;
        }
        break;
    default:
        tensor->strides = strides[i];
        strides[i][position % KM_MAX_RANK] = value;
    }
}

/* Allocates the data of planned tensor `i`. Returns false if it spans more than
 * MAX_SPAN_ELEMENTS. */
static bool allocate_tensor(test_call *call, int i) {
    const km_tensor *tensor = &call->tensors[i];
    const km_tensor_type *type = &call->plan.specialization->tensors[i];
    const ptrdiff_t size = (ptrdiff_t)get_element_size(tensor->dtype);
    ptrdiff_t elements_before = 0;
    ptrdiff_t elements_after =
        (ptrdiff_t)type->bytes / size * (type->flags & KM_BATCHED ? call->plan.batch : 1);
    if (elements_after > MAX_SPAN_ELEMENTS) {
        return false;
    }
    elements_after = tensor->strides ? 1 : elements_after;
    for (int axis = 0; tensor->strides && axis < tensor->rank; axis++) {
        const ptrdiff_t last_offset = tensor->strides[axis] * (tensor->shape[axis] - 1);
        elements_before -= last_offset < 0 ? last_offset : 0;
        elements_after += last_offset > 0 ? last_offset : 0;
    }
    if (elements_before + elements_after > MAX_SPAN_ELEMENTS) {
        return false;
    }
    call->data[i] =
        (char *)allocate_for_call(call, (size_t)((elements_before + elements_after) * size)) +
        elements_before * size;
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input_reader reader = {data, size};
    test_call *call =
        create_call(&operators_library, (int)read_byte(&reader) % operators_library.count, 1);
    const unsigned options = read_byte(&reader);
    ptrdiff_t strides[KM_MAX_STAGED][KM_MAX_RANK] = {{0}};
    for (int i = 0; i < call->tensor_count; i++) {
        ptrdiff_t stride = 1;
        for (int axis = call->tensors[i].rank - 1; axis >= 0;
             stride *= call->tensors[i].shape[axis--]) {
            strides[i][axis] = stride;
        }
    }
    while (reader.remaining_bytes) {
        mutate_call(call, strides, &reader);
    }
    const km_status status = plan_call(call);
    assert((status == KM_OK) == (strlen(call->error.message) == 0));
    assert((status == KM_OK) == (call->plan.specialization != NULL));
    /* Kernels are slow under the fuzzer, so most inputs stop after planning. */
    bool should_run = status == KM_OK && options % 4 == 0;
    for (int i = 0; should_run && i < call->tensor_count; i++) {
        should_run = !call->tensor_pointers[i] || allocate_tensor(call, i);
    }
    if (should_run) {
        const km_status pack_status = options & 4 ? pack_weights(call) : KM_OK;
        allocate_workspace(call);
        const km_status run_status = run_call(call);
        assert(pack_status == KM_OK && run_status == KM_OK);
    }
    free_call(call);
    return 0;
}
