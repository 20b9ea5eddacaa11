/* Darwin's declaration, for darwin.c to define. */
#include <stddef.h>

int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);
