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
    pthread_once(&driver_once, open_driver);
    TRY(driver_status);
    TRY(driver.cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                     (CUdeviceptr)beside));
    if (device >= MAX_DEVICES) return CUDA_ERROR_INVALID_DEVICE;
    if (!contexts[device]) {
        CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        CUresult status = keep_scratch(bytes, device);
        driver.cuThreadExchangeStreamCaptureMode(&mode);
        TRY(status);
        TRY(driver.cuDevicePrimaryCtxRetain(&contexts[device], device));
    }
    TRY(driver.cuCtxPushCurrent(contexts[device]));
    space->context = contexts[device];
    return driver.cuMemAllocAsync(&space->memory, bytes, stream);
}

static void close_workspace(Workspace* space, CUstream stream) {
    if (space->memory) driver.cuMemFreeAsync(space->memory, stream);
    if (space->context) driver.cuCtxPopCurrent(&space->context);
}
