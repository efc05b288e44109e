/* Launches the grids of one cubin through the CUDA driver, which is opened at the first call.
 * A kernel's host object is this file followed by its tables (see launcher.py). */

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>

#include "../gpu/launcher.h"

enum { MAX_DEVICES = 64 };

typedef struct {
    Address address;
    CUtensorMapDataType type;
    CUtensorMapSwizzle swizzle;
    cuuint32_t rank;
    cuuint64_t sizes[5], strides[4];
    cuuint32_t box[5], steps[5];
    int windowed, lower[3], upper[3]; /* im2col: the box is channels by pixels */
} Map;

typedef struct {
    const char* name;
    int64_t blocks;
    unsigned threads, cluster, shared_bytes;
    int persistent; /* takes any number of clusters, and gets no more than fit at once */
    int overlaps;   /* may start before the grid ahead of it ends, and waits by itself */
    int address_count, map_count;
    const Address* addresses;
    const Map* maps;
    int scalar_count;
    const Scalar* scalars;
    struct {
        CUfunction function;
        int64_t most_blocks;
    } on[MAX_DEVICES];
} Grid;

typedef struct {
    const void* cubin;
    int argument_count, grid_count;
    const Argument* arguments;
    Grid* grids;
    int64_t scratch_bytes;
    CUcontext contexts[MAX_DEVICES]; /* set once the routine is loaded there */
} Routine;

#define DRIVER_FUNCTIONS(X)                                                                     \
    X(cuInit) X(cuPointerGetAttribute) X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent)          \
    X(cuCtxPopCurrent) X(cuThreadExchangeStreamCaptureMode) X(cuModuleLoadData)                 \
    X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuOccupancyMaxActiveClusters)                \
    X(cuDeviceGetDefaultMemPool) X(cuMemPoolGetAttribute) X(cuMemPoolSetAttribute)              \
    X(cuMemAllocAsync) X(cuMemFreeAsync) X(cuMemcpyDtoDAsync) X(cuTensorMapEncodeTiled)         \
    X(cuTensorMapEncodeIm2col) X(cuLaunchKernelEx) X(cuStreamIsCapturing) X(cuCtxGetDevice)

/* cuda.h renames functions to their current versions, so names are expanded before quoting. */
#define QUOTE(name) #name
#define DECLARE(name) __typeof__(name)* name;
#define LOOK_UP(name) \
    if (!(driver.name = dlsym(library, QUOTE(name)))) return;
#define TRY(call)                    \
    do {                             \
        CUresult failure = (call);   \
        if (failure) return failure; \
    } while (0)

static struct {
    DRIVER_FUNCTIONS(DECLARE)
} driver;
static CUresult driver_status = CUDA_ERROR_NO_DEVICE;
static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

static void open_driver(void) {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return;
    driver_status = CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER;
    DRIVER_FUNCTIONS(LOOK_UP)
    driver_status = driver.cuInit(0);
}

static CUlaunchConfig configure(const Grid* grid, unsigned blocks, CUlaunchAttribute* attributes) {
    CUlaunchConfig config = {blocks, 1, 1, grid->threads, 1, 1, grid->shared_bytes, 0, attributes};
    /* A few large clusters run up to a third slower if they start early, when they must take
     * whichever multiprocessors come free first. On an idle GPU they can spread out. */
    int needs_idle_gpu = !grid->persistent && grid->cluster > 4 && blocks <= 80;
    if (grid->overlaps && !needs_idle_gpu)
        attributes[config.numAttrs++] = (CUlaunchAttribute){
            .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            .value.programmaticStreamSerializationAllowed = 1};
    attributes[config.numAttrs] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {grid->cluster, 1, 1}};
    config.numAttrs += grid->cluster > 1;
    return config;
}

static CUresult load_grid(Grid* grid, CUmodule module, int device) {
    CUfunction function;
    TRY(driver.cuModuleGetFunction(&function, module, grid->name));
    TRY(driver.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  grid->shared_bytes));
    int64_t most_blocks = INT64_MAX;
    if (grid->persistent) {
        CUlaunchAttribute attributes[2];
        CUlaunchConfig config = configure(grid, grid->cluster << 10, attributes);
        config.numAttrs += grid->cluster == 1; /* the query needs a cluster size, even of 1 */
        int clusters;
        TRY(driver.cuOccupancyMaxActiveClusters(&clusters, function, &config));
        most_blocks = clusters * grid->cluster;
    }
    grid->on[device].function = function;
    grid->on[device].most_blocks = most_blocks;
    return CUDA_SUCCESS;
}

/* The default pool gives its memory up at each synchronization, unless told to keep some. */
static CUresult keep_scratch(size_t bytes, int device) {
    CUmemoryPool pool;
    cuuint64_t kept, wanted = bytes + (32 << 20);
    TRY(driver.cuDeviceGetDefaultMemPool(&pool, device));
    TRY(driver.cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept));
    if (kept >= wanted) return CUDA_SUCCESS;
    return driver.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &wanted);
}

static CUresult take_scratch(CUdeviceptr* memory, size_t bytes, int device, CUstream stream) {
    static _Atomic size_t most[MAX_DEVICES];
    TRY(driver.cuMemAllocAsync(memory, bytes, stream));
    if (bytes <= most[device]) return CUDA_SUCCESS;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult status = keep_scratch(most[device] = bytes, device);
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    return status;
}

static CUresult load_grids(Routine* routine, int device) {
    CUmodule module; /* never unloaded: a captured graph may outlive its kernel */
    TRY(driver.cuModuleLoadData(&module, routine->cubin));
    for (int i = 0; i < routine->grid_count; i++) TRY(load_grid(&routine->grids[i], module, device));
    return CUDA_SUCCESS;
}

static CUresult load(Routine* routine, int device) {
    if (routine->contexts[device]) return CUDA_SUCCESS;
    CUcontext context;
    TRY(driver.cuDevicePrimaryCtxRetain(&context, device));
    TRY(driver.cuCtxPushCurrent(context));
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED; /* a first call may be captured */
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult status = load_grids(routine, device);
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (!status) routine->contexts[device] = context;
    driver.cuCtxPopCurrent(&context);
    return status;
}

static CUresult encode(CUtensorMap* encoded, const Map* map, const CUdeviceptr* bases) {
    void* address = (void*)(bases[map->address.argument] + map->address.offset);
    for (int i = 0; i < map->rank; i++) {
        if (map->sizes[i] > INT32_MAX) return TOO_LARGE;
        if (!map->sizes[i]) return *encoded = (CUtensorMap){0}, CUDA_SUCCESS; /* is never used */
    }
    if (map->windowed)
        return driver.cuTensorMapEncodeIm2col(
            encoded, map->type, map->rank, address, map->sizes, map->strides, map->lower,
            map->upper, map->box[0], map->box[1], map->steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
            map->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return driver.cuTensorMapEncodeTiled(
        encoded, map->type, map->rank, address, map->sizes, map->strides, map->box, map->steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, map->swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static CUresult launch(const Grid* loaded, const Grid* grid, const CUdeviceptr* bases, int device,
                       CUstream stream) {
    int64_t blocks = loaded->on[device].most_blocks, scalars[grid->scalar_count + 1];
    if (grid->blocks < blocks) blocks = grid->blocks;
    if (blocks <= 0) return CUDA_SUCCESS;
    if (blocks > INT32_MAX) return TOO_LARGE;
    CUdeviceptr addresses[grid->address_count + 1]; /* an array may not be empty */
    _Alignas(128) CUtensorMap maps[grid->map_count + 1];
    void* parameters[grid->address_count + grid->map_count + grid->scalar_count + 1];
    for (int i = 0; i < grid->address_count; i++) {
        addresses[i] = bases[grid->addresses[i].argument] + grid->addresses[i].offset;
        parameters[i] = &addresses[i];
    }
    for (int i = 0; i < grid->map_count; i++) {
        TRY(encode(&maps[i], &grid->maps[i], bases));
        parameters[grid->address_count + i] = &maps[i];
    }
    for (int i = 0; i < grid->scalar_count; i++) {
        scalars[i] = value_of(grid->scalars[i]); /* a parameter of 32 bits takes the first half */
        parameters[grid->address_count + grid->map_count + i] = &scalars[i];
    }
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = configure(grid, blocks, attributes);
    config.hStream = stream;
    return driver.cuLaunchKernelEx(&config, loaded->on[device].function, parameters, 0);
}

/* Points `bases` at scratch memory and at copies of unaligned arguments, and launches the grids. */
static CUresult enqueue(const Routine* loaded, const Routine* routine, const CUdeviceptr* given,
                        CUdeviceptr* bases, int device, CUstream stream) {
    const Argument* arguments = routine->arguments;
    int count = routine->argument_count;
    for (int i = 0; i < count; i++) {
        if (arguments[i].aligned && arguments[i].bytes > 0 && given[i] % VECTOR_BYTES) {
            TRY(driver.cuMemAllocAsync(&bases[i], arguments[i].bytes, stream));
            TRY(driver.cuMemcpyDtoDAsync(bases[i], given[i], arguments[i].bytes, stream));
        }
    }
    if (routine->scratch_bytes > 0)
        TRY(take_scratch(&bases[count], routine->scratch_bytes, device, stream));
    for (int i = 0; i < routine->grid_count; i++)
        TRY(launch(&loaded->grids[i], &routine->grids[i], bases, device, stream));
    for (int i = 0; i < count; i++)
        if (arguments[i].written && bases[i] != given[i])
            TRY(driver.cuMemcpyDtoDAsync(given[i], bases[i], arguments[i].bytes, stream));
    return CUDA_SUCCESS;
}

/* Memory that a graph allocates is on no device until the graph runs. While one is being captured,
 * such memory belongs to the current context. So does an empty tensor, which has no address. */
static CUresult find_device(CUdeviceptr memory, CUstream stream, int* device) {
    pthread_once(&driver_once, open_driver);
    TRY(driver_status);
    CUresult unknown =
        driver.cuPointerGetAttribute(device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory);
    if (unknown) {
        CUstreamCaptureStatus capture;
        if (memory && (driver.cuStreamIsCapturing(stream, &capture) || !capture)) return unknown;
        TRY(driver.cuCtxGetDevice(device));
    }
    return *device < MAX_DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* The first output that has any memory tells the device. */
static int first_output(const Routine* routine) {
    for (int i = 0; i < routine->argument_count; i++)
        if (routine->arguments[i].written && routine->arguments[i].bytes > 0) return i;
    return 0;
}

/* Runs what is `loaded` with the numbers of `routine`, a table like it for one call's sizes. */
static CUresult run_as(Routine* loaded, const Routine* routine, void* const* arguments,
                       CUstream stream) {
    int count = routine->argument_count, device, is_empty = 1;
    for (int i = 0; i < routine->grid_count; i++) is_empty &= routine->grids[i].blocks <= 0;
    if (is_empty) return CUDA_SUCCESS;
    CUdeviceptr given[count + 1], bases[count + 1]; /* the last is scratch memory */
    for (int i = 0; i <= count; i++) bases[i] = given[i] = i < count ? (CUdeviceptr)arguments[i] : 0;

    TRY(find_device(given[first_output(routine)], stream, &device));
    pthread_mutex_lock(&loading);
    CUresult status = load(loaded, device);
    pthread_mutex_unlock(&loading);
    TRY(status);

    CUcontext context = loaded->contexts[device];
    TRY(driver.cuCtxPushCurrent(context));
    status = enqueue(loaded, routine, given, bases, device, stream);
    for (int i = 0; i <= count; i++)
        if (bases[i] && bases[i] != given[i]) driver.cuMemFreeAsync(bases[i], stream);
    driver.cuCtxPopCurrent(&context);
    return status;
}

/* `arguments` holds the routine's device pointers, then the stream. */
static CUresult run(Routine* routine, void* const* arguments) {
    return run_as(routine, routine, arguments, arguments[routine->argument_count]);
}
