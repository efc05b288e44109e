/* llama.cpp through its library, for benchmarks/decoder.py.
 *
 *     llama_cpp quantize FROM TO PURE          Q4_0; if PURE is 1, for the output layer too
 *     llama_cpp generate MODEL FLASH COUNT ID...   as examples/c/generate.c
 *     llama_cpp logits MODEL FLASH 0 ID...         those of every token, as floats
 */
#include <llama.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct llama_context *context;
static int words;

static void errors_only(enum ggml_log_level level, const char *text, void *unused) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static llama_token next(llama_token *ids, int count) {
    if (llama_decode(context, llama_batch_get_one(ids, count))) exit(1);
    const float *last = llama_get_logits_ith(context, -1);
    float most = last[0];
    int best = 0;
    for (int word = 1; word < words; word++)
        if (last[word] > most) most = last[best = word];
    return best;
}

int main(int argc, char **argv) {
    llama_log_set(errors_only, NULL);
    llama_backend_init();
    if (!strcmp(argv[1], "quantize")) {
        llama_model_quantize_params how = llama_model_quantize_default_params();
        how.ftype = LLAMA_FTYPE_MOSTLY_Q4_0, how.pure = atoi(argv[4]);
        return llama_model_quantize(argv[2], argv[3], &how);
    }
    int wanted = atoi(argv[4]), length = argc - 5;
    llama_token prompt[length];
    for (int t = 0; t < length; t++) prompt[t] = atoi(argv[5 + t]);

    struct llama_model *model = llama_model_load_from_file(argv[2], llama_model_default_params());
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = length + wanted, options.flash_attn_type = atoi(argv[3]);
    options.n_threads = options.n_threads_batch = omp_get_max_threads();
    if (!model || !(context = llama_init_from_model(model, options))) return 1;
    words = llama_vocab_n_tokens(llama_model_get_vocab(model));

    if (!strcmp(argv[1], "logits")) {
        llama_batch batch = llama_batch_get_one(prompt, length);
        batch.logits = memset(malloc(length), 1, length);
        if (llama_decode(context, batch)) return 1;
        for (int t = 0; t < length; t++)
            fwrite(llama_get_logits_ith(context, t), sizeof(float), words, stdout);
        return 0;
    }
    next(prompt, 1);
    llama_memory_clear(llama_get_memory(context), false);
    double start = omp_get_wtime();
    llama_token token = next(prompt, length);
    double prompted = omp_get_wtime();
    for (int made = 1; made < wanted; made++) token = next(&token, 1);
    fprintf(stderr, "prompt: %.1f tokens/s, generation: %.1f tokens/s\n",
            length / (prompted - start), (wanted - 1) / (omp_get_wtime() - prompted));
    return 0;
}
