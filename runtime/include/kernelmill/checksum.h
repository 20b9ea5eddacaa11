/* Verifies the constants of a weight file. The generator computes the same checksum. */
#ifndef KERNELMILL_CHECKSUM_H
#define KERNELMILL_CHECKSUM_H

#include <string.h>
#if !defined(__STDC_NO_ATOMICS__)
#include <stdatomic.h>
#endif

#include "kernelmill/kernelmill.h"

#define KM_VERIFIED_COPY_COUNT 16
#define KM_FINGERPRINT_WORD_COUNT 16

#if defined(ATOMIC_POINTER_LOCK_FREE) && ATOMIC_POINTER_LOCK_FREE == 2
typedef atomic_uintptr_t km_fingerprint;
#else
typedef volatile uintptr_t km_fingerprint;
#endif

/* Fletcher's sums over 32-bit words, modulo 2^64. */
typedef struct km_checksum {
    size_t word_count;
    uint64_t sum;
    uint64_t sum_of_sums;
} km_checksum;

/* Fingerprints of the verified copies of one file. Zero marks a free entry. */
typedef struct km_checksum_cache {
    km_fingerprint entries[KM_VERIFIED_COPY_COUNT];
} km_checksum_cache;

static inline uint32_t km_read_constant_word(const void *constants, size_t index) {
    uint32_t word;
    memcpy(&word, (const char *)constants + index * sizeof word, sizeof word);
    return word;
}

static inline bool km_verify_checksum(const km_checksum *expected, const void *constants) {
    uint64_t sum = 0;
    uint64_t sum_of_sums = 0;
    for (size_t i = 0; i < expected->word_count; i++) {
        sum += km_read_constant_word(constants, i);
        sum_of_sums += sum;
    }
    return sum == expected->sum && sum_of_sums == expected->sum_of_sums;
}

/* Returns a nonzero hash of the address and of evenly spaced words, since another file may reuse
 * the address. */
static inline uintptr_t km_compute_fingerprint(const void *constants, size_t word_count) {
    const size_t stride = word_count / KM_FINGERPRINT_WORD_COUNT;
    uintptr_t hash = (uintptr_t)constants;
    for (size_t i = 0; i < KM_FINGERPRINT_WORD_COUNT; i++) {
        hash = hash * 0x9E3779B1U + km_read_constant_word(constants, word_count - 1 - i * stride);
    }
    return hash != 0 ? hash : 1;
}

/* Threads that race may each verify the same copy, or evict an entry: both only cost time. */
static inline bool km_verify_checksum_once(const km_checksum *expected, const void *constants,
                                           km_checksum_cache *cache) {
    const uintptr_t fingerprint = km_compute_fingerprint(constants, expected->word_count);
    for (int i = 0; i < KM_VERIFIED_COPY_COUNT; i++) {
        if (cache->entries[i] == fingerprint) {
            return true;
        }
    }
    if (!km_verify_checksum(expected, constants)) {
        return false;
    }
    for (int i = KM_VERIFIED_COPY_COUNT - 1; i > 0; i--) {
        cache->entries[i] = cache->entries[i - 1];
    }
    cache->entries[0] = fingerprint;
    return true;
}

#endif
