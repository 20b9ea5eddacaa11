/* Detects the ISAs that the CPU supports and whose registers the operating system saves. Compiled
 * without ISA flags. */
#include "internal.h"

#define BIT(n) (1U << (n))

#if (defined(__x86_64__) || defined(__i386__)) && defined(__GNUC__)

#include <cpuid.h>
#include <stdatomic.h>

static bool has_all_bits(unsigned bits, unsigned required_bits) {
    return (bits & required_bits) == required_bits;
}

typedef struct cpuid_result {
    unsigned eax, ebx, ecx, edx;
} cpuid_result;

/* The macros of <cpuid.h> do not assemble under -masm=intel with every compiler. */
static cpuid_result read_cpuid(unsigned leaf) {
    cpuid_result result;
    __asm__("cpuid"
            : "=a"(result.eax), "=b"(result.ebx), "=c"(result.ecx), "=d"(result.edx)
            : "a"(leaf), "c"(0));
    return result;
}

#if defined(__APPLE__)

#include <stdlib.h>
#include <sys/sysctl.h>

static bool is_sysctl_enabled(const char *name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 && value != 0;
}

/* Darwin adds the AVX-512 state to a thread's XCR0 only at its first such instruction (XNU's
 * osfmk/i386/fpu.c). Before 21.3, the return from a signal handler may corrupt the opmasks. */
static bool has_avx512(unsigned leaf_7_ebx, unsigned xcr0) {
    (void)leaf_7_ebx, (void)xcr0;
    char release[32] = {0};
    size_t size = sizeof release - 1;
    if (sysctlbyname("kern.osrelease", release, &size, NULL, 0) != 0) {
        return false;
    }
    char *end = NULL;
    const long major = strtol(release, &end, 10);
    const long minor = *end == '.' ? strtol(end + 1, NULL, 10) : 0;
    return (major > 21 || (major == 21 && minor >= 3)) &&
           is_sysctl_enabled("hw.optional.avx512f") && is_sysctl_enabled("hw.optional.avx512dq") &&
           is_sysctl_enabled("hw.optional.avx512bw") && is_sysctl_enabled("hw.optional.avx512vl");
}

#else

static bool has_avx512(unsigned leaf_7_ebx, unsigned xcr0) {
    return has_all_bits(xcr0, BIT(5) | BIT(6) | BIT(7)) && /* opmask, ZMM_Hi256, Hi16_ZMM */
           has_all_bits(leaf_7_ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}

#endif

/* Intel's Software Developer's Manual, volume 1, "Detection of Intel AVX Instructions" and
 * "Detection of AVX-512 Foundation Instructions". */
static unsigned detect_isa_mask(void) {
    /* XGETBV faults unless OSXSAVE is set. */
    if (read_cpuid(0).eax < 7 ||
        !has_all_bits(read_cpuid(1).ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
        return BIT(KM_CPU_ANY);
    }
    const unsigned leaf_7_ebx = read_cpuid(7).ebx;
    unsigned xcr0 = 0;
    __asm__ volatile("xgetbv" : "=a"(xcr0) : "c"(0) : "edx");
    if (!has_all_bits(xcr0, BIT(1) | BIT(2)) /* XMM, YMM */ ||
        !has_all_bits(leaf_7_ebx, bit_AVX2)) {
        return BIT(KM_CPU_ANY);
    }
    const unsigned avx512 = has_avx512(leaf_7_ebx, xcr0) ? BIT(KM_CPU_AVX512) : 0;
    return BIT(KM_CPU_ANY) | BIT(KM_CPU_AVX2) | avx512;
}

/* CPUID traps in a virtual machine and takes microseconds, so the result is cached. */
static unsigned get_isa_mask(void) {
    static atomic_uint cached_mask;
    unsigned bits = atomic_load_explicit(&cached_mask, memory_order_relaxed);
    if (bits == 0) {
        bits = detect_isa_mask();
        atomic_store_explicit(&cached_mask, bits, memory_order_relaxed);
    }
    return bits;
}

#elif defined(__aarch64__) && defined(__ARM_NEON)

/* The procedure call standard passes floats in NEON registers, so the program already requires
 * them. */
static unsigned get_isa_mask(void) { return BIT(KM_CPU_ANY) | BIT(KM_CPU_NEON); }

#elif defined(__riscv_v)

/* The whole program was compiled for V. */
static unsigned get_isa_mask(void) { return BIT(KM_CPU_ANY) | BIT(KM_CPU_RVV); }

#elif defined(__riscv) && defined(__linux__)

#include <sys/auxv.h>

/* Vendors' kernels report the incompatible draft 0.7.1 as V too. That lacks the tail-agnostic and
 * mask-agnostic policies, so a request for them is illegal and gives a vector length of 0. */
static bool has_ratified_rvv(void) {
    register unsigned long vector_length __asm__("t0");
    /* vsetvli t0, zero, e8, m1, ta, ma: this file is assembled without V. */
    __asm__ volatile(".4byte 0x0C0072D7" : "=r"(vector_length));
    return vector_length != 0;
}

/* AT_HWCAP has one bit per single-letter extension. Linux sets the V bit only if this process may
 * use V. */
static unsigned get_isa_mask(void) {
    const bool has_rvv = (getauxval(AT_HWCAP) & BIT('V' - 'A')) && has_ratified_rvv();
    return BIT(KM_CPU_ANY) | (has_rvv ? BIT(KM_CPU_RVV) : 0);
}

#else

/* Firmware is compiled for one CPU, so no detection is needed. */
static unsigned get_isa_mask(void) { return BIT(KM_CPU_ANY); }

#endif

bool km_cpu_supports(int cpu) {
    return cpu >= 0 && cpu <= KM_CPU_RVV && (get_isa_mask() & BIT(cpu));
}
