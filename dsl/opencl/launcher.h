/* Builds a routine's OpenCL C for each context and device that it meets, and launches its grids.
 * A kernel's host object is this file followed by its tables (see launcher.py). */

#include <stdlib.h>

#include "../gpu/launcher.h"
#include "opencl.h"

typedef struct {
    const char *source, *options;
    int dpas_lanes;
    int alignment; /* of the arguments that are `aligned` */
} Image;

typedef struct {
    const char* name;
    int64_t blocks;
    size_t threads;
    int address_count, scalar_count;
    const Address* addresses; /* each is two parameters: a buffer, and an offset into it */
    const Scalar* scalars;
    const char* scalar_bytes;
} Grid;

typedef struct Program {
    struct Program *next, *next_built;
    void *context, *device, *program;
    void* kernels[]; /* NULL ends them */
} Program;

typedef struct {
    Image image;
    int argument_count, grid_count;
    const Argument* arguments;
    Grid* grids;
    int64_t scratch_bytes;
    Program* programs;
} Routine;

enum { LEVEL_ALIGNMENT = 256 };

#define FAIL(error, ...) (snprintf(stream->message, sizeof stream->message, __VA_ARGS__), error)
#define TRY(doing, call)                                                                     \
    do {                                                                                     \
        int failure = (call);                                                                \
        if (failure) return FAIL(failure, doing " failed with OpenCL error %d", failure);    \
    } while (0)

static pthread_mutex_t launching = PTHREAD_MUTEX_INITIALIZER; /* a kernel holds its arguments */

static void* buffer_of(const tw_stream* stream, uint64_t address) {
    uint64_t slot = address >> OFFSET_BITS;
    if (slot > SCRATCH_LEVELS) return stream->buffers[slot - 1 - SCRATCH_LEVELS];
    return slot ? stream->scratch[slot - 1] : NULL;
}

static uint64_t offset_of(uint64_t address) { return address & ((UINT64_C(1) << OFFSET_BITS) - 1); }

static void* context_of(const tw_stream* stream) {
    return (void*)cl_word(cl.GetCommandQueueInfo, stream->queue, CL_QUEUE_CONTEXT);
}

/* Takes the next level of scratch memory, until the caller lowers `depth` again. */
static int take_scratch(tw_stream* stream, int64_t bytes, uint64_t* address) {
    size_t level = stream->depth++;
    int error = 0;
    if (level >= SCRATCH_LEVELS) return FAIL(CL_NO_HOST_MEMORY, "kernels are nested too deeply");
    *address = (uint64_t)(level + 1) << OFFSET_BITS;
    if (bytes <= (int64_t)stream->capacity[level]) return 0;
    TRY("opening the loader", open_opencl());
    if (stream->scratch[level]) cl.ReleaseMemObject(stream->scratch[level]);
    stream->scratch[level] = cl.CreateBuffer(context_of(stream), CL_READ_WRITE, bytes, NULL, &error);
    stream->capacity[level] = error ? 0 : bytes;
    if (!error) return 0;
    return FAIL(error, "no buffer of %lld bytes for scratch: OpenCL error %d", (long long)bytes, error);
}

static void unload(void* built) {
    for (Program *each = built, *next; each; each = next) {
        for (void** kernel = each->kernels; *kernel; kernel++) cl.ReleaseKernel(*kernel);
        if (each->program) cl.ReleaseProgram(each->program);
        next = each->next_built;
        free(each);
    }
}

static int build(const Routine* routine, Program* made, tw_stream* stream) {
    enum { SINGLE_FP_CONFIG = 0x101B, ROUNDS_CORRECTLY = 1 << 7, BUILD_LOG = 0x1183 };
    const Image* image = &routine->image;
    if (!cl_runs(made->device, image->dpas_lanes))
        return FAIL(CL_INVALID_DEVICE, "the kernel needs Intel's matrix units, with sub-groups of %d",
                    image->dpas_lanes);
    char options[256];
    int error, exact = cl_word(cl.GetDeviceInfo, made->device, SINGLE_FP_CONFIG) & ROUNDS_CORRECTLY;
    snprintf(options, sizeof options, "-w %s %s", image->options,
             exact ? "-cl-fp32-correctly-rounded-divide-sqrt" : "");
    made->program = cl.CreateProgramWithSource(made->context, 1, &image->source, NULL, &error);
    TRY("creating the program", error);
    if ((error = cl.BuildProgram(made->program, 1, &made->device, options, NULL, NULL))) {
        size_t bytes = 0;
        cl.GetProgramBuildInfo(made->program, made->device, BUILD_LOG, 0, NULL, &bytes);
        char* log = calloc(bytes + 1, 1);
        if (log) cl.GetProgramBuildInfo(made->program, made->device, BUILD_LOG, bytes, log, NULL);
        error = FAIL(error, "the driver cannot build the kernel (OpenCL error %d): %.1900s", error,
                     log ? log : "");
        return free(log), error;
    }
    for (int i = 0; i < routine->grid_count; i++) {
        made->kernels[i] = cl.CreateKernel(made->program, routine->grids[i].name, &error);
        TRY("creating a kernel", error);
    }
    return 0;
}

static int load(Routine* routine, tw_stream* stream, Program** found) {
    void* context = context_of(stream);
    void* device = (void*)cl_word(cl.GetCommandQueueInfo, stream->queue, CL_QUEUE_DEVICE);
    if (!context) return FAIL(CL_INVALID_QUEUE, "the stream is no OpenCL command queue");
    if (cl_word(cl.GetCommandQueueInfo, stream->queue, CL_QUEUE_PROPERTIES) & CL_OUT_OF_ORDER)
        return FAIL(CL_INVALID_QUEUE, "the command queue is out of order; use one that is in order");
    for (*found = routine->programs; *found; *found = (*found)->next)
        if ((*found)->context == context && (*found)->device == device) return 0;
    Program* made = calloc(1, sizeof(Program) + (routine->grid_count + 1) * sizeof(void*));
    if (!made) return FAIL(CL_NO_HOST_MEMORY, "no memory for a program");
    made->context = context, made->device = device;
    int error = build(routine, made, stream);
    if (error) return unload(made), error;
    made->next = routine->programs, made->next_built = stream->built;
    stream->built = routine->programs = *found = made;
    stream->unload = unload;
    return 0;
}

static int launch(void* kernel, const Grid* grid, const uint64_t* bases, tw_stream* stream) {
    if (grid->blocks <= 0) return 0;
    if (grid->blocks > INT32_MAX) return FAIL(TOO_LARGE, "a launch has 2^31 blocks or more");
    unsigned index = 0;
    for (const Address* at = grid->addresses; index < 2 * grid->address_count; at++) {
        void* buffer = buffer_of(stream, bases[at->argument]);
        uint64_t offset = offset_of(bases[at->argument]) + at->offset;
        TRY("passing a buffer", cl.SetKernelArg(kernel, index++, sizeof buffer, &buffer));
        TRY("passing an offset", cl.SetKernelArg(kernel, index++, sizeof offset, &offset));
    }
    for (int i = 0; i < grid->scalar_count; i++) {
        int64_t value = value_of(grid->scalars[i]);
        TRY("passing a size", cl.SetKernelArg(kernel, index++, grid->scalar_bytes[i], &value));
    }
    size_t items = grid->blocks * grid->threads;
    TRY("launching a kernel", cl.EnqueueNDRangeKernel(stream->queue, kernel, 1, NULL, &items,
                                                      &grid->threads, 0, NULL, NULL));
    return 0;
}

static int copy(uint64_t to, uint64_t from, size_t bytes, tw_stream* stream) {
    TRY("copying an unaligned argument",
        cl.EnqueueCopyBuffer(stream->queue, buffer_of(stream, from), buffer_of(stream, to),
                             offset_of(from), offset_of(to), bytes, 0, NULL, NULL));
    return 0;
}

/* Checks the arguments, points `bases` at scratch memory and at copies of those that are unaligned,
 * and launches the grids. */
static int enqueue(const Program* program, const Routine* routine, const uint64_t* given,
                   tw_stream* stream) {
    const Argument* arguments = routine->arguments;
    int count = routine->argument_count, error;
    uint64_t bases[count + 1];
    int64_t total = MOST(routine->scratch_bytes, 0), copy_at[count + 1];
    for (int i = 0; i < count; i++) {
        void* buffer = buffer_of(stream, bases[i] = given[i]);
        int64_t bytes = arguments[i].bytes;
        copy_at[i] = -1;
        if (bytes <= 0) continue;
        if ((void*)cl_word(cl.GetMemObjectInfo, buffer, CL_MEM_CONTEXT) != program->context)
            return FAIL(CL_INVALID_BUFFER, "an argument is no buffer of the command queue's context");
        if (cl_word(cl.GetMemObjectInfo, buffer, CL_MEM_SIZE) < offset_of(given[i]) + bytes)
            return FAIL(CL_INVALID_BUFFER, "a buffer is too small for a tensor of %lld bytes",
                        (long long)bytes);
        uint64_t start = cl_word(cl.GetMemObjectInfo, buffer, CL_MEM_HOST_PTR) + offset_of(given[i]);
        if (!arguments[i].aligned || start % routine->image.alignment == 0) continue;
        copy_at[i] = total;
        total += (bytes + LEVEL_ALIGNMENT - 1) / LEVEL_ALIGNMENT * LEVEL_ALIGNMENT;
    }
    error = take_scratch(stream, total, &bases[count]);
    for (int i = 0; i < count && !error; i++)
        if (copy_at[i] >= 0)
            error = copy(bases[i] = bases[count] + copy_at[i], given[i], arguments[i].bytes, stream);
    for (int i = 0; i < routine->grid_count && !error; i++)
        error = launch(program->kernels[i], &routine->grids[i], bases, stream);
    for (int i = 0; i < count && !error; i++)
        if (arguments[i].written && copy_at[i] >= 0)
            error = copy(given[i], bases[i], arguments[i].bytes, stream);
    stream->depth--;
    return error;
}

/* Runs what is `loaded` with the numbers of `routine`, a table like it for one call's sizes. */
static int run_as(Routine* loaded, const Routine* routine, void* const* arguments,
                  tw_stream* stream) {
    int is_empty = 1;
    for (int i = 0; i < routine->grid_count; i++) is_empty &= routine->grids[i].blocks <= 0;
    if (is_empty) return 0;
    TRY("opening the loader", open_opencl());
    Program* program;
    pthread_mutex_lock(&launching);
    int error = load(loaded, stream, &program);
    if (!error) error = enqueue(program, routine, (const uint64_t*)arguments, stream);
    pthread_mutex_unlock(&launching);
    return error;
}

/* `arguments` holds the routine's addresses, then the stream. */
static int run(Routine* routine, void* const* arguments) {
    return run_as(routine, routine, arguments, arguments[routine->argument_count]);
}
