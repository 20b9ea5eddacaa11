/* Builds the message for a valid call that was not generated. */
#include "internal.h"

#ifndef KM_NO_MESSAGES

#define NEAREST_COUNT 3
#define SPEC_ENTRY_BYTES 440 /* message bytes reserved for the spec entry */

/* One code per tensor, for its keys in a spec entry. 's': its shape; 'g': its shape and NAME_dtype;
 * 't': NAME_dtype; 'o' (optional): true, or its dtype; 'z': its shape as `size`; 'x': `out_flag`;
 * '-': no key. */
static const char *const spec_key_codes[KM_MODEL] = {
    [KM_CONV2D] = "ssoo-",        [KM_CONV3D] = "ssoo-",    [KM_GROUP_NORM] = "soo-",
    [KM_AFFINE_GRID] = "-z",      [KM_GRID_SAMPLE] = "sg-", [KM_AFFINE_SAMPLE] = "stz",
    [KM_MHC_PRE] = "s---o---x--", [KM_MHC_SINKHORN] = "s-", [KM_MHC_POST] = "s----",
};

static void append_attribute_value(km_error *error, char type_code, uint32_t word) {
    static const char *const activations[] = {"none", "relu",    "relu6", "silu",
                                              "gelu", "sigmoid", "tanh",  "hard_swish"};
    static const char *const modes[] = {"bilinear", "nearest", "bicubic"};
    static const char *const padding_modes[] = {"zeros", "border", "reflection"};
    _Static_assert(sizeof activations / sizeof *activations == KM_HARD_SWISH + 1, "one name each");
    if (type_code == 'f') {
        km_append_float(error, word);
    } else if (type_code == 'b') {
        km_append_message(error, "%s", word ? "true" : "false");
    } else if (type_code == 'p' || type_code == 'z') {
        km_append_message(error, "%d", (int)word);
    } else {
        km_append_message(error, "\"%s\"",
                          (type_code == 'a'   ? activations
                           : type_code == 'm' ? modes
                                              : padding_modes)[word]);
    }
}

/* Appends each attribute of `words`, preceded by `separator`. If `baseline` is not NULL, skips the
 * attributes that equal it. */
static void append_attributes(km_error *error, int op, const void *words, const void *baseline,
                              const char *separator) {
    const km_signature *signature = &km_signatures[op];
    for (int first = 0, end = 0; first < signature->word_count; first = end) {
        const char *name = km_get_attribute_name(op, first);
        bool differs = !baseline;
        for (; end < signature->word_count && strcmp(km_get_attribute_name(op, end), name) == 0;
             end++) {
            differs = differs || km_read_word(words, end) != km_read_word(baseline, end);
        }
        if (!differs) {
            continue;
        }
        km_append_message(error, "%s%s = %s", separator, name, end - first > 1 ? "[" : "");
        for (int i = first; i < end; i++) {
            append_attribute_value(error, signature->attributes[i], km_read_word(words, i));
            km_append_message(error, "%s", i + 1 < end ? ", " : i > first ? "]" : "");
        }
    }
}

static void append_size(km_error *error, const km_request *request, const km_tensor *output) {
    ptrdiff_t size[KM_MAX_RANK];
    memcpy(size, output->shape, sizeof size);
    if (request->op == KM_AFFINE_GRID) { /* (N, *spatial, 2 or 3) as (N, 1, *spatial) */
        memcpy(size + 2, output->shape + 1, (size_t)(output->rank - 2) * sizeof *size);
        size[1] = 1;
    }
    km_append_message(error, "\nsize = ");
    km_append_extents(error, size, output->rank);
}

static void append_spec_entry(km_error *error, const km_request *request) {
    const km_tensor *first_tensor = request->tensors[0];
    km_append_message(error,
                      "\nAdd this to the spec:\n[[kernel]]\noperator = \"%s\"\ndtype = \"%s\"",
                      km_get_operator_name(request->op), km_get_dtype_name(first_tensor->dtype));
    for (int i = 0; i < request->tensor_count; i++) {
        const km_tensor *tensor = request->tensors[i];
        const char *name = km_get_tensor_name(request, i);
        const char key_code = spec_key_codes[request->op][i];
        if (!tensor) {
            continue;
        }
        if (key_code == 's' || key_code == 'g') {
            km_append_message(error, "\n%s = ", name);
            km_append_extents(error, tensor->shape, tensor->rank);
        }
        if (key_code == 'g' || key_code == 't') {
            km_append_message(error, "\n%s_dtype = \"%s\"", name, km_get_dtype_name(tensor->dtype));
        } else if (key_code == 'o') {
            km_append_message(error, "\n%s = %s", name,
                              tensor->dtype == first_tensor->dtype ? "true" : "\"f32\"");
        } else if (key_code == 'z') {
            append_size(error, request, tensor);
        } else if (key_code == 'x') {
            km_append_message(error, "\nout_flag = 1");
        }
        if (key_code != 'o' && km_signatures[request->op].layouts[i] != 'p') {
            km_append_message(error, "\n%s%slayout = \"%s\"", i ? name : "", i ? "_" : "",
                              km_get_layout_name(tensor->layout));
        }
    }
    append_attributes(error, request->op, request->attributes, NULL, "\n");
}

static void append_tensor_type(km_error *error, const km_tensor_type *type) {
    if (!type->flags) {
        km_append_message(error, "no %s", type->name);
        return;
    }
    km_append_message(error, "%s %s[", type->name, km_get_dtype_name(type->dtype));
    for (int axis = 0; axis < type->rank; axis++) {
        if (axis == 0 && (type->flags & KM_BATCHED)) {
            km_append_message(error, "N");
        } else {
            km_append_message(error, "%s%d", axis ? ", " : "", (int)type->shape[axis]);
        }
    }
    km_append_message(error, "]%s%s", type->layout ? " " : "",
                      type->layout ? km_get_layout_name(type->layout) : "");
}

/* Returns 1 per differing property or extent, plus up to 1 for the relative difference of each
 * extent. */
static float compute_tensor_distance(const km_tensor *tensor, const km_tensor_type *type) {
    if (!tensor || !type->flags) {
        return !tensor == !type->flags ? 0 : 1;
    }
    if (tensor->rank != type->rank) {
        return 2 * KM_MAX_RANK;
    }
    float total =
        (float)((tensor->dtype != type->dtype) + !km_is_layout_equivalent(tensor, type->layout));
    for (int axis = type->flags & KM_BATCHED ? 1 : 0; axis < type->rank; axis++) {
        const float requested_extent = (float)tensor->shape[axis];
        const float generated_extent = (float)type->shape[axis];
        if (tensor->shape[axis] != type->shape[axis]) {
            total +=
                2 - (requested_extent < generated_extent ? requested_extent / generated_extent
                                                         : generated_extent / requested_extent);
        }
    }
    return total;
}

static float compute_distance(const km_request *request, const km_specialization *specialization) {
    float total = 0;
    for (int i = 0; i < request->tensor_count; i++) {
        total += compute_tensor_distance(request->tensors[i], &specialization->tensors[i]);
    }
    for (int i = 0; i < km_signatures[specialization->op].word_count; i++) {
        total += (float)(specialization->attributes[i] != km_read_word(request->attributes, i));
    }
    return total;
}

/* Fills `nearest` in order of distance. Every problem is generated for every target, so it searches
 * one target only. */
static void find_nearest(const km_request *request,
                         const km_specialization *nearest[NEAREST_COUNT]) {
    const km_library *library = request->library;
    for (int i = 0; i < library->count; i++) {
        const km_specialization *specialization = library->specializations[i];
        if (specialization->op != request->op ||
            specialization->tensor_count != request->tensor_count ||
            strcmp(specialization->target, library->specializations[0]->target) != 0) {
            continue;
        }
        for (int position = 0; position < NEAREST_COUNT && specialization; position++) {
            if (!nearest[position] || compute_distance(request, specialization) <
                                          compute_distance(request, nearest[position])) {
                const km_specialization *displaced = nearest[position];
                nearest[position] = specialization;
                specialization = displaced;
            }
        }
    }
}

static void append_specialization(km_error *error, const km_request *request,
                                  const km_specialization *specialization) {
    km_append_message(error, "\n  %s: ", specialization->name);
    for (int i = 0; i < request->tensor_count; i++) {
        if (i == 0 ||
            compute_tensor_distance(request->tensors[i], &specialization->tensors[i]) > 0) {
            km_append_message(error, "%s", i ? ", " : "");
            append_tensor_type(error, &specialization->tensors[i]);
        }
    }
    append_attributes(error, specialization->op, specialization->attributes, request->attributes,
                      ", ");
}

void km_append_suggestion(const km_request *request, km_error *error) {
    if (!error) {
        return;
    }
    km_append_message(error, "%s has no %s for", request->library->name,
                      km_get_operator_name(request->op));
    for (int i = 0; i < (request->op == KM_MODEL ? request->tensor_count : 1); i++) {
        const km_tensor *tensor = request->tensors[i];
        km_append_message(error, "%s %s %s", i ? "," : "", km_get_tensor_name(request, i),
                          km_get_dtype_name(tensor->dtype));
        km_append_extents(error, tensor->shape, tensor->rank);
    }
    km_append_message(error, "%s", request->op == KM_MODEL ? "." : " with these arguments.");
    const km_specialization *nearest[NEAREST_COUNT] = {NULL};
    find_nearest(request, nearest);
    for (int i = 0; i < NEAREST_COUNT && nearest[i]; i++) {
        km_append_message(error, "%s", i ? "" : " The nearest, with what differs:");
        append_specialization(error, request, nearest[i]);
    }
    if (strlen(error->message) > KM_MESSAGE_BYTES - SPEC_ENTRY_BYTES) {
        memcpy(error->message + KM_MESSAGE_BYTES - SPEC_ENTRY_BYTES - 3, "...", 4);
    }
    if (request->op == KM_MODEL) {
        km_append_message(error,
                          "\nGenerate the model with these values for its symbolic dimensions.");
    } else {
        append_spec_entry(error, request);
    }
}

#endif
