/* Device memory for the tensors between a chain's routines, taken and given back in stream order. */
#include "launcher.h"

typedef struct {
    CUdeviceptr memory;
    CUcontext context; /* current from opening to closing */
} Workspace;

static CUresult open_workspace(Workspace* space, size_t bytes, void* beside, CUstream stream) {
    static CUcontext contexts[MAX_DEVICES];
    int device;
    if (!bytes) return CUDA_SUCCESS;
    TRY(find_device((CUdeviceptr)beside, stream, &device));
    if (!contexts[device]) {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        CUresult status = keep_scratch(bytes, device);
        if (!status) status = driver.cuDevicePrimaryCtxRetain(&contexts[device], device);
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        TRY(status);
    }
    TRY(driver.cuCtxPushCurrent(contexts[device]));
    space->context = contexts[device];
    return driver.cuMemAllocAsync(&space->memory, bytes, stream);
}

static void close_workspace(Workspace* space, CUstream stream) {
    if (space->memory) driver.cuMemFreeAsync(space->memory, stream);
    if (space->context) driver.cuCtxPopCurrent(&space->context);
}
