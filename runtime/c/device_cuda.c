/* The little that a CUDA bundle asks of the driver beside launching kernels. A device address is
   held as a pointer. The driver is opened at the first need, so a bundle loads without one. */

enum { NOT_DEVICE_MEMORY = 1, NO_DEVICE = 100, DEVICE_ORDINAL = 9 }; /* as in cuda.h */

static struct {
    int (*cuInit)(unsigned flags);
    int (*cuPointerGetAttribute)(void *value, int attribute, const void *memory);
    int (*cuCtxGetDevice)(int *device);
    int (*cuDevicePrimaryCtxRetain)(void **context, int device);
    int (*cuCtxPushCurrent_v2)(void *context);
    int (*cuCtxPopCurrent_v2)(void **context);
    int (*cuCtxSynchronize)(void);
    int (*cuMemAlloc_v2)(void **memory, size_t bytes);
    int (*cuMemFree_v2)(void *memory);
    int (*cuMemcpy)(void *to, const void *from, size_t bytes);
    int (*cuMemsetD32Async)(void *memory, unsigned value, size_t count, void *stream);
    int (*cuMemcpyAsync)(void *to, const void *from, size_t bytes, void *stream);
    int (*cuStreamCreate)(void **stream, unsigned flags);
    int (*cuStreamSynchronize)(void *stream);
    int (*cuStreamDestroy_v2)(void *stream);
} cuda;
static int cuda_error = NO_DEVICE;

static void open_cuda(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FOUND(name) (cuda.name = dlsym(library, #name))
    if (library && FOUND(cuInit) && FOUND(cuPointerGetAttribute) && FOUND(cuCtxGetDevice) &&
        FOUND(cuDevicePrimaryCtxRetain) && FOUND(cuCtxPushCurrent_v2) &&
        FOUND(cuCtxPopCurrent_v2) && FOUND(cuCtxSynchronize) && FOUND(cuMemAlloc_v2) &&
        FOUND(cuMemFree_v2) && FOUND(cuMemcpy) && FOUND(cuMemsetD32Async) &&
        FOUND(cuMemcpyAsync) && FOUND(cuStreamCreate) && FOUND(cuStreamSynchronize) &&
        FOUND(cuStreamDestroy_v2))
        cuda_error = cuda.cuInit(0);
}

static bundle_status from_driver(int error) {
    if (!error) return BUNDLE_OK;
    return fail(BUNDLE_DEVICE_ERROR, "the CUDA driver gave error %d%s", error,
                error == NO_DEVICE ? ": this host has no usable GPU" : "");
}

/* Make current the GPU that holds `memory`; for NULL, this thread's or else the first. */
static int enter_device(const void *memory) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_cuda);
    int device = 0, error = cuda_error;
    void *context;
    if (!error && memory) error = cuda.cuPointerGetAttribute(&device, DEVICE_ORDINAL, memory);
    else if (!error && cuda.cuCtxGetDevice(&device)) device = 0;
    if (!error) error = cuda.cuDevicePrimaryCtxRetain(&context, device);
    return error ? error : cuda.cuCtxPushCurrent_v2(context);
}

static int leave_device(int error) {
    void *context;
    cuda.cuCtxPopCurrent_v2(&context);
    return error;
}

/* In the order of the stream, and in a way that a CUDA graph can capture. */
static bundle_status write_on_device(char *memory, size_t at, uint64_t word, void *stream) {
    int error = enter_device(memory += at);
    if (error) return from_driver(error);
    error = cuda.cuMemsetD32Async(memory, (uint32_t)word, 1, stream);
    if (!error) error = cuda.cuMemsetD32Async(memory + 4, word >> 32, 1, stream);
    return from_driver(leave_device(error));
}

/* From a GPU, once its work has ended, or from the host. */
static bundle_status read_anywhere(const char *memory, size_t at, uint64_t *word) {
    int error = enter_device(memory += at);
    if (error == NOT_DEVICE_MEMORY) return memcpy(word, memory, sizeof *word), BUNDLE_OK;
    if (error) return from_driver(error);
    if (!(error = cuda.cuCtxSynchronize())) error = cuda.cuMemcpy(word, memory, sizeof *word);
    return from_driver(leave_device(error));
}

static int device_allocate(void **memory, size_t bytes) { return cuda.cuMemAlloc_v2(memory, bytes); }

static void device_free(void *memory) { cuda.cuMemFree_v2(memory); }

static int device_copy(void *device, void *host, size_t bytes, int up, void *stream) {
    void *to = up ? device : host, *from = up ? host : device;
    return stream ? cuda.cuMemcpyAsync(to, from, bytes, stream) : cuda.cuMemcpy(to, from, bytes);
}

static int device_clear(void *memory, size_t words, void *stream) {
    return cuda.cuMemsetD32Async(memory, 0, words, stream);
}

static int device_wait(void *stream) {
    return stream ? cuda.cuStreamSynchronize(stream) : cuda.cuCtxSynchronize();
}

static int open_stream(void **stream) {
    enum { NON_BLOCKING = 1 };
    return cuda.cuStreamCreate(stream, NON_BLOCKING);
}

static void close_stream(void *stream) { cuda.cuStreamDestroy_v2(stream); }

static bundle_status launch_step(const tw_step *step, void **table, int tensors) {
    (void)tensors;
    step->routine.regions->function(table, NULL, NULL, 0, 1);
    return from_driver(*(int32_t *)table[step->slot_count - 1]);
}
