/* Tests each operation of the SIMD header KM_HEADER against its definition. It does not use Check,
 * which is unavailable on bare metal. */
#define _DEFAULT_SOURCE // NOLINT(bugprone-reserved-identifier)

#include KM_HEADER

#include "kernelmill/conv_primitives.h"

#include <float.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#if defined(__unix__)
#include <sys/mman.h>
#endif

#define LANES ((km_index)KM_LANES)
#define COUNT(array) ((km_index)(sizeof(array) / sizeof *(array)))

static int failure_count;

static void expect(bool condition, const char *operation, double input, double actual,
                   double expected) {
    if (!condition && ++failure_count <= 20) {
        printf("%s of %.9g: expected %.9g, got %.9g\n", operation, input, expected, actual);
    }
}

static void expect_same(const char *operation, double input, double actual, double expected) {
    expect(actual == expected || (isnan(actual) && isnan(expected)), operation, input, actual,
           expected);
}

static float get_lane(km_vec v, km_index lane) {
    float lanes[KM_LANES];
    km_store_f32(lanes, v);
    return lanes[lane];
}

static float make_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t generate_random_bits(void) {
    static uint32_t state = 1;
    state ^= state << 13;
    state ^= state >> 17;
    return state ^= state << 5;
}

/* ---- Unary functions. ---- */

static const volatile float special_values[] = {
    0,  1,  0.5F, 1.5F,    2.5F, 0.49999997F, 1e-30F,  1e-7F, 20,      87,       88, 88.7F,
    89, 90, 104,  4095.9F, 4096, 8388607.5F,  8388609, 1e30F, FLT_MAX, INFINITY, NAN};

/* Returns test input `index`: first the special values with both signs, then random values of small
 * and of arbitrary magnitude. */
static float get_test_input(km_index index) {
    if (index < 2 * COUNT(special_values)) {
        return index % 2 ? -special_values[index / 2] : special_values[index / 2];
    }
    const float unit = (float)(int32_t)generate_random_bits() * 0x1p-31F;
    return index % 3 ? unit * (index % 3 == 1 ? 4.0F : 100.0F)
                     : ldexpf(unit, (int)(generate_random_bits() % 200) - 80);
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu(double x) { return x * sigmoid(x); }
/* picolibc 1.8's floor is wrong for some doubles in the tested range. */
static double floor_via_float(double x) { return floorf((float)x); }
static double negate(double x) { return -x; }

static double normal_cdf(double x) { return erfc(-x / sqrt(2)) / 2; }
static double softplus_correction(double x) { return log1p(exp(-fabs(x))); }
static km_vec vector_normal_cdf(km_vec x) { return km_sigmoid(km_normal_logit(x)); }
static km_vec vector_softplus_correction(km_vec x) {
    return km_log1p_of_fraction(km_exp(-km_abs(x)));
}

typedef struct function_case {
    const char *name;
    km_vec (*implementation)(km_vec);
    double (*reference)(double);
    double relative_tolerance; /* if `scales_with_input`, multiplied by |x| / 8 for x < -8 */
    double absolute_tolerance;
    bool scales_with_input;
} function_case;

static const function_case function_cases[] = {
    {"neg", km_neg, negate, 0, 0, false},
    {"abs", km_abs, fabs, 0, 0, false},
    {"floor", km_floor, floor_via_float, 0, 0, false},
    {"round", km_round, rint, 0, 0, false},
    {"sqrt", km_sqrt, sqrt, 6e-8, 0, false},
    {"exp", km_exp, exp, 3e-7, 2e-38, false},
    {"expm1", km_expm1, expm1, 3e-7, 0, false},
    {"log", km_log, log, 3e-7, 0, false},
    {"log1p", km_log1p, log1p, 3e-7, 0, false},
    {"sin", km_sin, sin, 3e-7, 1e-9, false},
    {"cos", km_cos, cos, 3e-7, 1e-9, false},
    {"tanh", km_tanh, tanh, 4e-7, 0, false},
    {"erf", km_erf, erf, 4e-7, 0, false},
    {"sigmoid", km_sigmoid, sigmoid, 8e-7, 2e-38, true},
    {"silu", km_silu, silu, 8e-7, 2e-38, true},
    {"normal_logit", vector_normal_cdf, normal_cdf, 8e-7, 5e-8, false},
    {"log1p_of_fraction", vector_softplus_correction, softplus_correction, 5e-7, 4e-38, false},
};

static void check_function(const function_case *test_case) {
    for (km_index first = 0; first < 3000; first += LANES) {
        float x[KM_LANES];
        for (km_index lane = 0; lane < LANES; ++lane) {
            x[lane] = get_test_input(first + lane);
        }
        const km_vec y = test_case->implementation(km_load_f32(x));
        for (km_index lane = 0; lane < LANES; ++lane) {
            const double actual = get_lane(y, lane), expected = test_case->reference(x[lane]);
            if (!isfinite((float)expected)) {
                expect_same(test_case->name, x[lane], actual, (float)expected);
                continue;
            }
            const double tolerance_scale =
                test_case->scales_with_input && x[lane] < -8 ? fmin(x[lane] / -8, 16) : 1;
            const double tolerance =
                test_case->relative_tolerance * tolerance_scale * fabs(expected) +
                test_case->absolute_tolerance;
            expect(fabs(actual - expected) <= tolerance, test_case->name, x[lane], actual,
                   expected);
        }
    }
}

/* ---- Binary, ternary and cross-lane operations. ---- */

static void check_pair(float a, float b, km_index lane) {
    float lanes[KM_LANES] = {0};
    lanes[lane] = a;
    const km_vec x = km_load_f32(lanes), y = km_splat(b), one = km_splat(1), zero = km_zero();
    const bool has_nan = isnan(a) || isnan(b);
    expect_same("add", a, get_lane(km_add(x, y), lane), a + b);
    expect_same("sub", a, get_lane(km_sub(x, y), lane), a - b);
    expect_same("div", a, get_lane(km_div(x, y), lane), a / b);
    expect_same("pow", a, get_lane(km_pow(x, y), lane), powf(a, b));
    expect_same("max", a, get_lane(km_max(x, y), lane), has_nan ? NAN : fmaxf(a, b));
    expect_same("min", a, get_lane(km_min(x, y), lane), has_nan ? NAN : fminf(a, b));
    expect_same("less", a, get_lane(km_select(km_less(x, y), one, zero), lane), a < b);
    expect_same("equal", a, get_lane(km_select(km_equal(x, y), one, zero), lane), a == b);
    expect_same("max_magnitude", a, get_lane(km_max_magnitude(km_abs(x), km_abs(y)), lane),
                has_nan ? NAN : fmaxf(fabsf(a), fabsf(b)));
    if (!isnan(b)) {
        expect_same("clamp_min", a, get_lane(km_clamp_min(y, x), lane),
                    has_nan ? NAN : fmaxf(a, b));
        expect_same("clamp_max", a, get_lane(km_clamp_max(y, x), lane),
                    has_nan ? NAN : fminf(a, b));
    }
    expect_same("reduce_add", a, km_reduce_add(x), a);
    expect_same("reduce_max", a, km_reduce_max(x), LANES > 1 && a < 0 ? 0 : a);
}

static void check_arithmetic(void) {
    for (km_index i = 0; i < 2 * COUNT(special_values); ++i) {
        for (km_index j = 0; j < 2 * COUNT(special_values); ++j) {
            check_pair(get_test_input(i), get_test_input(j), j % LANES);
        }
    }
    const km_vec iota = km_iota(), three = km_splat(3), five = km_splat(5);
    const km_vec near_one = km_splat(special_values[1] + 0x1p-13F),
                 below_one = km_splat(1 - 0x1p-13F);
    expect_same("reduce_add", 0, km_reduce_add(iota), KM_LANES * (KM_LANES - 1) / 2.0);
    for (km_index lane = 0; lane < LANES; ++lane) {
        const double x = (double)lane;
        expect_same("mul", x, get_lane(km_mul(iota, three), lane), x * 3);
        expect_same("fma", x, get_lane(km_fma(iota, three, five), lane), x * 3 + 5);
        expect_same("fnma", x, get_lane(km_fnma(iota, three, five), lane), 5 - x * 3);
        expect_same("fma_scalar", x, get_lane(km_fma_scalar(iota, 3, five), lane), x * 3 + 5);
        expect_same("fma_exact", x, get_lane(km_fma_exact(near_one, below_one, km_splat(-1)), lane),
                    -0x1p-26);
        expect_same("mask_lanes", x, get_lane(km_mask_lanes(km_splat(NAN), lane), lane), 0);
        expect_same("mask_lanes", x, get_lane(km_mask_lanes(five, lane + 1), lane), 5);
    }
}

static void check_shuffles(void) {
    enum { SRC_STRIDE = KM_LANES + 3, DST_STRIDE = KM_LANES + 1 };
    static float source[KM_LANES * SRC_STRIDE], transposed[KM_LANES * DST_STRIDE];
    for (km_index i = 0; i < COUNT(source); ++i) {
        source[i] = (float)i;
    }
    km_transpose(transposed, DST_STRIDE, source + 1, SRC_STRIDE);
    for (km_index i = 0; i < COUNT(transposed); ++i) {
        const km_index expected =
            i % DST_STRIDE == LANES ? 0 : 1 + i % DST_STRIDE * SRC_STRIDE + i / DST_STRIDE;
        expect_same("transpose", (double)i, transposed[i], (double)expected);
    }
    uint32_t indices[KM_LANES];
#if KM_LANES > 1
    const km_vec even = km_restore_lane_order(km_load_deinterleaved(source));
    const km_vec odd =
        km_restore_lane_order(km_deinterleave(km_load_f32(source), km_load_f32(source + LANES), 1));
    for (km_index lane = 0; lane < LANES; ++lane) {
        expect_same("load_deinterleaved", (double)lane, get_lane(even, lane), source[2 * lane]);
        expect_same("deinterleave", (double)lane, get_lane(odd, lane), source[2 * lane + 1]);
    }
#endif
    for (km_index vector_count = 1; vector_count <= (LANES + 1) / 2; ++vector_count) {
        const float *table = source + COUNT(source) - vector_count * LANES;
        for (km_index lane = 0; lane < LANES; ++lane) {
            indices[lane] = (uint32_t)((LANES - lane) * vector_count - 1);
        }
        const km_vec gathered = km_gather_small_table(table, vector_count, indices);
        for (km_index lane = 0; lane < LANES; ++lane) {
            expect_same("gather_small_table", (double)vector_count, get_lane(gathered, lane),
                        table[indices[lane]]);
        }
    }
}

/* ---- Memory. ---- */

/* Returns the end of a buffer. On Unix, a guard page follows it. */
static void *get_guarded_buffer_end(void) {
    enum { PAGE_BYTES = 65536 };
#if defined(__unix__)
    char *pages = mmap(NULL, (size_t)2 * PAGE_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages + PAGE_BYTES, PAGE_BYTES, PROT_NONE);
    return pages + PAGE_BYTES;
#else
    static float pages[PAGE_BYTES];
    return pages + PAGE_BYTES / 2;
#endif
}

enum { BUFFER_LENGTH = 3 * KM_LANES + 1 };

// NOLINTBEGIN(bugprone-macro-parentheses)
#define DEFINE_MEMORY_CHECK(T, element)                                                            \
    static void fill_##T(element *p) {                                                             \
        for (km_index i = 0; i < BUFFER_LENGTH; ++i) {                                             \
            km_write_##T(p + i, (float)i + 1);                                                     \
        }                                                                                          \
    }                                                                                              \
    /* Expects -1, -2, ... in exactly `count` elements, `stride` apart from `first`. */            \
    static void expect_written_##T(const char *name, element *p, km_index first, km_index stride,  \
                                   km_index count) {                                               \
        for (km_index i = 0; i < BUFFER_LENGTH; ++i) {                                             \
            const km_index lane = (i - first) / stride;                                            \
            const bool written = i >= first && (i - first) % stride == 0 && lane < count;          \
            expect_same(name, (double)count, km_read_##T(p + i),                                   \
                        (double)(written ? -lane - 1 : i + 1));                                    \
        }                                                                                          \
        fill_##T(p);                                                                               \
    }                                                                                              \
    static void check_memory_##T(void) {                                                           \
        element *p = (element *)get_guarded_buffer_end() - BUFFER_LENGTH;                          \
        const km_vec v = km_sub(km_splat(-1), km_iota());                                          \
        fill_##T(p);                                                                               \
        for (volatile km_index n = 0; n <= LANES; ++n) {                                           \
            const km_index count = n, last = BUFFER_LENGTH - count,                                \
                           strided_start = count ? BUFFER_LENGTH - 3 * count + 2 : BUFFER_LENGTH;  \
            expect_lanes("load_partial_" #T, km_load_partial_##T(p + last, count), last + 1, 1,    \
                         count);                                                                   \
            expect_lanes("load_strided_" #T, km_load_strided_##T(p + strided_start, 3, count),     \
                         strided_start + 1, 3, count);                                             \
            km_store_partial_##T(p + last, v, count);                                              \
            expect_written_##T("store_partial_" #T, p, last, 1, count);                            \
            km_store_partial_##T(p + 1, v, count);                                                 \
            expect_written_##T("store_partial_" #T, p, 1, 1, count);                               \
            km_store_strided_##T(p + strided_start, 3, v, count);                                  \
            expect_written_##T("store_strided_" #T, p, strided_start, 3, count);                   \
        }                                                                                          \
        expect_lanes("load_" #T, km_load_##T(p + BUFFER_LENGTH - LANES),                           \
                     BUFFER_LENGTH - LANES + 1, 1, LANES);                                         \
        km_store_##T(p + 1, v);                                                                    \
        expect_written_##T("store_" #T, p, 1, 1, LANES);                                           \
        uint32_t indices[KM_LANES];                                                                \
        for (km_index lane = 0; lane < LANES; ++lane) {                                            \
            indices[lane] = (uint32_t)(BUFFER_LENGTH - 2 - 3 * lane);                              \
        }                                                                                          \
        km_vec first, second;                                                                      \
        km_gather_pairs_##T(p, indices, &first, &second);                                          \
        expect_lanes("gather_pairs_" #T, first, BUFFER_LENGTH - 1, -3, LANES);                     \
        expect_lanes("gather_pairs_" #T, second, BUFFER_LENGTH, -3, LANES);                        \
        expect_lanes("gather_" #T, km_gather_##T(p + 1, indices), BUFFER_LENGTH, -3, LANES);       \
    }

/* Tests every finite value, the tie between it and the next value, and the floats adjacent to that
 * tie. */
#define DEFINE_ROUNDING_CHECK(T, mantissa_bits, bias)                                              \
    static void expect_stored_##T(float x, uint32_t expected) {                                    \
        uint16_t stored[KM_LANES], written;                                                        \
        km_store_##T(stored, km_splat(x));                                                         \
        km_write_##T(&written, -x);                                                                \
        expect_same("store_" #T, x, stored[expected % KM_LANES], expected);                        \
        expect_same("write_" #T, x, written, expected | 0x8000);                                   \
    }                                                                                              \
    static void check_rounding_##T(void) {                                                         \
        const uint16_t infinity = 0x7FFF >> mantissa_bits << mantissa_bits;                        \
        for (uint16_t bits = 0; bits < infinity; ++bits) {                                         \
            const int exponent = bits >> mantissa_bits, one = 1 << mantissa_bits;                  \
            const float step = ldexpf(1, (exponent ? exponent : 1) - bias - mantissa_bits);        \
            const float x = step * (float)(bits % one + (exponent ? one : 0)), tie = x + step / 2; \
            const uint16_t negative = bits | 0x8000;                                               \
            expect_same("read_" #T, bits, km_read_##T(&negative), -x);                             \
            expect_stored_##T(x, bits);                                                            \
            expect_stored_##T(nextafterf(tie, 0), bits);                                           \
            expect_stored_##T(tie, bits + bits % 2);                                               \
            expect_stored_##T(nextafterf(tie, INFINITY), bits + 1);                                \
        }                                                                                          \
        expect_stored_##T(FLT_MAX, infinity);                                                      \
        expect_stored_##T(INFINITY, infinity);                                                     \
        expect_same("read_" #T, infinity, km_read_##T(&infinity), INFINITY);                       \
        for (km_index i = 0; i < COUNT(nans); ++i) {                                               \
            uint16_t stored[KM_LANES];                                                             \
            km_store_##T(stored, km_splat(make_float_from_bits(nans[i])));                         \
            expect_same("store_" #T, nans[i], get_lane(km_load_##T(stored), LANES - 1), NAN);      \
        }                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)

static const volatile uint32_t nans[] = {0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF,
                                         0xFF808000};

static void expect_lanes(const char *name, km_vec v, km_index first, km_index step,
                         km_index count) {
    for (km_index lane = 0; lane < LANES; ++lane) {
        const km_index expected = lane < count ? first + lane * step : 0;
        expect_same(name, (double)count, get_lane(v, lane), (double)expected);
    }
}

DEFINE_MEMORY_CHECK(f32, float)
DEFINE_MEMORY_CHECK(f16, uint16_t)
DEFINE_MEMORY_CHECK(bf16, uint16_t)
DEFINE_ROUNDING_CHECK(f16, 10, 15)
DEFINE_ROUNDING_CHECK(bf16, 7, 127)

int main(void) {
    for (km_index i = 0; i < COUNT(function_cases); ++i) {
        check_function(&function_cases[i]);
    }
    check_arithmetic();
    check_shuffles();
    check_memory_f32();
    check_memory_f16();
    check_memory_bf16();
    check_rounding_f16();
    check_rounding_bf16();
    printf("%d lanes, %d failures\n", KM_LANES, failure_count);
    return failure_count != 0;
}
