/* Plans, runs and times the layers of layers.toml, and checks them against reference loops. */
#define _POSIX_C_SOURCE 200809L

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "layers.h"

enum { SAMPLE_COUNT = 2000 }; /* outputs checked per layer */

static km_error error;

static void check_status(km_status status) {
    if (status != KM_OK) {
        fprintf(stderr, "%s: %s\n", km_status_name(status), error.message);
        exit(EXIT_FAILURE);
    }
}

static void *allocate_aligned(size_t bytes) {
    void *memory = aligned_alloc(64, (bytes / 64 + 1) * 64);
    if (!memory) {
        exit(EXIT_FAILURE);
    }
    return memory;
}

/* Returns `tensor` with newly allocated data, filled with random values in (-1, 1). */
static km_tensor make_random_tensor(km_tensor tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor.rank; ++axis) {
        count *= (size_t)tensor.shape[axis];
    }
    tensor.data =
        allocate_aligned(count * (tensor.dtype == KM_F32 ? sizeof(float) : sizeof(uint16_t)));
    for (size_t i = 0; i < count; ++i) {
        if (tensor.dtype == KM_F32) {
            ((float *)tensor.data)[i] = (float)(rand() % 2001 - 1000) / 1001;
        } else {
            ((uint16_t *)tensor.data)[i] =
                (uint16_t)(rand() % 2 << 15 | (0x2C00 + rand() % 0x1000));
        }
    }
    return tensor;
}

static double read_element(const km_tensor *tensor, ptrdiff_t index) {
    if (tensor->dtype == KM_F32) {
        return ((const float *)tensor->data)[index];
    }
    const int bits = ((const uint16_t *)tensor->data)[index], exponent = bits >> 10 & 31;
    const double magnitude =
        ldexp((bits & 1023) + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25);
    return copysign(exponent == 31 ? NAN : magnitude, bits >> 15 ? -1 : 1);
}

static double get_time_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Packs the weights once, as an application would, and prints the minimum time of five runs. */
static void time_plan(const km_plan *plan, void *const *data) {
    km_context context = {.workspace_bytes = km_workspace_size(plan, 1, true),
                          .weights_bytes = km_packed_size(plan)};
    void *packed = allocate_aligned(context.weights_bytes);
    check_status(km_pack(plan, data, packed, context.weights_bytes, NULL, &error));
    context.weights = packed;
    context.workspace = allocate_aligned(context.workspace_bytes);
    double min_seconds = INFINITY;
    for (int repeat = 0; repeat < 5; ++repeat) {
        const double start = get_time_seconds();
        check_status(km_run(plan, data, &context, &error));
        min_seconds = fmin(min_seconds, get_time_seconds() - start);
    }
    const km_specialization *selected = plan->specialization;
    printf("%s\n  kernel  %s: %s\n", selected->name, selected->target, selected->algorithms);
    printf("  time    %.2f ms on one thread\n", min_seconds * 1e3);
    free(context.workspace);
    free(packed);
}

typedef struct error_stats {
    double max_error, max_output;
} error_stats;

static void update_error_stats(error_stats *stats, double actual, double expected) {
    stats->max_error = fmax(stats->max_error, isnan(actual) ? INFINITY : fabs(actual - expected));
    stats->max_output = fmax(stats->max_output, fabs(expected));
}

static bool check_error_bound(error_stats stats, double tolerance) {
    printf("  error   %.1e of the largest output (bound %.1e)\n",
           stats.max_error / stats.max_output, tolerance);
    return stats.max_error <= tolerance * stats.max_output;
}

/* ---- Stable Diffusion's VAE: group norm and SiLU, then a convolution, in f16 and NHWC. ---- */

enum { C = 512, IMAGE_SIZE = 64, GROUP_COUNT = 32 };
#define F16_TOLERANCE (0x1p-11 + 2e-4) /* rounding to f16, plus the arithmetic error */

/* A shape is always (N, C, H, W), in every layout. */
static const km_tensor image = {NULL, KM_F16, KM_CHANNELS_LAST, 4, {1, C, IMAGE_SIZE, IMAGE_SIZE},
                                NULL};
static const km_tensor per_channel = {NULL, KM_F16, KM_PLAIN, 1, {C}, NULL};

static bool run_vae_norm(const km_tensor *x, const km_tensor *y) {
    const km_tensor weight = make_random_tensor(per_channel),
                    bias = make_random_tensor(per_channel);
    const km_group_norm_attributes attributes = {GROUP_COUNT, 1e-6F, KM_SILU};
    km_plan plan;
    check_status(
        km_group_norm_plan(&plan, &layers_library, x, &weight, &bias, y, &attributes, &error));
    time_plan(&plan, (void *[]){x->data, weight.data, bias.data, y->data});

    double mean[GROUP_COUNT] = {0}, mean_square[GROUP_COUNT] = {0};
    for (int i = 0; i < IMAGE_SIZE * IMAGE_SIZE * C; ++i) {
        mean[i % C * GROUP_COUNT / C] +=
            read_element(x, i) * GROUP_COUNT / (IMAGE_SIZE * IMAGE_SIZE * C);
        mean_square[i % C * GROUP_COUNT / C] +=
            read_element(x, i) * read_element(x, i) * GROUP_COUNT / (IMAGE_SIZE * IMAGE_SIZE * C);
    }
    error_stats stats = {0};
    for (int sample = 0; sample < SAMPLE_COUNT; ++sample) {
        const int i = rand() % (IMAGE_SIZE * IMAGE_SIZE * C), c = i % C, g = c * GROUP_COUNT / C;
        const double normalized =
            (read_element(x, i) - mean[g]) / sqrt(mean_square[g] - mean[g] * mean[g] + 1e-6);
        const double scaled = normalized * read_element(&weight, c) + read_element(&bias, c);
        update_error_stats(&stats, read_element(y, i), scaled / (1 + exp(-scaled)));
    }
    return check_error_bound(stats, F16_TOLERANCE);
}

static bool run_vae_conv(const km_tensor *x, const km_tensor *residual) {
    const km_tensor weight =
        make_random_tensor((km_tensor){NULL, KM_F16, KM_CHANNELS_LAST, 4, {C, C, 3, 3}, NULL});
    const km_tensor bias = make_random_tensor(per_channel), y = make_random_tensor(image);
    const km_conv2d_attributes attributes = {.stride = {1, 1},
                                             .padding_before = {1, 1},
                                             .padding_after = {1, 1},
                                             .dilation = {1, 1},
                                             .groups = 1};
    km_plan plan;
    check_status(km_conv2d_plan(&plan, &layers_library, x, &weight, &bias, residual, &y,
                                &attributes, &error));
    time_plan(&plan, (void *[]){x->data, weight.data, bias.data, residual->data, y.data});

    error_stats stats = {0};
    for (int sample = 0; sample < SAMPLE_COUNT; ++sample) {
        const int i = rand() % (IMAGE_SIZE * IMAGE_SIZE * C), oc = i % C;
        double sum = read_element(&bias, oc) + read_element(residual, i);
        for (int tap = 0; tap < 9; ++tap) {
            const int h = i / C / IMAGE_SIZE + tap / 3 - 1, w = i / C % IMAGE_SIZE + tap % 3 - 1;
            for (int ic = 0; ic < C && h >= 0 && h < IMAGE_SIZE && w >= 0 && w < IMAGE_SIZE; ++ic) {
                sum += read_element(x, (h * IMAGE_SIZE + w) * C + ic) *
                       read_element(&weight, (oc * 9 + tap) * C + ic);
            }
        }
        update_error_stats(&stats, read_element(&y, i), sum);
    }
    return check_error_bound(stats, F16_TOLERANCE);
}

/* ---- A 3-D U-Net: a convolution and ReLU, in NDC1HWC0 with FRACTAL_Z_3D weights. ---- */

enum { CHANNELS = 32, DEPTH = 32, C0 = 16, C1 = CHANNELS / C0 };

static int get_voxel_offset(int c, int d, int h, int w) {
    return (((d * C1 + c / C0) * IMAGE_SIZE + h) * IMAGE_SIZE + w) * C0 + c % C0;
}

static bool run_unet_conv(void) {
    const km_tensor volume = {
        NULL, KM_F32, KM_BLOCKED, 5, {1, CHANNELS, DEPTH, IMAGE_SIZE, IMAGE_SIZE}, NULL};
    const km_tensor x = make_random_tensor(volume), y = make_random_tensor(volume);
    const km_tensor weight = make_random_tensor(
        (km_tensor){NULL, KM_F32, KM_FRACTAL_Z, 5, {CHANNELS, CHANNELS, 3, 3, 3}, NULL});
    const km_tensor bias =
        make_random_tensor((km_tensor){NULL, KM_F32, KM_PLAIN, 1, {CHANNELS}, NULL});
    const km_conv3d_attributes attributes = {.stride = {1, 1, 1},
                                             .padding_before = {1, 1, 1},
                                             .padding_after = {1, 1, 1},
                                             .dilation = {1, 1, 1},
                                             .groups = 1,
                                             .activation = KM_RELU};
    km_plan plan;
    check_status(
        km_conv3d_plan(&plan, &layers_library, &x, &weight, &bias, NULL, &y, &attributes, &error));
    time_plan(&plan, (void *[]){x.data, weight.data, bias.data, NULL, y.data});

    error_stats stats = {0};
    for (int sample = 0; sample < SAMPLE_COUNT; ++sample) {
        const int oc = rand() % CHANNELS, od = rand() % DEPTH, oh = rand() % IMAGE_SIZE,
                  ow = rand() % IMAGE_SIZE;
        double sum = read_element(&bias, oc);
        for (int tap = 0; tap < 27; ++tap) {
            const int d = od + tap / 9 - 1, h = oh + tap / 3 % 3 - 1, w = ow + tap % 3 - 1;
            const bool is_inside =
                d >= 0 && d < DEPTH && h >= 0 && h < IMAGE_SIZE && w >= 0 && w < IMAGE_SIZE;
            for (int ic = 0; ic < CHANNELS && is_inside; ++ic) {
                const int weight_block = (tap / 9 * C1 + ic / C0) * 9 + tap % 9;
                sum += read_element(&x, get_voxel_offset(ic, d, h, w)) *
                       read_element(&weight, (weight_block * CHANNELS + oc) * C0 + ic % C0);
            }
        }
        update_error_stats(&stats, read_element(&y, get_voxel_offset(oc, od, oh, ow)),
                           fmax(sum, 0));
    }
    return check_error_bound(stats, 5e-5);
}

int main(void) {
    const km_tensor x = make_random_tensor(image), normalized = make_random_tensor(image);
    const bool passed =
        run_vae_norm(&x, &normalized) && run_vae_conv(&normalized, &x) && run_unet_conv();
    return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
