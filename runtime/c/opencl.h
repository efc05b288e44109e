/* The part of OpenCL 1.2 that launchers and bundles call, through a loader that is opened at the
   first need, and what they pass to each other. runtime/opencl_memory.py is the same for Python. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* A routine takes addresses, so that a composite can add offsets to them. The top 16 bits name a
   buffer: 0 is none, then come the levels of scratch memory, and then the caller's `buffers`. */
enum { SCRATCH_LEVELS = 8, OFFSET_BITS = 48 };

/* A routine's stream. It serves one thread at a time. Its queue is in order, so each call can reuse
   the scratch memory of the last. */
typedef struct {
    void *queue;
    void *const *buffers;
    void *scratch[SCRATCH_LEVELS];
    size_t capacity[SCRATCH_LEVELS], depth;
    void *built; /* the programs that calls have built, for `unload` once their code is unused */
    void (*unload)(void *built);
    char message[2048]; /* why a call failed */
} tw_stream;

typedef int tw_cl_info(void *object, unsigned key, size_t size, void *value, size_t *needed);
typedef int tw_cl_transfer(void *queue, void *buffer, unsigned blocks, size_t offset, size_t bytes,
                           void *host, unsigned waits, void *events, void *event);

static struct {
    int (*GetPlatformIDs)(unsigned most, void **platforms, unsigned *count);
    int (*GetDeviceIDs)(void *platform, uint64_t type, unsigned most, void **found, unsigned *count);
    tw_cl_info *GetPlatformInfo, *GetDeviceInfo, *GetCommandQueueInfo, *GetMemObjectInfo;
    void *(*CreateContext)(void *properties, unsigned count, void **devices, void *notify,
                           void *data, int *error);
    void *(*CreateCommandQueue)(void *context, void *device, uint64_t properties, int *error);
    void *(*CreateBuffer)(void *context, uint64_t flags, size_t bytes, void *host, int *error);
    void *(*CreateProgramWithSource)(void *context, unsigned count, const char *const *sources,
                                     const size_t *lengths, int *error);
    int (*BuildProgram)(void *program, unsigned count, void **devices, const char *options,
                        void *notify, void *data);
    int (*GetProgramBuildInfo)(void *program, void *device, unsigned key, size_t size, void *value,
                               size_t *needed);
    void *(*CreateKernel)(void *program, const char *name, int *error);
    int (*SetKernelArg)(void *kernel, unsigned index, size_t size, const void *value);
    int (*EnqueueNDRangeKernel)(void *queue, void *kernel, unsigned rank, const size_t *offset,
                                const size_t *global, const size_t *local, unsigned waits,
                                void *events, void *event);
    tw_cl_transfer *EnqueueReadBuffer, *EnqueueWriteBuffer;
    int (*EnqueueCopyBuffer)(void *queue, void *from, void *to, size_t from_offset, size_t to_offset,
                             size_t bytes, unsigned waits, void *events, void *event);
    int (*EnqueueFillBuffer)(void *queue, void *buffer, const void *pattern, size_t pattern_bytes,
                             size_t offset, size_t bytes, unsigned waits, void *events, void *event);
    int (*Finish)(void *), (*RetainCommandQueue)(void *), (*ReleaseCommandQueue)(void *),
        (*ReleaseMemObject)(void *), (*ReleaseProgram)(void *), (*ReleaseKernel)(void *);
} cl;

enum { /* as in cl.h */
    CL_NO_PLATFORM = -1001, CL_NO_DEVICE = -1, CL_NO_HOST_MEMORY = -6, CL_INVALID_DEVICE = -33,
    CL_INVALID_QUEUE = -36, CL_INVALID_BUFFER = -38, CL_READ_WRITE = 1, CL_OUT_OF_ORDER = 1,
    CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091, CL_QUEUE_PROPERTIES = 0x1093,
    CL_MEM_SIZE = 0x1102, CL_MEM_HOST_PTR = 0x1103, CL_MEM_CONTEXT = 0x1106,
    CL_DEVICE_EXTENSIONS = 0x1030, CL_DEVICE_SUB_GROUP_SIZES_INTEL = 0x4108
};

static int cl_error = CL_NO_PLATFORM;

static void open_opencl_once(void) {
    void *library = dlopen("libOpenCL.so.1", RTLD_NOW);
#define CL_FOUND(name) (cl.name = dlsym(library, "cl" #name))
    if (library && CL_FOUND(GetPlatformIDs) && CL_FOUND(GetDeviceIDs) && CL_FOUND(GetPlatformInfo) &&
        CL_FOUND(GetDeviceInfo) && CL_FOUND(GetCommandQueueInfo) && CL_FOUND(GetMemObjectInfo) &&
        CL_FOUND(CreateContext) && CL_FOUND(CreateCommandQueue) && CL_FOUND(CreateBuffer) &&
        CL_FOUND(CreateProgramWithSource) && CL_FOUND(BuildProgram) &&
        CL_FOUND(GetProgramBuildInfo) && CL_FOUND(CreateKernel) && CL_FOUND(SetKernelArg) &&
        CL_FOUND(EnqueueNDRangeKernel) && CL_FOUND(EnqueueReadBuffer) &&
        CL_FOUND(EnqueueWriteBuffer) && CL_FOUND(EnqueueCopyBuffer) &&
        CL_FOUND(EnqueueFillBuffer) && CL_FOUND(Finish) && CL_FOUND(RetainCommandQueue) &&
        CL_FOUND(ReleaseCommandQueue) && CL_FOUND(ReleaseMemObject) && CL_FOUND(ReleaseProgram) &&
        CL_FOUND(ReleaseKernel))
        cl_error = 0;
}

static int open_opencl(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_opencl_once);
    return cl_error;
}

/* A property of one word or less, or 0 if there is none. */
static uintptr_t cl_word(tw_cl_info *get, void *object, unsigned key) {
    uintptr_t value = 0;
    return get(object, key, sizeof value, &value, NULL) ? 0 : value;
}

/* Whether a device runs code for Intel's matrix units in sub-groups of so many lanes, or for 0, code
   that needs none. The units take the least size that the device has. */
static int cl_runs(void *device, size_t dpas_lanes) {
    char extensions[1 << 14] = "";
    size_t sizes[8], bytes = 0, least = SIZE_MAX;
    if (!dpas_lanes) return 1;
    cl.GetDeviceInfo(device, CL_DEVICE_EXTENSIONS, sizeof extensions, extensions, NULL);
    if (!strstr(extensions, "cl_intel_subgroup_matrix_multiply_accumulate")) return 0;
    cl.GetDeviceInfo(device, CL_DEVICE_SUB_GROUP_SIZES_INTEL, sizeof sizes, sizes, &bytes);
    for (size_t i = 0; i < bytes / sizeof *sizes && i < 8; i++)
        if (sizes[i] < least) least = sizes[i];
    return least == dpas_lanes;
}
