/* Message formatting without stdio, which a bare-metal program may lack. */
#include <stdarg.h>

#include "internal.h"

const char *km_status_name(km_status status) {
    switch (status) {
    case KM_OK:
        return "ok";
    case KM_NULL_POINTER:
        return "null pointer";
    case KM_INVALID_ARGUMENT:
        return "invalid argument";
    case KM_NO_SPECIALIZATION:
        return "no specialization";
    case KM_UNSUPPORTED_CPU:
        return "unsupported CPU";
    case KM_BUFFER_TOO_SMALL:
        return "buffer too small";
    case KM_VERSION_MISMATCH:
        return "version mismatch";
    }
    return "unknown status";
}

#ifndef KM_NO_MESSAGES

typedef struct text_writer {
    char *cursor;
    const char *limit; /* reserved for the terminating NUL */
} text_writer;

static void write_character(text_writer *writer, int character) {
    if (writer->cursor < writer->limit) {
        *writer->cursor++ = (char)character;
    }
}

static void write_unsigned(text_writer *writer, unsigned long long value) {
    char digits[20];
    int digit_count = 0;
    do {
        digits[digit_count++] = (char)('0' + value % 10);
        value /= 10;
    } while (value != 0);
    while (digit_count > 0) {
        write_character(writer, digits[--digit_count]);
    }
}

static void write_signed(text_writer *writer, long long value) {
    if (value < 0) {
        write_character(writer, '-');
    }
    write_unsigned(writer, value < 0 ? 0 - (unsigned long long)value : (unsigned long long)value);
}

void km_append_message(km_error *error, const char *format, ...) {
    if (!error) {
        return;
    }
    text_writer writer = {error->message + strlen(error->message),
                          error->message + KM_MESSAGE_BYTES - 1};
    va_list arguments;
    va_start(arguments, format);
    for (; *format; format++) {
        if (*format != '%') {
            write_character(&writer, *format);
            continue;
        }
        switch (*++format) {
        case 's':
            for (const char *text = va_arg(arguments, const char *); *text; text++) {
                write_character(&writer, *text);
            }
            break;
        case 'd':
            write_signed(&writer, va_arg(arguments, int));
            break;
        case 't':
            write_signed(&writer, va_arg(arguments, ptrdiff_t));
            format += 1;
            break;
        case 'z':
            write_unsigned(&writer, va_arg(arguments, size_t));
            format += 1;
            break;
        default:
            write_signed(&writer, va_arg(arguments, long long));
            format += 2;
        }
    }
    va_end(arguments);
    *writer.cursor = 0;
}

void km_append_extents(km_error *error, const ptrdiff_t *extents, int rank) {
    km_append_message(error, "[");
    for (int axis = 0; axis < rank; axis++) {
        km_append_message(error, "%s%td", axis ? ", " : "", extents[axis]);
    }
    km_append_message(error, "]");
}

/* Appends the float with these `bits`, with the fewest digits that round-trip, in a syntax valid in
 * both TOML and C. */
void km_append_float(km_error *error, uint32_t bits) {
    km_append_message(error, "%s", bits >> 31 ? "-" : "");
    bits &= INT32_MAX;
    if (bits == 0 || bits >= 0x7F800000) {
        km_append_message(error, "%s", bits == 0 ? "0.0" : bits == 0x7F800000 ? "inf" : "nan");
        return;
    }
    float value;
    memcpy(&value, &bits, sizeof value);
    int exponent = 38;
    for (double power_of_ten = 1e38;; power_of_ten /= 10, exponent--) {
        const long long digits = (long long)(value / power_of_ten + 0.5);
        if ((float)((double)digits * power_of_ten) == value || digits >= 100000000) {
            km_append_message(error, "%llde%d", digits, exponent);
            return;
        }
    }
}

#endif
