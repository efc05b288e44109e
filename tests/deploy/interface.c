/* Scenarios for the C interface, over the bundle of conftest.py: `interface NAME` runs one. */
#include <assert.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bundle.h"

#define LAYER "matmul --bia-dt=f32 --attr-post-ops=relu 100x256:256x300"
#define SMALL "matmul --dt=u8:s8:f32 --attr-scales=src:common:0.5 --wtag=ba 8x8:8x8"
#define FAILS(call, status, words) assert((call) == (status) && strstr(bundle_message(), words))

enum { M = 100, K = 256, N = 300 };
static float src[M * K], wei[K * N], bia[N], expected[M * N];
static const bundle_kernel *layer;
static char *packed;

static void multiply(const float *a, const float *b, float *c, int rows, int depth, int columns) {
    for (int i = 0; i < rows * columns; i++) {
        c[i] = 0;
        for (int k = 0; k < depth; k++)
            c[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
    }
}

static void set_up(void) {
    for (int i = 0; i < M * K; i++) src[i] = rand() % 9 - 4;
    for (int i = 0; i < K * N; i++) wei[i] = rand() % 9 - 4;
    multiply(src, wei, expected, M, K, N);
    for (int i = 0; i < M * N; i++) expected[i] = expected[i] > 0 ? expected[i] : 0;
    assert(!bundle_find(LAYER, 0, &layer));
    packed = aligned_alloc(64, bundle_describe(layer, 0)->packed_bytes);
    assert(!bundle_pack(layer, (void *[]){NULL, wei, bia, NULL}, packed, NULL));
}

static void *run_layer(void *options) {
    float *dst = calloc(M * N, sizeof *dst);
    assert(!bundle_run(layer, (void *[]){src, NULL, bia, dst}, packed, options));
    for (int i = 0; i < M * N; i++) assert(dst[i] == expected[i]);
    free(dst);
    return NULL;
}

static void finding(void) {
    const bundle_kernel *found;
    assert(bundle_count() == 5 && bundle_at(0) == layer && !bundle_at(5) && !bundle_at(-1));
    assert(!bundle_find(" --MATMUL --attr-post-ops=relu\t--bia-dt=f32 100x256:256x300\r\n", 0,
                        &found));
    assert(found == layer);
    assert(!bundle_find("matmul --dt=f16:f16:f16 8x8:8x8", 0, &found) && found == bundle_at(2));
    FAILS(bundle_find("matmul --bia-dt=f32 100x256:256x300", 0, &found), BUNDLE_NOT_FOUND, "relu");
    FAILS(bundle_find(LAYER "0", 0, &found), BUNDLE_NOT_FOUND, "256x3000");
    FAILS(bundle_find("", 0, &found), BUNDLE_NOT_FOUND, "no kernel");
    FAILS(bundle_find(LAYER, BUNDLE_STRICT, &found), BUNDLE_NOT_FOUND, "default, not exact");
    assert(!found);
    assert(!bundle_find_dims("matmul", (int64_t[]){M, K, K, N}, 4, 0, &found) && found == layer);
    assert(!bundle_find_dims("eltwise", (int64_t[]){1000}, 1, 0, &found));
    FAILS(bundle_find_dims("matmul", (int64_t[]){8, 8, 8, 8}, 4, 0, &found), BUNDLE_AMBIGUOUS,
          "f16");
    FAILS(bundle_find_dims("ip", (int64_t[]){M, K, K, N}, 4, 0, &found), BUNDLE_NOT_FOUND, "no ip");

    assert(!bundle_find(SMALL, 0, &found));
    const bundle_argument *weights = bundle_argument_at(found, bundle_argument_index(found, "wei"));
    assert(!strcmp(weights->type, "s8") && weights->packed && weights->bytes == 64);
    assert(weights->rank == 2 && weights->strides[0] == 1 && weights->strides[1] == 8);
    assert(bundle_argument_index(found, "bia") == -1 && !bundle_argument_at(found, 4));
}

static void saved_weights(void) {
    size_t bytes = bundle_describe(layer, 0)->packed_bytes;
    char *original = packed;
    packed = memset(aligned_alloc(64, bytes), 0x55, bytes);
    assert(!bundle_pack(layer, (void *[]){NULL, wei, bia, NULL}, packed, NULL));
    assert(!memcmp(packed, original, bytes) && !bundle_verify(layer, packed, bytes));
    memset(wei, 0, sizeof wei);
    run_layer(NULL);
    FAILS(bundle_verify(layer, packed, bytes - 64), BUNDLE_WRONG_LAYOUT, "bytes");
    FAILS(bundle_run(bundle_at(2), (void *[]){src, NULL, wei}, packed, NULL), BUNDLE_WRONG_LAYOUT,
          "f16");
}

static void bad_calls(void) {
    void *arguments[] = {src, NULL, bia, expected};
    FAILS(bundle_run(layer, arguments, NULL, NULL), BUNDLE_BAD_ARGUMENT, "wei is NULL");
    FAILS(bundle_pack(layer, arguments, packed + 4, NULL), BUNDLE_BAD_ARGUMENT, "aligned");
    FAILS(bundle_pack(layer, arguments, NULL, NULL), BUNDLE_BAD_ARGUMENT, "packed is NULL");
    FAILS(bundle_run(NULL, arguments, packed, NULL), BUNDLE_BAD_ARGUMENT, "kernel is NULL");
    FAILS(bundle_run(layer, NULL, packed, NULL), BUNDLE_BAD_ARGUMENT, "arguments");
    bundle_options misaligned = {.scratch = packed + 4, .scratch_bytes = 1 << 30};
    FAILS(bundle_run(layer, arguments, packed, &misaligned), BUNDLE_BAD_ARGUMENT, "scratch");
}

static void overlap_and_plain_weights(void) {
    float *memory = memcpy(malloc(sizeof src + sizeof expected), src, sizeof src),
          *dst = memory + 7;
    assert(!bundle_run(layer, (void *[]){memory, wei, bia, dst}, NULL, NULL));
    for (int i = 0; i < M * N; i++) assert(dst[i] == expected[i]);
}

static void rows(void) {
    const bundle_kernel *kernel;
    assert(!bundle_find("matmul 77x32:32x32", 0, &kernel));
    void *weights = aligned_alloc(64, bundle_describe(kernel, 0)->packed_bytes);
    assert(!bundle_pack(kernel, (void *[]){NULL, wei, NULL, NULL}, weights, NULL));
    float dst[41 * 32], wanted[41 * 32];
    for (int64_t count = 0; count <= 40; count++) {
        for (int i = 0; i < 41 * 32; i++) dst[i] = wanted[i] = -0.5f;
        multiply(src, wei, wanted, count, 32, 32);
        assert(!bundle_run(kernel, (void *[]){src, wei, dst, &count}, count % 2 ? weights : NULL,
                           NULL));
        for (int i = 0; i < 41 * 32; i++) assert(dst[i] == wanted[i]);
    }
    const bundle_argument *rows = bundle_argument_at(kernel, 0);
    assert(rows->shape[0] == BUNDLE_ROWS && rows->bytes == 0 && rows->row_bytes == 128);
    assert(rows->strides[0] == 32 && rows->row_strides[0] == 0);
    assert(bundle_argument_index(kernel, "rows") == 3 && bundle_scratch_bytes(kernel, 0) < 1 << 24);
    const bundle_kernel *same;
    assert(!bundle_find("matmul *x32:32x32", 0, &same) && same == kernel);
    assert(!bundle_find("matmul --runtime_dims_masks=1:0 9x32:32x32", 0, &same) && same == kernel);
    assert(bundle_describe(kernel, 1) != bundle_describe(kernel, 16));
    FAILS(bundle_run(kernel, (void *[]){src, wei, dst, NULL}, NULL, NULL), BUNDLE_BAD_ARGUMENT,
          "rows");
}

/* Backwards, and with another call in the middle, as a pool that steals work might. */
static void pool(void *calls, void (*task)(void *, int64_t), void *work, int64_t parts) {
    ++*(int *)calls;
    while (parts--) {
        task(work, parts);
        overlap_and_plain_weights();
    }
}

static void own_pool_and_scratch(void) {
    int calls = 0;
    bundle_options options = {.threads = 2, .parallel_for = pool, .pool = &calls};
    run_layer(&options);
    assert(calls > 0);
    size_t bytes = options.scratch_bytes = bundle_scratch_bytes(layer, &options);
    char *scratch = options.scratch = memset(aligned_alloc(64, bytes + 64), 1, bytes + 64);
    run_layer(&options);
    for (int i = 0; i < 64; i++) assert(scratch[bytes + i] == 1);
}

static void threads(void) {
    pthread_t callers[6];
    for (int i = 0; i < 6; i++) assert(!pthread_create(&callers[i], NULL, run_layer, NULL));
    for (int i = 0; i < 6; i++) pthread_join(callers[i], NULL);
}

static void forks(void) {
    run_layer(NULL);
    int status, child = fork();
    alarm(20);
    run_layer(NULL);
    if (!child) _exit(0);
    assert(waitpid(child, &status, 0) == child && status == 0);
}

static void a_million_calls(void) {
    const bundle_kernel *kernel;
    unsigned char ones[64];
    float dst[64];
    memset(ones, 1, 64);
    assert(!bundle_find(SMALL, 0, &kernel));
    size_t used = 0;
    for (int i = 0; i < 1000000; i++) {
        assert(!bundle_run(kernel, (void *[]){ones, ones, NULL, dst}, NULL, NULL) && dst[63] == 4);
        if (i % 1000 == 0) assert(bundle_run(kernel, NULL, NULL, NULL));
        if (i == 0) used = mallinfo2().uordblks + mallinfo2().hblkhd;
    }
    assert(used == mallinfo2().uordblks + mallinfo2().hblkhd);
}

#define SCENARIO(function)                                                                         \
    if (!strcmp(argv[1], #function)) return function(), 0;

int main(int argc, char **argv) {
    assert(argc == 2);
    set_up();
    SCENARIO(finding)
    SCENARIO(saved_weights)
    SCENARIO(bad_calls)
    SCENARIO(rows)
    SCENARIO(overlap_and_plain_weights)
    SCENARIO(own_pool_and_scratch)
    SCENARIO(threads)
    SCENARIO(forks)
    SCENARIO(a_million_calls)
    return 1;
}
