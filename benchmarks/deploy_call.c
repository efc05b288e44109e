/* Nanoseconds for a call of an 8x8 matmul through a bundle, and for its one region called bare. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "bundle.h"

void REGION(void *const *, void *, void *, int64_t, int64_t);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

int main(void) {
    enum { CALLS = 200000, ROUNDS = 21, HEADER = 64 };
    static _Alignas(64) float src[64], wei[64], dst[64], shared[1 << 14], own[1 << 14];
    const bundle_kernel *kernel = bundle_at(0);
    char *weights = aligned_alloc(64, bundle_describe(kernel, 0)->packed_bytes);
    void *arguments[] = {src, wei, dst}, *packed = weights + HEADER, *bare[] = {ARGUMENTS};
    if (bundle_pack(kernel, arguments, weights, NULL)) return 1;
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (int i = 0; i < CALLS; i++)
            if (bundle_run(kernel, arguments, weights, NULL)) return 1;
        double middle = now();
        for (int i = 0; i < CALLS; i++) REGION(bare, shared, own, 0, 1);
        printf("%f %f\n", (middle - start) / CALLS, (now() - middle) / CALLS);
    }
    return 0;
}
