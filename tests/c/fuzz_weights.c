/* Runs a model with a weight file whose length and header the fuzzer mutates. The file must be
 * accepted if and only if it is not truncated and its header is unchanged. */
#define _POSIX_C_SOURCE 200809L // NOLINT(bugprone-reserved-identifier)

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"
#include "mapped.h"

enum { LENGTH_BYTES = 2, HEADER_BYTES = 64, USED_HEADER_BYTES = 32 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const uint8_t *file;
    static size_t file_bytes;
    if (!file) {
        file = read_file(WEIGHT_FILE, &file_bytes);
    }
    if (size < LENGTH_BYTES) {
        return 0;
    }
    const size_t truncated_bytes = (size_t)(data[0] + 256 * data[1]) % (file_bytes + 1);
    const size_t bytes = file_bytes - truncated_bytes;
    uint8_t *image = NULL;
    if (posix_memalign((void **)&image, 64, bytes) != 0) {
        abort();
    }
    memcpy(image, file, bytes);
    for (size_t i = 0; i < size - LENGTH_BYTES && i < HEADER_BYTES && i < bytes; i++) {
        image[i] ^= data[LENGTH_BYTES + i];
    }

    test_call *call = create_call(&mapped_library, 0, 1);
    const km_status plan_status = plan_call(call);
    allocate_workspace(call);
    call->context.weights = image;
    call->context.weights_bytes = bytes;
    const bool is_accepted = run_call(call) == KM_OK;
    assert(plan_status == KM_OK);
    assert(is_accepted == (truncated_bytes == 0 && memcmp(image, file, USED_HEADER_BYTES) == 0));
    assert(is_accepted != is_poisoned(call->data[2], call->bytes[2]));
    free_call(call);
    free(image);
    return 0;
}
