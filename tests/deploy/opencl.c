/* Calls an OpenCL bundle on its own context and queue. It knows "matmul --size=m=1:40 {m}x8:8x3". */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "bundle.h"

int clGetPlatformIDs(unsigned, void **, unsigned *);
int clGetDeviceIDs(void *, uint64_t, unsigned, void **, unsigned *);
void *clCreateContext(void *, unsigned, void **, void *, void *, int *);
void *clCreateCommandQueue(void *, void *, uint64_t, int *);
void *clCreateBuffer(void *, uint64_t, size_t, void *, int *);
int clEnqueueReadBuffer(void *, void *, unsigned, size_t, size_t, void *, unsigned, void *, void *);

#define EXPECT(holds) if (!(holds)) return printf("line %d: %s\n", __LINE__, bundle_message()), 1

int main(void) {
    enum { ROWS = 5, COPY_HOST_MEMORY = 32 };
    float src[ROWS][8], wei[8][3], dst[ROWS][3] = {{0}};
    for (int k = 0; k < 8; k++) {
        for (int i = 0; i < ROWS; i++) src[i][k] = i;
        for (int j = 0; j < 3; j++) wei[k][j] = k + j;
    }
    void *platform, *device;
    EXPECT(!clGetPlatformIDs(1, &platform, 0) && !clGetDeviceIDs(platform, 0xFFFFFFFF, 1, &device, 0));
    void *context = clCreateContext(0, 1, &device, 0, 0, 0);
    bundle_options options = {.stream = clCreateCommandQueue(context, device, 0, 0)};
    int64_t rows = ROWS;
    void *arguments[] = {clCreateBuffer(context, COPY_HOST_MEMORY, sizeof src, src, 0),
                         clCreateBuffer(context, COPY_HOST_MEMORY, sizeof wei, wei, 0),
                         clCreateBuffer(context, COPY_HOST_MEMORY, sizeof dst, dst, 0), &rows};
    const bundle_kernel *kernel;
    EXPECT(!bundle_find("matmul 5x8:8x3", 0, &kernel));
    EXPECT(!bundle_run(kernel, arguments, NULL, &options));
    EXPECT(!clEnqueueReadBuffer(options.stream, arguments[2], 1, 0, sizeof dst, dst, 0, 0, 0));
    for (int i = 0; i < ROWS; i++)
        for (int j = 0; j < 3; j++) EXPECT(dst[i][j] == i * (28 + 8 * j));

    EXPECT(bundle_run(kernel, arguments, NULL, NULL) && strstr(bundle_message(), "context"));
    rows++;
    EXPECT(bundle_run(kernel, arguments, NULL, &options) && strstr(bundle_message(), "too small"));
    return 0;
}
