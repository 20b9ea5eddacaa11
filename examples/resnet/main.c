/* Prints the five most probable classes of an image. */
#include <stdio.h>
#include <string.h>

#include "resnet.h"

enum { CLASS_COUNT = RESNET_OUT_PROBABILITIES_ELEMENTS, TOP_K = 5, LABEL_BYTES = 160 };

static float pixels[RESNET_IN_PIXELS_ELEMENTS];
static float probabilities[CLASS_COUNT];
static char labels[CLASS_COUNT][LABEL_BYTES];
static unsigned char arena[RESNET_ARENA_BYTES];

static int read_image(const char *path) {
    static const char header[] = "P6\n224 224\n255\n";
    static unsigned char bytes[sizeof header - 1 + RESNET_IN_PIXELS_ELEMENTS];
    FILE *file = fopen(path, "rb");
    if (!file) {
        return 0;
    }
    const size_t count = fread(bytes, 1, sizeof bytes, file);
    (void)fclose(file);
    for (size_t i = 0; i < RESNET_IN_PIXELS_ELEMENTS; i++) {
        pixels[i] = bytes[sizeof header - 1 + i];
    }
    return count == sizeof bytes && memcmp(bytes, header, sizeof header - 1) == 0;
}

static int read_labels(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) {
        return 0;
    }
    int count = 0;
    while (count < CLASS_COUNT && fgets(labels[count], LABEL_BYTES, file)) {
        count++;
    }
    (void)fclose(file);
    return count == CLASS_COUNT;
}

int main(int argc, char **argv) {
    if (argc != 3 || !read_image(argv[1]) || !read_labels(argv[2])) {
        (void)fputs("usage: classify image.ppm labels.txt (as export.py writes them)\n", stderr);
        return 2;
    }

    const km_context context = {.workspace = arena, .workspace_bytes = sizeof arena};
    km_error error;
    if (resnet_run(pixels, probabilities, &context, &error) != KM_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    for (int rank = 0; rank < TOP_K; rank++) {
        int best_class = 0;
        for (int i = 1; i < CLASS_COUNT; i++) {
            best_class = probabilities[i] > probabilities[best_class] ? i : best_class;
        }
        printf("%.6f %s", (double)probabilities[best_class], labels[best_class]);
        probabilities[best_class] = -1;
    }
    return 0;
}
