/* The kernelmill runtime: plan a call once, then run it. No function allocates, prints or
 * aborts. */
#ifndef KERNELMILL_KERNELMILL_H
#define KERNELMILL_KERNELMILL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernelmill/call.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Incremented whenever libraries and runtimes of different versions become incompatible. */
#define KM_ABI_VERSION 1

#define KM_MAX_RANK 8
#define KM_MAX_STAGED 11 /* the maximum tensor count of a call with strided tensors */
#define KM_MESSAGE_BYTES 1024

typedef enum km_status {
    KM_OK,
    KM_NULL_POINTER,
    KM_INVALID_ARGUMENT,
    KM_NO_SPECIALIZATION,
    KM_UNSUPPORTED_CPU,
    KM_BUFFER_TOO_SMALL,
    KM_VERSION_MISMATCH
} km_status;

/* The error message of a failed call; empty on success or under KM_NO_MESSAGES. Every `error`
 * parameter may be NULL. */
typedef struct km_error {
    char message[KM_MESSAGE_BYTES];
} km_error;

const char *km_status_name(km_status status);

/* Structures store these as fixed-width integers: the size of an enum depends on compiler flags. */
enum km_dtype { KM_F32, KM_F16, KM_BF16 };
enum km_layout { KM_PLAIN, KM_CHANNELS_LAST, KM_BLOCKED, KM_FRACTAL_Z };
enum km_cpu { KM_CPU_ANY, KM_CPU_AVX2, KM_CPU_AVX512, KM_CPU_NEON, KM_CPU_RVV };
enum km_operator {
    KM_CONV2D,
    KM_CONV3D,
    KM_GROUP_NORM,
    KM_AFFINE_GRID,
    KM_GRID_SAMPLE,
    KM_AFFINE_SAMPLE,
    KM_MHC_PRE,
    KM_MHC_SINKHORN,
    KM_MHC_POST,
    KM_MODEL
};

typedef struct km_tensor {
    void *data; /* unused by planning; aligned to the element size; read-only for an input */
    int32_t dtype;
    int32_t layout;
    int32_t rank;
    ptrdiff_t shape[KM_MAX_RANK]; /* logical, (N, C, spatial...), in every layout */
    const ptrdiff_t *strides;     /* in elements, for each logical axis; NULL if dense */
} km_tensor;

/* The resources of a run, other than its tensors. Set unused members to zero. */
typedef struct km_context {
    void *workspace; /* needs no alignment; one per concurrent run */
    size_t workspace_bytes;
    const void *weights; /* the output of `km_pack`, or a model's weight file */
    size_t weights_bytes;
    const km_threads *threads;              /* NULL: run on the calling thread */
    void (*trace)(void *context, int step); /* called after each kernel */
    void *trace_context;
} km_context;

/* ---- A library's specialization table: defined by generated code, public to read. ---- */

enum km_tensor_flag {
    KM_PRESENT = 1,
    KM_OUTPUT = 2,
    KM_BATCHED = 4, /* the leading extent is a run-time value, stored in `shape` as 1 */
    KM_PACK_READS = 8,
    KM_RUN_USES = 16
};

typedef struct km_tensor_type {
    const char *name;
    const int32_t *shape;
    size_t bytes; /* dense size; per batch element if KM_BATCHED */
    uint8_t dtype;
    uint8_t layout;
    uint8_t rank;
    uint8_t flags;
} km_tensor_type;

/* One problem, compiled for one target. */
typedef struct km_specialization {
    const char *name;
    const char *target;
    const char *algorithms;        /* human-readable description of its kernels */
    const km_tensor_type *tensors; /* inputs then outputs */
    const uint32_t *attributes;    /* the operator's attribute structure, as 32-bit words */
    km_entry *pack;                /* NULL if there is nothing to pack */
    km_entry *run;
    size_t packed_bytes;
    size_t fixed_bytes;  /* workspace size, apart from the next two terms */
    size_t item_bytes;   /* workspace per batch element */
    size_t thread_bytes; /* workspace per additional thread */
    uint32_t key;        /* a hash of the problem */
    uint32_t id;         /* unique in the library */
    int32_t tensor_count;
    uint8_t op;
    uint8_t cpu;
    uint8_t alignment;
    uint8_t has_checksum; /* if 0, the library may end before its `verify_constants` */
} km_specialization;

typedef struct km_library {
    uint32_t abi_version;
    const char *name;
    const km_specialization *const *specializations; /* sorted by key, then by preference */
    int32_t count;
    uint32_t build[2];      /* a hash of the generated code and the constants */
    const void *constants;  /* the weight file's image; NULL unless it is linked in */
    size_t constants_bytes; /* 0 if the library has none */
    /* Whether the bytes after a weight file's header match the checksum; cached for each copy. */
    bool (*verify_constants)(const void *constants);
} km_library;

/* Whether this CPU and its operating system support `cpu`, an `enum km_cpu` value. */
bool km_cpu_supports(int cpu);

/* ---- Plan, pack, run. ---- */

/* A plan may be copied, stored and shared between threads. It points only into the library. */
typedef struct km_plan {
    const km_library *library;
    const km_specialization *specialization; /* NULL if planning failed */
    ptrdiff_t batch;
    /* The remaining members are private to the runtime. */
    size_t workspace_bytes;
    uint32_t staged; /* bit i: tensor i is strided, and copied through the workspace */
    ptrdiff_t strides[KM_MAX_STAGED][KM_MAX_RANK];
} km_plan;

/* Selects the specialization for `tensors` and this CPU. `tensors` has `count` entries: the
 * operator's inputs, then its outputs, NULL for absent ones. operators.h has a typed wrapper for
 * each operator. */
km_status km_plan_call(km_plan *plan, const km_library *library, int op,
                       const km_tensor *const *tensors, int count, const void *attributes,
                       km_error *error);

/* Plans `library->specializations[index]` with dense tensors. `batch` must be 1 for a
 * specialization of fixed shape. */
km_status km_plan_specialization(km_plan *plan, const km_library *library, int index,
                                 ptrdiff_t batch, km_error *error);

/* Returns the workspace bytes that `km_run` needs on `threads` threads, including alignment
 * padding. `packed` says whether the run gets packed weights. Returns SIZE_MAX if the size
 * overflows. */
size_t km_workspace_size(const km_plan *plan, int threads, bool packed);

size_t km_packed_size(const km_plan *plan);

/* Packs the weight tensors of `data` into `packed`, for any plan of the same specialization. The
 * packed weights must not move afterward. `context` may be NULL unless a weight is strided. */
km_status km_pack(const km_plan *plan, void *const *data, void *packed, size_t packed_bytes,
                  const km_context *context, km_error *error);

/* `data` has one pointer per planned tensor, in the same order. It includes the original weights
 * even if they were packed. */
km_status km_run(const km_plan *plan, void *const *data, const km_context *context,
                 km_error *error);

/* Plans and runs, with the data pointers of the descriptors. `data` is scratch for `count`
 * pointers. */
km_status km_plan_and_run(const km_library *library, int op, const km_tensor *const *tensors,
                          void **data, int count, const void *attributes, const km_context *context,
                          km_error *error);

/* Runs the first specialization that this CPU supports: for libraries with one problem. */
km_status km_run_first(const km_library *library, void *const *data, const km_context *context,
                       km_error *error);

#ifdef __cplusplus
}
#endif

#include "kernelmill/operators.h"

#endif
