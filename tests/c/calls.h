/* A valid call of any specialization of a library, for tests to run or to corrupt. Every buffer has
 * its exact size, so that AddressSanitizer detects any out-of-bounds access. */
#ifndef CALLS_H
#define CALLS_H

#include "kernelmill/kernelmill.h"

#define POISON_BYTE 0xFF /* fills outputs and workspaces: a NaN in every dtype */

typedef struct test_call {
    const km_library *library;
    const km_specialization *specialization;
    int tensor_count;
    km_tensor tensors[KM_MAX_STAGED];
    const km_tensor *tensor_pointers[KM_MAX_STAGED]; /* NULL where a tensor is absent */
    void *data[KM_MAX_STAGED];
    size_t bytes[KM_MAX_STAGED];
    uint32_t attributes[16];
    km_plan plan;
    km_context context;
    km_error error;
    void *allocations[64];
    int allocation_count;
} test_call;

/* Creates a call of `library->specializations[index]`. The input values depend only on the tensor
 * types. A specialization of fixed shape ignores `batch`. */
test_call *create_call(const km_library *library, int index, ptrdiff_t batch);
void free_call(test_call *call);

/* Returns `bytes` filled with POISON_BYTE, which `free_call` frees. */
void *allocate_for_call(test_call *call, size_t bytes);

/* Selects the specialization by the descriptors, as an application would. */
km_status plan_call(test_call *call);

/* Allocates exactly `km_workspace_size` bytes as the context's workspace. */
void allocate_workspace(test_call *call);
km_status pack_weights(test_call *call);
km_status run_call(test_call *call);

bool is_output_tensor(const test_call *call, int tensor_index);
bool is_poisoned(const void *data, size_t bytes);
size_t get_element_size(int dtype);

/* Returns the contents of `path`, aligned to 64 bytes. The caller frees them. */
void *read_file(const char *path, size_t *bytes);

#endif
