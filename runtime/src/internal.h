/* Declarations shared by the runtime's source files. */
#ifndef KERNELMILL_INTERNAL_H
#define KERNELMILL_INTERNAL_H

#include "kernelmill/compiler.h"

#include <string.h>

#include "kernelmill/kernelmill.h"

#define KM_TRY(call)                                                                               \
    do {                                                                                           \
        const km_status try_status = (call);                                                       \
        if (try_status != KM_OK) {                                                                 \
            return try_status;                                                                     \
        }                                                                                          \
    } while (0)

/* Returns a + b * c, or SIZE_MAX if that or `a` exceeds PTRDIFF_MAX, so that an overflow
 * propagates. */
size_t km_saturating_multiply_add(size_t a, size_t b, size_t c);

static inline size_t km_get_element_size(int dtype) { return dtype == KM_F32 ? 4 : 2; }

static inline size_t km_get_tensor_bytes(const km_plan *plan, const km_tensor_type *type) {
    return type->flags & KM_BATCHED ? type->bytes * (size_t)plan->batch : type->bytes;
}

/* Returns the bytes from `offset` to the next multiple of `alignment`, a power of two. */
static inline size_t km_get_alignment_padding(uintptr_t offset, size_t alignment) {
    return (size_t)(0 - offset) & (alignment - 1);
}

/* A staged tensor is a strided one: kernels access a dense copy of it in the workspace. */
static inline bool km_is_staged(const km_plan *plan, int index) {
    return index < KM_MAX_STAGED && (plan->staged >> index & 1);
}

/* ---- signatures.c, diagnose.c: validation of a call. ---- */

/* The arguments of `km_plan_call`. */
typedef struct km_request {
    const km_library *library;
    int op;
    const km_tensor *const *tensors;
    int tensor_count;
    const void *attributes;
} km_request;

/* An operator's tensors and attributes. signatures.c defines the encoding of the strings. */
typedef struct km_signature {
    uint16_t optional_mask; /* bit i: tensor i is optional */
    uint8_t tensor_count;
    uint8_t word_count; /* of the attribute structure */
#ifndef KM_NO_MESSAGES
    const char *dtypes;
    const char *layouts;
    const char *attributes;
    const char *shapes;
#endif
} km_signature;

extern const km_signature km_signatures[KM_MODEL + 1];

static inline uint32_t km_read_word(const void *words, int index) {
    uint32_t word;
    memcpy(&word, (const char *)words + sizeof word * (size_t)index, sizeof word);
    return word;
}

/* Reports why no specialization matches `request`: an invalid argument, or a valid call that was
 * not generated. */
#ifdef KM_NO_MESSAGES
#define km_diagnose(request, error) KM_NO_SPECIALIZATION
#else
km_status km_diagnose(const km_request *request, km_error *error);
#endif

/* ---- plan.c ---- */

/* Whether `layout` and `tensor->layout` give the same element order for the shape of `tensor`. */
bool km_is_layout_equivalent(const km_tensor *tensor, int layout);

/* ---- strides.c ---- */

/* Validates `tensor->strides`, and marks tensor `index` as staged unless they are the dense strides
 * of its layout. */
km_status km_plan_strides(km_plan *plan, int index, const km_tensor *tensor, km_error *error);

/* Copies an input from `strided` to `dense`, or an output from `dense` to `strided`. */
void km_copy_staged_tensor(const km_plan *plan, int index, void *strided, void *dense);

/* The addresses [start, end). */
typedef struct km_address_range {
    uintptr_t start;
    uintptr_t end;
} km_address_range;

km_address_range km_get_tensor_range(const km_plan *plan, int index, const void *data);

/* ---- weights.c: the header of a weight file, and of packed weights. ---- */

#define KM_WEIGHTS_HEADER_BYTES 64

/* `owner` is the specialization that packed the weights, or NULL for the library's constants. */
void km_write_weights_header(void *image, const km_library *library,
                             const km_specialization *owner);
km_status km_check_weights(const void *image, size_t bytes, const km_library *library,
                           const km_specialization *owner, km_error *error);

/* ---- message.c, suggest.c: KM_NO_MESSAGES removes these calls and their arguments. ---- */

#ifdef KM_NO_MESSAGES
#define KM_IF_MESSAGES(call) (0 ? (call) : (void)0)
#else
#define KM_IF_MESSAGES(call) (call)
#endif

#define KM_FAIL(status, ...) (KM_IF_MESSAGES(km_append_message(error, __VA_ARGS__)), (status))

static inline void km_clear_error(km_error *error) {
    if (error) {
        error->message[0] = 0;
    }
}

/* Appends to `error->message`. Supports %s, %d, %td, %zu and %lld. */
#ifdef __GNUC__
__attribute__((format(printf, 2, 3)))
#endif
void km_append_message(km_error *error, const char *format, ...);
void km_append_extents(km_error *error, const ptrdiff_t *extents, int rank);
void km_append_float(km_error *error, uint32_t bits);

/* Appends the nearest specializations, and the spec entry that would match `request`. */
void km_append_suggestion(const km_request *request, km_error *error);

const char *km_get_operator_name(int op);
const char *km_get_tensor_name(const km_request *request, int index);
const char *km_get_attribute_name(int op, int word_index);
const char *km_get_dtype_name(int dtype);
const char *km_get_layout_name(int layout);

#endif
