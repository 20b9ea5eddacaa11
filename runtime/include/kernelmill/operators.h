/* Each operator's attributes, its plan function and its plan-and-run function. Included by
 * kernelmill.h. */
#ifndef KERNELMILL_OPERATORS_H
#define KERNELMILL_OPERATORS_H

#ifndef KERNELMILL_KERNELMILL_H
#error "include kernelmill/kernelmill.h instead"
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum km_activation {
    KM_NONE,
    KM_RELU,
    KM_RELU6,
    KM_SILU,
    KM_GELU,
    KM_SIGMOID,
    KM_TANH,
    KM_HARD_SWISH
};
enum km_mode { KM_BILINEAR, KM_NEAREST, KM_BICUBIC };
enum km_padding_mode { KM_ZEROS, KM_BORDER, KM_REFLECTION };

/* Every attribute consists of 32-bit words, so that one function can compare those of any
 * operator. */

typedef struct km_conv2d_attributes {
    int32_t stride[2];
    int32_t padding_before[2];
    int32_t padding_after[2];
    int32_t dilation[2];
    int32_t groups;
    int32_t activation;
    int32_t enable_hf32;
} km_conv2d_attributes;

typedef struct km_conv3d_attributes {
    int32_t stride[3];
    int32_t padding_before[3];
    int32_t padding_after[3];
    int32_t dilation[3];
    int32_t groups;
    int32_t activation;
    int32_t enable_hf32;
} km_conv3d_attributes;

typedef struct km_group_norm_attributes {
    int32_t groups;
    float eps;
    int32_t activation;
} km_group_norm_attributes;

typedef struct km_affine_grid_attributes {
    int32_t align_corners;
} km_affine_grid_attributes;

typedef struct km_grid_sample_attributes {
    int32_t mode;
    int32_t padding_mode;
    int32_t align_corners;
} km_grid_sample_attributes;

typedef km_grid_sample_attributes km_affine_sample_attributes;

typedef struct km_mhc_pre_attributes {
    float norm_eps;
    float hc_eps;
    int32_t sinkhorn_iters; /* 0 skips the Sinkhorn normalization of h_res */
    float sinkhorn_eps;
} km_mhc_pre_attributes;

typedef struct km_mhc_sinkhorn_attributes {
    float eps;
    int32_t num_iters;
} km_mhc_sinkhorn_attributes;

/* `bias` and `residual` may be NULL. output = activation(conv + bias + residual). */
static inline km_status km_conv2d_plan(km_plan *plan, const km_library *library,
                                       const km_tensor *input, const km_tensor *weight,
                                       const km_tensor *bias, const km_tensor *residual,
                                       const km_tensor *output,
                                       const km_conv2d_attributes *attributes, km_error *error) {
    const km_tensor *const tensors[] = {input, weight, bias, residual, output};
    return km_plan_call(plan, library, KM_CONV2D, tensors, 5, attributes, error);
}

static inline km_status km_conv2d(const km_library *library, const km_tensor *input,
                                  const km_tensor *weight, const km_tensor *bias,
                                  const km_tensor *residual, const km_tensor *output,
                                  const km_conv2d_attributes *attributes, const km_context *context,
                                  km_error *error) {
    const km_tensor *const tensors[] = {input, weight, bias, residual, output};
    void *data[5];
    return km_plan_and_run(library, KM_CONV2D, tensors, data, 5, attributes, context, error);
}

static inline km_status km_conv3d_plan(km_plan *plan, const km_library *library,
                                       const km_tensor *input, const km_tensor *weight,
                                       const km_tensor *bias, const km_tensor *residual,
                                       const km_tensor *output,
                                       const km_conv3d_attributes *attributes, km_error *error) {
    const km_tensor *const tensors[] = {input, weight, bias, residual, output};
    return km_plan_call(plan, library, KM_CONV3D, tensors, 5, attributes, error);
}

static inline km_status km_conv3d(const km_library *library, const km_tensor *input,
                                  const km_tensor *weight, const km_tensor *bias,
                                  const km_tensor *residual, const km_tensor *output,
                                  const km_conv3d_attributes *attributes, const km_context *context,
                                  km_error *error) {
    const km_tensor *const tensors[] = {input, weight, bias, residual, output};
    void *data[5];
    return km_plan_and_run(library, KM_CONV3D, tensors, data, 5, attributes, context, error);
}

/* `weight` and `bias` may be NULL. */
static inline km_status km_group_norm_plan(km_plan *plan, const km_library *library,
                                           const km_tensor *input, const km_tensor *weight,
                                           const km_tensor *bias, const km_tensor *output,
                                           const km_group_norm_attributes *attributes,
                                           km_error *error) {
    const km_tensor *const tensors[] = {input, weight, bias, output};
    return km_plan_call(plan, library, KM_GROUP_NORM, tensors, 4, attributes, error);
}

static inline km_status km_group_norm(const km_library *library, const km_tensor *input,
                                      const km_tensor *weight, const km_tensor *bias,
                                      const km_tensor *output,
                                      const km_group_norm_attributes *attributes,
                                      const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {input, weight, bias, output};
    void *data[4];
    return km_plan_and_run(library, KM_GROUP_NORM, tensors, data, 4, attributes, context, error);
}

/* The shape of `grid` determines the output size. */
static inline km_status km_affine_grid_plan(km_plan *plan, const km_library *library,
                                            const km_tensor *theta, const km_tensor *grid,
                                            const km_affine_grid_attributes *attributes,
                                            km_error *error) {
    const km_tensor *const tensors[] = {theta, grid};
    return km_plan_call(plan, library, KM_AFFINE_GRID, tensors, 2, attributes, error);
}

static inline km_status km_affine_grid(const km_library *library, const km_tensor *theta,
                                       const km_tensor *grid,
                                       const km_affine_grid_attributes *attributes,
                                       const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {theta, grid};
    void *data[2];
    return km_plan_and_run(library, KM_AFFINE_GRID, tensors, data, 2, attributes, context, error);
}

static inline km_status km_grid_sample_plan(km_plan *plan, const km_library *library,
                                            const km_tensor *input, const km_tensor *grid,
                                            const km_tensor *output,
                                            const km_grid_sample_attributes *attributes,
                                            km_error *error) {
    const km_tensor *const tensors[] = {input, grid, output};
    return km_plan_call(plan, library, KM_GRID_SAMPLE, tensors, 3, attributes, error);
}

static inline km_status km_grid_sample(const km_library *library, const km_tensor *input,
                                       const km_tensor *grid, const km_tensor *output,
                                       const km_grid_sample_attributes *attributes,
                                       const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {input, grid, output};
    void *data[3];
    return km_plan_and_run(library, KM_GRID_SAMPLE, tensors, data, 3, attributes, context, error);
}

/* Fuses affine_grid and grid_sample, and stores no grid. The shape of `output` determines the
 * output size. */
static inline km_status km_affine_sample_plan(km_plan *plan, const km_library *library,
                                              const km_tensor *input, const km_tensor *theta,
                                              const km_tensor *output,
                                              const km_affine_sample_attributes *attributes,
                                              km_error *error) {
    const km_tensor *const tensors[] = {input, theta, output};
    return km_plan_call(plan, library, KM_AFFINE_SAMPLE, tensors, 3, attributes, error);
}

static inline km_status km_affine_sample(const km_library *library, const km_tensor *input,
                                         const km_tensor *theta, const km_tensor *output,
                                         const km_affine_sample_attributes *attributes,
                                         const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {input, theta, output};
    void *data[3];
    return km_plan_and_run(library, KM_AFFINE_SAMPLE, tensors, data, 3, attributes, context, error);
}

/* `gamma` may be NULL. `inv_rms`, `h_mix` and `h_pre` are either all NULL or all present. */
static inline km_status
km_mhc_pre_plan(km_plan *plan, const km_library *library, const km_tensor *x, const km_tensor *phi,
                const km_tensor *alpha, const km_tensor *bias, const km_tensor *gamma,
                const km_tensor *h_in, const km_tensor *h_post, const km_tensor *h_res,
                const km_tensor *inv_rms, const km_tensor *h_mix, const km_tensor *h_pre,
                const km_mhc_pre_attributes *attributes, km_error *error) {
    const km_tensor *const tensors[] = {x,      phi,   alpha,   bias,  gamma, h_in,
                                        h_post, h_res, inv_rms, h_mix, h_pre};
    return km_plan_call(plan, library, KM_MHC_PRE, tensors, 11, attributes, error);
}

static inline km_status
km_mhc_pre(const km_library *library, const km_tensor *x, const km_tensor *phi,
           const km_tensor *alpha, const km_tensor *bias, const km_tensor *gamma,
           const km_tensor *h_in, const km_tensor *h_post, const km_tensor *h_res,
           const km_tensor *inv_rms, const km_tensor *h_mix, const km_tensor *h_pre,
           const km_mhc_pre_attributes *attributes, const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {x,      phi,   alpha,   bias,  gamma, h_in,
                                        h_post, h_res, inv_rms, h_mix, h_pre};
    void *data[11];
    return km_plan_and_run(library, KM_MHC_PRE, tensors, data, 11, attributes, context, error);
}

static inline km_status km_mhc_sinkhorn_plan(km_plan *plan, const km_library *library,
                                             const km_tensor *h_res, const km_tensor *output,
                                             const km_mhc_sinkhorn_attributes *attributes,
                                             km_error *error) {
    const km_tensor *const tensors[] = {h_res, output};
    return km_plan_call(plan, library, KM_MHC_SINKHORN, tensors, 2, attributes, error);
}

static inline km_status km_mhc_sinkhorn(const km_library *library, const km_tensor *h_res,
                                        const km_tensor *output,
                                        const km_mhc_sinkhorn_attributes *attributes,
                                        const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {h_res, output};
    void *data[2];
    return km_plan_and_run(library, KM_MHC_SINKHORN, tensors, data, 2, attributes, context, error);
}

static inline km_status km_mhc_post_plan(km_plan *plan, const km_library *library,
                                         const km_tensor *x, const km_tensor *h_res,
                                         const km_tensor *h_out, const km_tensor *h_post,
                                         const km_tensor *output, km_error *error) {
    const km_tensor *const tensors[] = {x, h_res, h_out, h_post, output};
    return km_plan_call(plan, library, KM_MHC_POST, tensors, 5, NULL, error);
}

static inline km_status km_mhc_post(const km_library *library, const km_tensor *x,
                                    const km_tensor *h_res, const km_tensor *h_out,
                                    const km_tensor *h_post, const km_tensor *output,
                                    const km_context *context, km_error *error) {
    const km_tensor *const tensors[] = {x, h_res, h_out, h_post, output};
    void *data[5];
    return km_plan_and_run(library, KM_MHC_POST, tensors, data, 5, NULL, context, error);
}

#ifdef __cplusplus
}
#endif

#endif
