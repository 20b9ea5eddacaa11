#define _POSIX_C_SOURCE 200809L // NOLINT(bugprone-reserved-identifier)

#include "counters.h"

#include <math.h>
#include <stdint.h>

#if defined(__ARM_ARCH_PROFILE) && __ARM_ARCH_PROFILE == 'M'

#define DEFAULT_PAINTED_BYTES 0x8000

/* SysTick counts down, and sets COUNT_FLAG when it reaches zero. A write to `current` restarts
 * it. */
typedef struct systick {
    uint32_t control, reload, current;
} systick;

enum { ENABLE = 1, PROCESSOR_CLOCK = 4, COUNT_FLAG = 1 << 16, MAX_RELOAD = 0xFFFFFF };

static int32_t read_lap_ticks(void) {
    volatile systick *timer = (volatile systick *)0xE000E010;
    const int32_t ticks = (int32_t)((MAX_RELOAD + 1 - timer->current) & MAX_RELOAD);
    const uint32_t control = timer->control;
    timer->reload = MAX_RELOAD;
    timer->control = ENABLE | PROCESSOR_CLOCK;
    timer->current = 0;
    return control & COUNT_FLAG ? -1 : ticks;
}

double read_lap_time(void) {
    static double instructions_per_tick;
    if (instructions_per_tick == 0) {
        enum { ITERATION_COUNT = 1000000 };
        uint32_t remaining_count = ITERATION_COUNT;
        read_lap_ticks();
        __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(remaining_count) : : "cc");
        instructions_per_tick = 2.0 * ITERATION_COUNT / read_lap_ticks();
    }
    const int32_t ticks = read_lap_ticks();
    const double instructions = ticks < 0 ? NAN : ticks * instructions_per_tick;
    read_lap_ticks(); /* exclude the multiplication, which may be a slow library call */
    return instructions;
}

#else

#include <time.h>

#define DEFAULT_PAINTED_BYTES 0x40000

double read_lap_time(void) {
    static struct timespec latest;
    const struct timespec previous = latest;
    clock_gettime(CLOCK_MONOTONIC, &latest);
    return (double)(latest.tv_sec - previous.tv_sec) +
           1e-9 * (double)(latest.tv_nsec - previous.tv_nsec);
}

#endif

#define PAINT_BYTE 0xC5
#ifndef PAINTED_BYTES
#define PAINTED_BYTES DEFAULT_PAINTED_BYTES
#endif

/* Fills PAINTED_BYTES of stack with PAINT_BYTE, and stores their lowest address in `*start`. They
 * are free on return, so the next call uses them. */
__attribute__((noinline)) static void paint_stack(volatile uintptr_t *start) {
    volatile unsigned char area[PAINTED_BYTES];
    for (size_t i = 0; i < sizeof area; ++i) {
        area[i] = PAINT_BYTE;
    }
    *start = (uintptr_t)area; // NOLINT(clang-analyzer-core.StackAddressEscape)
}

__attribute__((noinline, no_sanitize_address)) size_t
measure_stack_depth(void (*function)(void *argument), void *argument) {
    volatile uintptr_t start = 0;
    paint_stack(&start);
    const volatile unsigned char *area = (unsigned char *)start; // NOLINT(*-no-int-to-ptr)
    function(argument);
    size_t unused_bytes = 0;
    while (unused_bytes < PAINTED_BYTES && area[unused_bytes] == PAINT_BYTE) {
        ++unused_bytes;
    }
    return PAINTED_BYTES - unused_bytes;
}
