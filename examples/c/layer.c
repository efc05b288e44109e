/* Call the bundle of examples/layer.py from C.
 *
 *     export PKG_CONFIG_PATH=FOLDER/bundle LD_LIBRARY_PATH=FOLDER/bundle
 *     cc examples/c/layer.c $(pkg-config --cflags --libs bundle) -o layer && ./layer
 */
#include <stdio.h>
#include <stdlib.h>

#include "bundle.h"

enum { M = 100, K = 256, N = 300 };
static float src[M][K], wei[K][N], bia[N], dst[M][N];

static void check(bundle_status status) {
    if (status == BUNDLE_OK) return;
    fprintf(stderr, "%s\n", bundle_message());
    exit(1);
}

int main(void) {
    /* Small whole numbers, so that every order of summation gives the same result. */
    for (int k = 0; k < K; k++) {
        for (int m = 0; m < M; m++) src[m][k] = rand() % 9 - 4;
        for (int n = 0; n < N; n++) wei[k][n] = rand() % 9 - 4;
    }
    for (int n = 0; n < N; n++) bia[n] = rand() % 9 - 4;

    const bundle_kernel *kernel;
    check(bundle_find("matmul --bia-dt=f32 --attr-post-ops=relu 100x256:256x300", 0, &kernel));
    const bundle_info *info = bundle_describe(kernel, 0);

    void *arguments[] = {src, wei, bia, dst};
    void *packed = aligned_alloc(64, info->packed_bytes);
    check(bundle_pack(kernel, arguments, packed, NULL));
    check(bundle_run(kernel, arguments, packed, NULL));
    free(packed);

    int wrong = 0;
    for (int m = 0; m < M; m++)
        for (int n = 0; n < N; n++) {
            float sum = bia[n];
            for (int k = 0; k < K; k++) sum += src[m][k] * wei[k][n];
            wrong += dst[m][n] != (sum > 0 ? sum : 0);
        }
    printf("%d wrong on %s (%s): %s\n", wrong, info->target, info->match, info->config);
    return wrong != 0;
}
