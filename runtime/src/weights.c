/* The header that identifies the build that may read a weight image. docs/c-api.md has the
 * format. */
#include "internal.h"

enum {
    MAGIC_LOW,
    MAGIC_HIGH,
    FORMAT,
    OWNER,
    BUILD_LOW,
    BUILD_HIGH,
    BYTES_LOW,
    BYTES_HIGH,
    WORD_COUNT
};

static size_t get_image_bytes(const km_library *library, const km_specialization *owner) {
    return owner ? KM_WEIGHTS_HEADER_BYTES + owner->packed_bytes : library->constants_bytes;
}

void km_write_weights_header(void *image, const km_library *library,
                             const km_specialization *owner) {
    const uint64_t bytes = get_image_bytes(library, owner);
    const uint32_t header[WORD_COUNT] = {
        [MAGIC_LOW] = 0x45574D4B,  /* "KMWE" */
        [MAGIC_HIGH] = 0x54484749, /* "IGHT" */
        [FORMAT] = 1,
        [OWNER] = owner ? owner->id + 1 : 0,
        [BUILD_LOW] = library->build[0],
        [BUILD_HIGH] = library->build[1],
        [BYTES_LOW] = (uint32_t)bytes,
        [BYTES_HIGH] = (uint32_t)(bytes >> 32),
    };
    memcpy(image, header, sizeof header);
}

km_status km_check_weights(const void *image, size_t bytes, const km_library *library,
                           const km_specialization *owner, km_error *error) {
    uint32_t header[WORD_COUNT];
    km_write_weights_header(header, library, owner);
    for (int i = 0; i < WORD_COUNT && bytes >= sizeof header; i++) {
        const uint32_t word = km_read_word(image, i);
        if (word == header[i]) {
            continue;
        }
        if (i < FORMAT) {
            return KM_FAIL(KM_INVALID_ARGUMENT, "weights: expected %s, got other bytes",
                           owner ? "what km_pack wrote at this address" : "a weight file");
        }
        return KM_FAIL(
            KM_VERSION_MISMATCH,
            "weights: expected those of this build of %s, got another %s (%lld, not %lld)",
            owner ? owner->name : library->name,
            i == FORMAT  ? "format"
            : i == OWNER ? "specialization's"
                         : "build's",
            (long long)word, (long long)header[i]);
    }
    if (bytes < get_image_bytes(library, owner)) {
        return KM_FAIL(KM_BUFFER_TOO_SMALL, "weights_bytes: expected at least %zu, got %zu",
                       get_image_bytes(library, owner), bytes);
    }
    return KM_OK;
}
