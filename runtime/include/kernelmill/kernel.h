/* Compiler attributes, index arithmetic and prefetching for all generated kernels. */
#ifndef KERNELMILL_KERNEL_H
#define KERNELMILL_KERNEL_H

#include "kernelmill/compiler.h"

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include "kernelmill/call.h"

#if defined(__GNUC__)
#define KM_PRAGMA(text) _Pragma(#text)
#define KM_UNROLL(count) KM_PRAGMA(GCC unroll count)
#if defined(__clang__) && !defined(__OPTIMIZE__)
/* At -O0, each inlined copy would have stack slots of its own. */
#define KM_ALWAYS_INLINE static inline __attribute__((unused))
#else
#define KM_ALWAYS_INLINE static inline __attribute__((always_inline, unused))
#endif
/* For hot loops: in a function of its own, a loop can use all registers. */
#define KM_NOINLINE static __attribute__((noinline, unused))
#define KM_COLD static __attribute__((noinline, cold))
#define KM_OPTIMIZATION_BARRIER(variable) __asm__("" : "+r"(variable))
#define KM_LIKELY(condition) __builtin_expect(condition, 1)
#define KM_IS_CONSTANT(value) __builtin_constant_p(value)
#define KM_PREFETCH(address) __builtin_prefetch(address)
#else
#define KM_UNROLL(count)
#define KM_ALWAYS_INLINE static inline
#define KM_NOINLINE static inline
#define KM_COLD static
#define KM_OPTIMIZATION_BARRIER(variable) ((void)(variable))
#define KM_LIKELY(condition) (condition)
#define KM_IS_CONSTANT(value) 0
#define KM_PREFETCH(address) ((void)(address))
#endif

/* Load or store the first `lane_count` elements. For a constant `lane_count`, the compiler removes
 * the comparison. */
#define km_load_partial(type, p, lane_count)                                                       \
    ((lane_count) == KM_LANES ? km_load_##type(p) : km_load_partial_##type(p, (int)(lane_count)))
#define km_store_partial(type, p, v, lane_count)                                                   \
    ((lane_count) == KM_LANES ? km_store_##type(p, v)                                              \
                              : km_store_partial_##type(p, v, (int)(lane_count)))

typedef ptrdiff_t km_index;

KM_ALWAYS_INLINE km_index km_min_index(km_index a, km_index b) { return a < b ? a : b; }
KM_ALWAYS_INLINE km_index km_max_index(km_index a, km_index b) { return a > b ? a : b; }
KM_ALWAYS_INLINE km_index km_ceil_div(km_index a, km_index b) { return (a + b - 1) / b; }
KM_ALWAYS_INLINE km_index km_clamp_index(km_index a, km_index low, km_index high) {
    return km_max_index(low, km_min_index(a, high));
}

/* Returns `count`, hidden from constant propagation. With a known small trip count, GCC unrolls a
 * loop despite KM_UNROLL, hoists all its operands, and spills them. */
KM_ALWAYS_INLINE km_index km_hide_constant(km_index count) {
    KM_OPTIMIZATION_BARRIER(count);
    return count;
}

/* Returns `base` + `byte_offset` for a prefetch. The result may be outside the buffer, so it is an
 * integer: such a pointer would be undefined behavior. */
KM_ALWAYS_INLINE uintptr_t km_offset_address(const void *base, km_index byte_offset) {
    return (uintptr_t)base + (uintptr_t)byte_offset;
}

KM_ALWAYS_INLINE void km_prefetch_address(uintptr_t address) {
    KM_PREFETCH((const void *)address); // NOLINT(*-no-int-to-ptr)
}

KM_ALWAYS_INLINE void km_prefetch(const void *base, km_index byte_offset) {
    km_prefetch_address(km_offset_address(base, byte_offset));
}

/* A FIFO of addresses that a micro-kernel prefetches between its FMAs. `*end` is a harmless
 * sentinel address, which `km_dequeue_prefetch` repeats once the queue is empty. */
typedef struct km_prefetch_queue {
    uintptr_t *next;
    uintptr_t *end;
    uintptr_t *limit;
} km_prefetch_queue;

/* `storage` must hold `capacity + 1` addresses. */
KM_ALWAYS_INLINE km_prefetch_queue km_make_prefetch_queue(void *storage, km_index capacity) {
    const km_prefetch_queue queue = {(uintptr_t *)storage, (uintptr_t *)storage,
                                     (uintptr_t *)storage + capacity};
    *queue.end = (uintptr_t)storage;
    return queue;
}

/* Enqueues `span_count` contiguous spans of `span_bytes`, `stride_bytes` apart, as one address per
 * `block_bytes`. Drops the addresses that exceed the capacity. */
KM_ALWAYS_INLINE void km_enqueue_prefetch(km_prefetch_queue *queue, uintptr_t start,
                                          km_index span_count, km_index stride_bytes,
                                          km_index span_bytes, km_index block_bytes) {
    uintptr_t *end = queue->end;
    for (km_index span = 0; span < span_count; span++, start += (uintptr_t)stride_bytes) {
        const uintptr_t stop = start + (uintptr_t)span_bytes;
        for (uintptr_t address = start & ~(uintptr_t)63; address < stop && end < queue->limit;
             address += (uintptr_t)block_bytes) {
            *end++ = address;
        }
    }
    *end = (uintptr_t)queue->limit;
    queue->end = end;
}

KM_ALWAYS_INLINE uintptr_t km_dequeue_prefetch(km_prefetch_queue *queue) {
    const uintptr_t address = *queue->next;
    queue->next += queue->next < queue->end;
    return address;
}

KM_ALWAYS_INLINE void *km_offset_pointer(void *base, km_index byte_offset) {
    return (char *)base + byte_offset;
}
KM_ALWAYS_INLINE const void *km_offset_const_pointer(const void *base, km_index byte_offset) {
    return (const char *)base + byte_offset;
}

KM_ALWAYS_INLINE void km_trace_step(const km_call *call, int step) {
    if (call->trace) {
        call->trace(call->trace_context, step);
    }
}

#endif
