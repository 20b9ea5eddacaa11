/* Each operator's signature, encoded as strings.
 *
 * dtypes      One code per tensor. '=': the dtype of tensor 0; 'f': f32; '~': either.
 * layouts     One code per tensor. 'p': plain; 'i' (image): plain, channels_last or blocked;
 *             'w' (convolution weight): plain, channels_last or fractal_z.
 * attributes  One code per 32-bit word. 'p': positive; 'z': non-negative; 'f': float; 'b': boolean;
 *             'a': km_activation; 'm': km_mode; 'e': km_padding_mode.
 * shapes      One pattern per tensor, with one character per axis. A digit is a literal extent, and
 *             equal letters are equal extents. '|' separates the variants for different ranks.
 */
#include "internal.h"

#ifdef KM_NO_MESSAGES
#define RULES(...)
#else
#define RULES(...) __VA_ARGS__
#endif
#define SIGNATURE(dtypes, layouts, optional_mask, attributes, shapes)                              \
    {                                                                                              \
        optional_mask, sizeof(dtypes) - 1, sizeof(attributes) - 1,                                 \
            RULES(dtypes, layouts, attributes, shapes)                                             \
    }

// clang-format off
const km_signature km_signatures[KM_MODEL + 1] = {
    [KM_CONV2D] = SIGNATURE("==~==", "iwpii", 0xC, "ppzzzzpppab",
                            "nchw oikl o noyx noyx"),
    [KM_CONV3D] = SIGNATURE("==~==", "iwpii", 0xC, "pppzzzzzzppppab",
                            "ncdhw oijkl o nozyx nozyx"),
    [KM_GROUP_NORM] = SIGNATURE("=~~=", "ippi", 0x6, "pfa",
                                "ncw c c ncw|nchw c c nchw|ncdhw c c ncdhw"),
    [KM_AFFINE_GRID] = SIGNATURE("==", "pp", 0, "b",
                                 "n23 nyx2|n34 nzyx3"),
    [KM_GRID_SAMPLE] = SIGNATURE("=~=", "ipi", 0, "meb",
                                 "nchw nyx2 ncyx|ncdhw nzyx3 nczyx"),
    [KM_AFFINE_SAMPLE] = SIGNATURE("=~=", "ipi", 0, "meb",
                                   "nchw n23 ncyx|ncdhw n34 nczyx"),
    [KM_MHC_PRE] = SIGNATURE("=ffff=fffff", "ppppppppppp", 0x710, "ffzf",
                             "tnd mk 3 m nd td tn tnn t tm tn"),
    [KM_MHC_SINKHORN] = SIGNATURE("==", "pp", 0, "fp",
                                  "tnn tnn"),
    [KM_MHC_POST] = SIGNATURE("=f=f=", "ppppp", 0, "",
                              "tnd tnn td tn tnd"),
    [KM_MODEL] = SIGNATURE("", "", 0, "", ""),
};
// clang-format on

#ifndef KM_NO_MESSAGES

#define NAMES(...)                                                                                 \
    (const char *const[]) { __VA_ARGS__ }
#define REPEAT_2(name) name, name
#define REPEAT_3(name) name, name, name
#define CONV_NAMES(REPEAT)                                                                         \
    NAMES("input", "weight", "bias", "residual", "output"),                                        \
        NAMES(REPEAT("stride"), REPEAT("padding_before"), REPEAT("padding_after"),                 \
              REPEAT("dilation"), "groups", "activation", "enable_hf32")

static const struct {
    const char *name;
    const char *const *tensor_names;
    const char *const *attribute_names;
} operator_names[KM_MODEL + 1] = {
    {"conv2d", CONV_NAMES(REPEAT_2)},
    {"conv3d", CONV_NAMES(REPEAT_3)},
    {"group_norm", NAMES("input", "weight", "bias", "output"),
     NAMES("groups", "eps", "activation")},
    {"affine_grid", NAMES("theta", "grid"), NAMES("align_corners")},
    {"grid_sample", NAMES("input", "grid", "output"),
     NAMES("mode", "padding_mode", "align_corners")},
    {"affine_sample", NAMES("input", "theta", "output"),
     NAMES("mode", "padding_mode", "align_corners")},
    {"mhc_pre",
     NAMES("x", "phi", "alpha", "bias", "gamma", "h_in", "h_post", "h_res", "inv_rms", "h_mix",
           "h_pre"),
     NAMES("norm_eps", "hc_eps", "sinkhorn_iters", "sinkhorn_eps")},
    {"mhc_sinkhorn", NAMES("h_res", "output"), NAMES("eps", "num_iters")},
    {"mhc_post", NAMES("x", "h_res", "h_out", "h_post", "output"), NULL},
    {"model", NULL, NULL},
};

const char *km_get_operator_name(int op) { return operator_names[op].name; }

const char *km_get_attribute_name(int op, int word_index) {
    return operator_names[op].attribute_names[word_index];
}

const char *km_get_tensor_name(const km_request *request, int index) {
    if (request->op != KM_MODEL) {
        return operator_names[request->op].tensor_names[index];
    }
    for (int i = 0; i < request->library->count; i++) {
        const km_specialization *specialization = request->library->specializations[i];
        if (specialization->op == KM_MODEL &&
            specialization->tensor_count == request->tensor_count) {
            return specialization->tensors[index].name;
        }
    }
    return "tensor";
}

const char *km_get_dtype_name(int dtype) {
    static const char *const dtype_names[] = {"f32", "f16", "bf16"};
    return dtype_names[dtype];
}

const char *km_get_layout_name(int layout) {
    static const char *const layout_names[] = {"plain", "channels_last", "blocked", "fractal_z"};
    return layout_names[layout];
}

#endif
