/* Simulates a Linux kernel that reports V in AT_HWCAP. On a CPU without V, a signal handler
 * emulates the vsetvli of version 0.7.1. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "kernelmill/kernelmill.h"

static volatile sig_atomic_t emulated_count;

unsigned long __wrap_getauxval(unsigned long type) {
    (void)type;
    return 1UL << ('V' - 'A');
}

static void emulate_vsetvli(int signal_number, siginfo_t *info, void *context) {
    (void)signal_number, (void)info;
    unsigned long *registers = ((ucontext_t *)context)->uc_mcontext.__gregs;
    uint32_t instruction;
    memcpy(&instruction, (const void *)registers[REG_PC], sizeof instruction);
    if ((instruction & 0x8000707F) != 0x7057) {
        abort();
    }
    /* In 0.7.1, the bits of vtype from 7 up are reserved: they set vill, and vl to 0. */
    const bool is_illegal = instruction >> 20 >> 7 != 0;
    registers[instruction >> 7 & 31] = is_illegal ? 0 : 16;
    registers[REG_PC] += sizeof instruction;
    emulated_count++;
}

int main(void) {
    const struct sigaction action = {.sa_sigaction = emulate_vsetvli, .sa_flags = SA_SIGINFO};
    sigaction(SIGILL, &action, NULL);
    const bool has_rvv = km_cpu_supports(KM_CPU_RVV);
    printf("rvv: %d, emulated: %d\n", has_rvv, emulated_count);
    return 0;
}
