/* Greedy generation with an exported decoder: see docs/decoders.md.
 *
 *     export PKG_CONFIG_PATH=decoder LD_LIBRARY_PATH=decoder
 *     cc -O2 examples/c/generate.c $(pkg-config --cflags --libs decoder) -o generate
 *     ./generate decoder 32 504 3575 282 4649 314
 *
 * It prints the new ids, and on standard error the tokens a second.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "decoder.h"

static void check(decoder_status status) {
    if (status == DECODER_OK) return;
    fprintf(stderr, "%s\n", decoder_message());
    exit(1);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Add tokens to the context's cache, and give the likeliest one to follow them. */
static int64_t next(decoder_context *context, const int64_t *ids, int64_t count) {
    decoder_tensor logits;
    check(decoder_set_input(context, "input_ids", "s64", (int64_t[]){1, count}, 2, ids));
    check(decoder_context_run(context));
    check(decoder_get_output(context, decoder_output_at(0)->name, &logits));
    if (strcmp(logits.type, "f32")) fprintf(stderr, "the logits must be f32\n"), exit(1);

    int64_t words = logits.shape[logits.rank - 1], best = 0;
    const float *last = (const float *)logits.data + logits.bytes / sizeof(float) - words;
    float most = last[0];
    for (int64_t word = 1; word < words; word++)
        if (last[word] > most) most = last[best = word];
    return best;
}

int main(int argc, char **argv) {
    if (argc < 4 || atoll(argv[2]) < 1)
        return fprintf(stderr, "usage: %s FOLDER NEW_TOKENS TOKEN_ID...\n", argv[0]), 2;
    int64_t wanted = atoll(argv[2]), length = argc - 3, prompt[length];
    for (int t = 0; t < length; t++) prompt[t] = atoll(argv[3 + t]);

    decoder_model *model;
    decoder_context *context;
    check(decoder_model_open(argv[1], &model));
    check(decoder_context_open(model, NULL, &context));

    /* The first call maps the weights' pages and starts the threads, so it is not timed. */
    next(context, prompt, 1);
    check(decoder_context_reset(context));

    double start = seconds();
    int64_t token = next(context, prompt, length);
    double prompted = seconds();
    for (int64_t made = 1; made < wanted; made++) {
        printf("%lld ", (long long)token);
        token = next(context, &token, 1);
    }
    printf("%lld\n", (long long)token);
    fprintf(stderr, "prompt: %.1f tokens/s, generation: %.1f tokens/s\n",
            length / (prompted - start), (wanted - 1) / (seconds() - prompted));

    decoder_context_close(context);
    decoder_model_close(model);
    return 0;
}
