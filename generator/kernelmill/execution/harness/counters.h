/* Time and stack measurement, on POSIX systems and on an emulated Cortex-M. */
#ifndef COUNTERS_H
#define COUNTERS_H

#include <stddef.h>

/* Returns the time since the previous call: seconds, or instructions on a Cortex-M under QEMU's
 * -icount. Returns NaN if the counter overflowed. */
double read_lap_time(void);

/* Calls `function(argument)`, and returns the bytes of stack that it used. */
size_t measure_stack_depth(void (*function)(void *argument), void *argument);

#endif
