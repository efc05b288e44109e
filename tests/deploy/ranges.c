/* A program that calls kernels with ranges, over the bundle of test_ranged_bundles.py. */
#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "bundle.h"

#define FAILS(call, status, words) assert((call) == (status) && strstr(bundle_message(), words))

static void finding(void) {
    const bundle_kernel *kernel;
    int64_t sizes[3];
    assert(!bundle_find_sizes("eltwise --alg=exp 3x20x21", 0, &kernel, sizes, 3));
    assert(kernel == bundle_at(0) && sizes[0] == 3 && sizes[1] == 20 && sizes[2] == -1);
    assert(!bundle_find("eltwise --alg=exp *x*x*", 0, &kernel));
    assert(!bundle_find("eltwise --alg=exp --size=b=1:4+n=0:40 {b}x{n}x{n+1}", 0, &kernel));
    FAILS(bundle_find("eltwise --alg=exp 3x20x20", 0, &kernel), BUNDLE_NOT_FOUND, "n=0:40");
    FAILS(bundle_find("eltwise --alg=exp 5x20x21", 0, &kernel), BUNDLE_NOT_FOUND, "b=1:4");
    assert(!bundle_find_dims("eltwise", (int64_t[]){4, 40, 41}, 3, 0, &kernel));
    assert(bundle_find_dims("eltwise", (int64_t[]){4, 41, 42}, 3, 0, &kernel) == BUNDLE_NOT_FOUND);
}

static void exponentials(void) {
    const bundle_kernel *kernel = bundle_at(0);
    const bundle_size *second = bundle_size_at(kernel, 1);
    assert(!strcmp(second->name, "n") && second->low == 0 && second->high == 40);
    assert(!bundle_size_at(kernel, 2) && bundle_argument_index(kernel, "n") == 3);
    assert(bundle_argument_at(kernel, 0)->shape[2] == BUNDLE_ROWS);
    for (int64_t b = 1; b <= 4; b += 3)
        for (int64_t n = 0; n <= 40; n += n < 2 ? 1 : 19) {
            int64_t sizes[] = {b, n}, shape[3], strides[3], bytes;
            assert(!bundle_argument_shape(kernel, 1, sizes, shape, strides, &bytes));
            assert(shape[2] == n + 1 && strides[1] == n + 1 && bytes == 4 * b * n * (n + 1));
            float *src = n ? calloc(bytes, 1) : NULL, *dst = n ? malloc(bytes) : NULL;
            assert(!bundle_run(kernel, (void *[]){src, dst, &b, &n}, NULL, NULL));
            for (int i = 0; i < bytes / 4; i++) assert(fabs(dst[i] - 1) < 1e-5);
            free(src), free(dst);
        }
    float x;
    int64_t one = 1, many = 41;
    FAILS(bundle_run(kernel, (void *[]){&x, &x, &one, &many}, NULL, NULL), BUNDLE_BAD_ARGUMENT,
          "n is 41, outside its range, 0 to 40");
    FAILS(bundle_run(kernel, (void *[]){&x, &x, NULL, &one}, NULL, NULL), BUNDLE_BAD_ARGUMENT,
          "argument b");
}

/* Two layers of ones, with 16 inputs, 32 hidden units and 16 outputs. */
static void graph(void) {
    const bundle_kernel *kernel;
    assert(!bundle_find("graph block", 0, &kernel));
    static float ones[64 * 32], y[64 * 16 + 1];
    for (int i = 0; i < 64 * 32; i++) ones[i] = 1;
    void *packed = aligned_alloc(64, bundle_describe_at(kernel, NULL)->packed_bytes);
    assert(!bundle_pack(kernel, (void *[]){NULL, ones, ones, NULL, NULL}, packed, NULL));
    size_t before = 0;
    for (int64_t m = 1; m <= 64; m += 21) {
        bundle_options options = {.scratch_bytes = bundle_scratch_bytes_at(kernel, &m, NULL)};
        assert(before < options.scratch_bytes);
        assert((before = options.scratch_bytes) <= bundle_scratch_bytes(kernel, NULL));
        options.scratch = aligned_alloc(64, options.scratch_bytes);
        assert(!bundle_run(kernel, (void *[]){ones, NULL, NULL, y, &m}, packed, &options));
        assert(y[16 * m - 1] == 512 && y[16 * m] == 0);
        free(options.scratch);
    }
}

int main(void) {
    finding();
    exponentials();
    graph();
    return bundle_self_check();
}
