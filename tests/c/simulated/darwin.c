/* Prints the best target under a simulated sysctl. Arguments: the kernel's release, and whether the
 * CPU has AVX-512. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysctl.h>

#include "kernelmill/kernelmill.h"

static char **arguments;

int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size) {
    (void)new_value, (void)new_size;
    if (strcmp(name, "kern.osrelease") == 0) {
        snprintf(value, *size, "%s", arguments[1]);
        return 0;
    }
    *(int *)value = atoi(arguments[2]);
    return strstr(name, "hw.optional.avx512") == name ? 0 : -1;
}

int main(int argc, char **argv) {
    (void)argc;
    arguments = argv;
    puts(km_cpu_supports(KM_CPU_AVX512) ? "avx512" : km_cpu_supports(KM_CPU_AVX2) ? "avx2" : "any");
    return 0;
}
