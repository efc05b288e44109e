/* An OpenCL bundle's device. Memory is a cl_mem and a stream is a cl_command_queue. Without one, the
   bundle uses its own, on the device that TILEWRIGHT_OPENCL_DEVICE names, or else the first GPU. */
#include "opencl.h"

static void *own_device, *own_context, *own_queue;
static int own_error;

static int is_named(void *platform, void *device, int index, const char *wanted) {
    enum { PLATFORM_NAME = 0x902, DEVICE_NAME = 0x102B };
    char own[256] = "", theirs[256] = "", name[sizeof own + sizeof theirs + 3];
    if (*wanted && !wanted[strspn(wanted, "0123456789")]) return index == atol(wanted);
    cl.GetDeviceInfo(device, DEVICE_NAME, sizeof own, own, NULL);
    cl.GetPlatformInfo(platform, PLATFORM_NAME, sizeof theirs, theirs, NULL);
    snprintf(name, sizeof name, "%s (%s)", own, theirs);
    return strcasestr(name, wanted) != NULL;
}

static void open_own_queue(void) {
    enum { MOST = 64, DEVICE_TYPE = 0x1000, GPU = 4 };
    const char *wanted = getenv("TILEWRIGHT_OPENCL_DEVICE") ?: "";
    void *platforms[MOST], *devices[MOST];
    unsigned platform_count = 0, count;
    int index = 0, best = 0;
    if (!open_opencl()) cl.GetPlatformIDs(MOST, platforms, &platform_count);
    for (unsigned p = 0; p < platform_count && p < MOST; p++) {
        if (cl.GetDeviceIDs(platforms[p], 0xFFFFFFFF, MOST, devices, &count)) continue;
        for (unsigned d = 0; d < count && d < MOST; d++, index++) {
            int rank = cl_word(cl.GetDeviceInfo, devices[d], DEVICE_TYPE) & GPU ? 2 : 1;
            if (rank > best && is_named(platforms[p], devices[d], index, wanted) &&
                cl_runs(devices[d], DPAS_LANES))
                own_device = devices[d], best = rank;
        }
    }
    own_error = own_device ? 0 : index ? CL_NO_DEVICE : CL_NO_PLATFORM;
    if (!own_error) own_context = cl.CreateContext(NULL, 1, &own_device, NULL, NULL, &own_error);
    if (!own_error) own_queue = cl.CreateCommandQueue(own_context, own_device, 0, &own_error);
}

static bundle_status from_driver(int error) {
    if (error == CL_NO_PLATFORM)
        return fail(BUNDLE_DEVICE_ERROR, "this host has no OpenCL loader, or no platform with a "
                    "device; install your GPU's OpenCL driver, or PoCL to run on the CPU");
    if (error == CL_NO_DEVICE)
        return fail(BUNDLE_DEVICE_ERROR, "no OpenCL device both suits the bundle's target and "
                    "matches TILEWRIGHT_OPENCL_DEVICE, which is a device's index or part of its name");
    return error ? fail(BUNDLE_DEVICE_ERROR, "the OpenCL driver gave error %d", error) : BUNDLE_OK;
}

static int enter_device(const void *memory) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)memory;
    pthread_once(&once, open_own_queue);
    return own_error;
}

static int leave_device(int error) { return error; }

static bundle_status write_on_device(void *memory, size_t at, uint64_t word, void *stream) {
    return from_driver(open_opencl() ?: cl.EnqueueFillBuffer(stream ?: own_queue, memory, &word,
                                                             sizeof word, at, sizeof word, 0, 0, 0));
}

/* Nothing tells a cl_mem from a pointer, so it is the host's memory. */
static bundle_status read_anywhere(const char *memory, size_t at, uint64_t *word) {
    return memcpy(word, memory + at, sizeof *word), BUNDLE_OK;
}

static int device_allocate(void **memory, size_t bytes) {
    int error;
    return *memory = cl.CreateBuffer(own_context, CL_READ_WRITE, bytes, NULL, &error), error;
}

static void device_free(void *memory) { cl.ReleaseMemObject(memory); }

static int device_copy(void *device, void *host, size_t bytes, int up, void *stream) {
    tw_cl_transfer *transfer = up ? cl.EnqueueWriteBuffer : cl.EnqueueReadBuffer;
    return transfer(stream ?: own_queue, device, !stream, 0, bytes, host, 0, NULL, NULL);
}

static int device_clear(void *memory, size_t words, void *stream) {
    return cl.EnqueueFillBuffer(stream, memory, &(uint32_t){0}, 4, 0, 4 * words, 0, NULL, NULL);
}

static int device_wait(void *stream) { return cl.Finish(stream ?: own_queue); }

static int open_stream(void **stream) {
    int error;
    return *stream = cl.CreateCommandQueue(own_context, own_device, 0, &error), error;
}

static void close_stream(void *stream) { cl.ReleaseCommandQueue(stream); }

/* Each thread keeps scratch memory for the queue that it used last, and holds on to that queue. */
static pthread_key_t stream_key;

static void clear_stream(tw_stream *stream) {
    for (int i = 0; i < SCRATCH_LEVELS; i++)
        if (stream->scratch[i]) cl.ReleaseMemObject(stream->scratch[i]);
    if (stream->queue) cl.ReleaseCommandQueue(stream->queue);
    memset(stream, 0, sizeof *stream);
}

static void free_stream(void *stream) { clear_stream(stream), free(stream); }

static void make_stream_key(void) { pthread_key_create(&stream_key, free_stream); }

static bundle_status launch_step(const tw_step *step, void **table, int tensors) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_stream_key);
    int count = step->slot_count - 2, error = table[count] ? open_opencl() : enter_device(NULL);
    if (error) return from_driver(error);
    void *queue = table[count] ?: own_queue, *buffers[MOST_ARGUMENTS];
    tw_stream *stream = pthread_getspecific(stream_key);
    if (!stream) pthread_setspecific(stream_key, stream = calloc(1, sizeof *stream));
    if (!stream) return fail(BUNDLE_NO_MEMORY, "no memory for a stream");
    if (stream->queue != queue) {
        clear_stream(stream);
        if ((error = cl.RetainCommandQueue(queue))) return from_driver(error);
        stream->queue = queue;
    }
    for (int i = 0; i < count; i++) {
        if (step->slots[i] >= tensors) continue; /* It points to a size. */
        buffers[i] = table[i];
        table[i] = (void *)((uint64_t)(1 + SCRATCH_LEVELS + i) << OFFSET_BITS);
    }
    stream->buffers = buffers, table[count] = stream;
    strcpy(stream->message, "the call is too large");
    step->routine.regions->function(table, NULL, NULL, 0, 1);
    return *(int32_t *)table[count + 1] ? fail(BUNDLE_DEVICE_ERROR, "%s", stream->message) : BUNDLE_OK;
}
