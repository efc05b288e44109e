/* Embed one sentence with an exported text encoder: see docs/tutorial-model.md.
 *
 *     export PKG_CONFIG_PATH=encoder LD_LIBRARY_PATH=encoder
 *     cc examples/c/encode.c $(pkg-config --cflags --libs encoder) -lm -o encode
 *     ./encode encoder 101 7592 2088 102
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "encoder.h"

static void check(encoder_status status) {
    if (status == ENCODER_OK) return;
    fprintf(stderr, "%s\n", encoder_message());
    exit(1);
}

int main(int argc, char **argv) {
    if (argc < 3) return fprintf(stderr, "usage: %s FOLDER TOKEN_ID...\n", argv[0]), 2;
    int64_t length = argc - 2, shape[] = {1, length}, values[length];

    encoder_model *model;
    encoder_context *context;
    check(encoder_model_open(argv[1], &model));
    check(encoder_context_open(model, NULL, &context));

    /* The ids, a mask of ones, and token types of zero. Each input is copied as it is set. */
    const encoder_port *input;
    for (int i = 0; (input = encoder_input_at(i)); i++) {
        for (int t = 0; t < length; t++)
            if (!strcmp(input->name, "input_ids")) values[t] = atoll(argv[2 + t]);
            else values[t] = !strcmp(input->name, "attention_mask");
        check(encoder_set_input(context, input->name, "s64", shape, 2, values));
    }
    check(encoder_context_run(context));

    /* A sentence's embedding is the mean of its tokens' states, scaled to a length of one. */
    encoder_tensor states;
    check(encoder_get_output(context, encoder_output_at(0)->name, &states));
    const float *state = states.data;
    int64_t width = states.shape[2];
    double sums[width], squares = 0;
    for (int d = 0; d < width; d++) {
        sums[d] = 0;
        for (int t = 0; t < length; t++) sums[d] += state[t * width + d];
        squares += sums[d] * sums[d];
    }
    for (int d = 0; d < width; d++)
        printf("%.5f%c", sums[d] / sqrt(squares), d + 1 < width ? ' ' : '\n');

    encoder_context_close(context);
    encoder_model_close(model);
    return 0;
}
