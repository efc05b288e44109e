/* Device memory for the tensors between a chain's routines, taken and given back in stream order. */
#include "launcher.h"

typedef struct {
    CUdeviceptr memory;
    CUcontext context; /* current from opening to closing */
} Workspace;

static CUresult open_workspace(Workspace* space, int64_t bytes, void* beside, CUstream stream) {
    static CUcontext contexts[MAX_DEVICES];
    int device;
    if (bytes <= 0) return CUDA_SUCCESS;
    TRY(find_device((CUdeviceptr)beside, stream, &device));
    if (!contexts[device]) {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        CUresult status = driver.cuDevicePrimaryCtxRetain(&contexts[device], device);
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        TRY(status);
    }
    TRY(driver.cuCtxPushCurrent(contexts[device]));
    space->context = contexts[device];
    return take_scratch(&space->memory, bytes, device, stream);
}

static void close_workspace(Workspace* space, CUstream stream) {
    if (space->memory) driver.cuMemFreeAsync(space->memory, stream);
    if (space->context) driver.cuCtxPopCurrent(&space->context);
}
