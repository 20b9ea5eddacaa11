/* Firmware that draws four shapes and classifies them with a small CNN. It needs no heap. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "shapes.h"

enum { IMAGE_SIZE = 24, CLASS_COUNT = SHAPES_OUT_ODDS_ELEMENTS };

static const char *const class_names[CLASS_COUNT] = {"circle", "square", "diamond", "cross"};

static char arena[SHAPES_ARENA_BYTES];
static float image[SHAPES_IN_IMAGE_ELEMENTS];

static void draw_shape(int class_index, float row, float column, float radius) {
    for (int i = 0; i < IMAGE_SIZE * IMAGE_SIZE; ++i) {
        const float y = fabsf((float)(i / IMAGE_SIZE) - row),
                    x = fabsf((float)(i % IMAGE_SIZE) - column);
        const float distances[CLASS_COUNT] = {hypotf(x, y) - radius, fmaxf(x, y) - radius,
                                              x + y - radius,
                                              fmaxf(fminf(x, y), fmaxf(x, y) - radius)};
        image[i] = (fabsf(distances[class_index]) < 0.8F) + (float)(rand() % 100) * 0.004F;
    }
}

int main(void) {
    const km_context context = {.workspace = arena, .workspace_bytes = sizeof arena};
    int error_count = 0;
    for (int class_index = 0; class_index < CLASS_COUNT; ++class_index) {
        float probabilities[CLASS_COUNT];
        draw_shape(class_index, 11.3F, 12.6F, 7.5F);
        const km_status status = shapes_run(image, probabilities, &context, NULL);
        if (status != KM_OK) {
            puts(km_status_name(status));
            return EXIT_FAILURE;
        }
        int predicted_class = 0;
        for (int i = 1; i < CLASS_COUNT; ++i) {
            predicted_class =
                probabilities[i] > probabilities[predicted_class] ? i : predicted_class;
        }
        printf("drew a %s, saw a %s (%d%%)\n", class_names[class_index],
               class_names[predicted_class], (int)(probabilities[predicted_class] * 100));
        error_count += predicted_class != class_index;
    }
    return error_count ? EXIT_FAILURE : EXIT_SUCCESS;
}
