/* A CUDA driver whose memory is the host's, at addresses that the host cannot read. The test adds
   the other functions, which do nothing: so no grid ever runs. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE ((uintptr_t)1 << 62)

static void *on_host(uintptr_t address) { return (void *)(address & ~DEVICE); }

int cuMemAlloc_v2(uintptr_t *address, size_t bytes) {
    *address = (uintptr_t)aligned_alloc(256, (bytes + 255) / 256 * 256) | DEVICE;
    return 0;
}

int cuMemcpy(uintptr_t to, uintptr_t from, size_t bytes) {
    memcpy(on_host(to), on_host(from), bytes);
    return 0;
}

int cuMemsetD32Async(uintptr_t to, unsigned value, size_t count, void *stream) {
    while (count--) ((unsigned *)on_host(to))[count] = value;
    return 0;
}

int cuPointerGetAttribute(int *device, int attribute, uintptr_t address) {
    *device = 0;
    return !(address & DEVICE);
}
