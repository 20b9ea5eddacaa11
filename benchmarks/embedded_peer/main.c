/* Counts the instructions and the stack of one run of the peer's model. Reads the file `input`, and
 * writes the file `output`. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "counters.h"

enum { MAX_ELEMENT_COUNT = 1 << 14 };

void model(const float *input, float *output);

static float input[MAX_ELEMENT_COUNT], output[MAX_ELEMENT_COUNT];

static void run_model(void *instruction_count) {
    read_lap_time();
    model(input, output);
    *(double *)instruction_count = read_lap_time();
}

int main(void) {
    if (read(open("input", O_RDONLY), input, sizeof input) <= 0) {
        return 1;
    }
    double instruction_count;
    const size_t stack_bytes = measure_stack_depth(run_model, &instruction_count);
    printf("%.0f %lu\n", instruction_count, (unsigned long)stack_bytes);
    const int file = open("output", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    return write(file, output, sizeof output) != sizeof output;
}
