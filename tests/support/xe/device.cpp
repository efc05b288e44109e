/* A stand-in for libOpenCL.so.1 with two devices: an emulated pvc and dg2. It compiles kernels as
 * C++ behind builtins.h, and runs a work-group's items as coroutines. It has no clock, so nothing
 * can be timed on it. SOURCES is the folder of this file. */
#include "device.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

enum { PAGE = 4096, LINE = 64, MOST_ITEMS = 1024, STACK = 1 << 20, MOST_BUFFERS = 1 << 14 };
enum { BUILD_FAILED = -11, NO_PROFILING = -7, INVALID_VALUE = -30, INVALID_GROUP_SIZE = -54 };

struct Buffer { long* context; char *mapped, *bytes; size_t size, mapped_size; };
struct Program { char folder[32], *source, log[4096]; void* library; bool has_large_registers; };
struct Kernel { void (*entry)(const long*); int items, lanes; Program* program; long words[256]; };

static long devices[] = {16, 8}; /* each is also its own context and queue */
static Buffer* buffers[MOST_BUFFERS];

/* ---- Work-items ---- */

static struct Item {
    jmp_buf resume;
    enum { READY, IN_SUB_GROUP, AT_BARRIER, DONE } state;
    int line, turn;
} items[MOST_ITEMS];
static xe_slot slots[2][MOST_ITEMS]; /* a lane may be one exchange ahead of those that read it */
static jmp_buf scheduler;
static const Kernel* running;

int xe_item, xe_lanes, xe_least_lanes;
long xe_group, xe_groups;

void xe_require(bool holds, const char* rule) {
    if (!holds) fprintf(stderr, "undefined behaviour unless %s\n", rule), abort();
}

bool xe_in_one_buffer(const void* start, long bytes) {
    static int last;
    for (int i = 0; i < MOST_BUFFERS; i++, last = (last + 1) % MOST_BUFFERS)
        if (Buffer* b = buffers[last]; b && start >= b->bytes && start < b->bytes + b->size)
            return (const char*)start + bytes <= b->bytes + b->size;
    return false;
}

static void pause_as(decltype(Item::state) state, int line) {
    Item& item = items[xe_item];
    item.state = state, item.line = line;
    if (!_setjmp(item.resume)) _longjmp(scheduler, 1);
}

void xe_barrier(int line) { pause_as(Item::AT_BARRIER, line); }

const xe_slot* xe_exchange(int line, const void* own, int bytes) {
    xe_slot* turn = slots[items[xe_item].turn ^= 1];
    memcpy(&turn[xe_item], own, bytes);
    pause_as(Item::IN_SUB_GROUP, line);
    return turn + xe_item / xe_lanes * xe_lanes;
}

static void work() {
    for (;;) pause_as(Item::DONE, 0), running->entry(running->words);
}

static void make_items(int count) {
    for (static int made; made < count; made++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {malloc(STACK), 0, STACK};
        makecontext(&context, work, 0);
        xe_item = made;
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

static bool are_together(int first, int count) {
    for (int i = first; i < first + count; i++)
        if (items[i].state != items[first].state || items[i].line != items[first].line) return false;
    return true;
}

__attribute__((noinline)) static void resume(int item) {
    xe_item = item;
    if (!_setjmp(scheduler)) _longjmp(items[item].resume, 1);
}

/* Each sub-group runs on alone as far as a barrier, which shows up most races. */
static void run_group(int count) {
    for (int i = 0; i < count; i++) items[i].turn = 0;
    do {
        for (int first = 0; first < count; first += xe_lanes) {
            do {
                for (int i = first; i < first + xe_lanes; i++) resume(i);
                xe_require(are_together(first, xe_lanes), "all lanes of a sub-group make its calls");
            } while (items[first].state == Item::IN_SUB_GROUP);
        }
        xe_require(are_together(0, count), "all items of a work-group come to its barriers");
    } while (items[0].state != Item::DONE);
}

/* ---- OpenCL ---- */

static int give(const void* value, size_t bytes, void* to, size_t* needed) {
    if (to) memcpy(to, value, bytes);
    if (needed) *needed = bytes;
    return 0;
}
#define INFO(object) object, unsigned key, size_t, void *to, size_t *needed
#define WORD(value) ({ long word = (long)(value); give(&word, 8, to, needed); })
#define TEXT(text) give(text, strlen(text) + 1, to, needed)

extern "C" {
int clGetPlatformIDs(unsigned, void** found, unsigned* count) { return *found = devices, *count = 1, 0; }
int clGetPlatformInfo(INFO(void*)) { return TEXT("emulator"); }

int clGetDeviceIDs(void*, long, unsigned, long** found, unsigned* count) {
    return found[0] = devices, found[1] = devices + 1, *count = 2, 0;
}

int clGetDeviceInfo(INFO(long* lanes)) {
    switch (key) {
    case 0x102B: return TEXT(*lanes == 16 ? "emulated pvc" : "emulated dg2");
    case 0x1030: return TEXT("cl_intel_subgroup_matrix_multiply_accumulate");
    case 0x1002: return WORD(512);
    case 0x1023: return WORD(64 << 10);
    case 0x101E: return WORD(1);
    case 0x4108: return WORD(*lanes);
    default: return WORD(0);
    }
}

long* clCreateContext(void*, unsigned, long** device, void*, void*, int* error) { return *error = 0, *device; }
long* clCreateCommandQueue(long* context, void*, long, int* error) { return *error = 0, context; }
int clGetCommandQueueInfo(INFO(long* queue)) { return WORD(key == 0x1093 ? 0 : queue); }

/* A buffer ends within a cache line of an unmapped page, and starts as NaN. */
Buffer* clCreateBuffer(long* context, long, size_t size, void*, int* error) {
    size_t whole = (size + PAGE - 1) / PAGE * PAGE;
    char* mapped = (char*)mmap(0, whole + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapped + PAGE, whole, PROT_READ | PROT_WRITE);
    memset(mapped + PAGE, 0xff, whole);
    Buffer** free = buffers;
    while (*free) free++;
    char* bytes = mapped + PAGE + (whole - size) / LINE * LINE;
    return *error = 0, *free = new Buffer{context, mapped, bytes, size, whole + 2 * PAGE};
}

int clReleaseMemObject(Buffer* buffer) {
    for (Buffer*& each : buffers) each = each == buffer ? nullptr : each;
    munmap(buffer->mapped, buffer->mapped_size);
    return delete buffer, 0;
}

int clGetMemObjectInfo(INFO(Buffer* buffer)) {
    return WORD(key == 0x1102 ? buffer->size : key == 0x1106 ? (size_t)buffer->context : 0);
}

int clEnqueueReadBuffer(void*, Buffer* from, int, size_t at, size_t bytes, void* to) {
    return memcpy(to, from->bytes + at, bytes), 0;
}
int clEnqueueWriteBuffer(void*, Buffer* to, int, size_t at, size_t bytes, void* from) {
    return memcpy(to->bytes + at, from, bytes), 0;
}
int clEnqueueCopyBuffer(void*, Buffer* from, Buffer* to, size_t from_at, size_t to_at, size_t bytes) {
    return memcpy(to->bytes + to_at, from->bytes + from_at, bytes), 0;
}
int clEnqueueFillBuffer(void*, Buffer* to, void* pattern, size_t length, size_t at, size_t bytes) {
    for (size_t i = 0; i < bytes; i += length) memcpy(to->bytes + at + i, pattern, length);
    return 0;
}

Program* clCreateProgramWithSource(void*, unsigned, char** source, void*, int* error) {
    return *error = 0, new Program{"/tmp/xe-XXXXXX", strdup(*source)};
}

int clBuildProgram(Program* program, unsigned, void*, const char* options) {
    char command[2048], path[64];
    const char* folder = mkdtemp(program->folder);
    Dl_info self;
    dladdr(devices, &self);
    program->has_large_registers = strstr(options, "256-GRF");
    /* Shared memory becomes static, and each kernel gets an entry and its sizes. */
    snprintf(command, sizeof command,
             "sed -E -e 's/__local (uint4 tw_shared)/static \\1/' -e 's/^__kernel.*group_size.([0-9]+), "
             "1, 1., intel_reqd_sub_group_size.([0-9]+)... void ([a-z0-9]+)(.*);$/"
             "__kernel void \\3\\4; __kernel { int \\3_sizes[] = {\\1, \\2}; "
             "void \\3_entry(const long* words) { invoke(\\3, words); } }/' "
             "-e 's/^__kernel __attribute__.* void /__kernel void /' | "
             "c++ -xc++ -std=gnu++20 -w -fpermissive -fwrapv -shared -fPIC -pipe -include '%s/builtins.h' - "
             "-xnone '%s' -o %s/kernels.so 2>%s/log",
             SOURCES, self.dli_fname, folder, folder);
    FILE* compiler = popen(command, "w");
    fputs(program->source, compiler);
    pclose(compiler);
    snprintf(path, sizeof path, "%s/log", folder);
    FILE* log = fopen(path, "r");
    fread(program->log, 1, sizeof program->log - 1, log), fclose(log), unlink(path);
    snprintf(path, sizeof path, "%s/kernels.so", folder);
    program->library = dlopen(path, RTLD_NOW);
    unlink(path), rmdir(folder);
    return program->library ? 0 : BUILD_FAILED;
}

int clGetProgramBuildInfo(Program* program, INFO(void*)) { return TEXT(program->log); }

Kernel* clCreateKernel(Program* program, const char* name, int* error) {
    auto find = [&](const char* part) {
        char symbol[64];
        return snprintf(symbol, sizeof symbol, "%s_%s", name, part), dlsym(program->library, symbol);
    };
    int* sizes = (int*)find("sizes");
    if ((*error = sizes ? 0 : INVALID_VALUE)) return nullptr;
    return new Kernel{(void (*)(const long*))find("entry"), sizes[0], sizes[1], program};
}

int clSetKernelArg(Kernel* kernel, unsigned index, size_t size, const void* value) {
    long& word = kernel->words[index] = size == 4 ? *(const int*)value : *(const long*)value;
    for (Buffer* buffer : buffers)
        if (buffer && word == (long)buffer) return word = (long)buffer->bytes, 0;
    return 0;
}

/* An Xe core has 64 hardware threads for a work-group, or 32 with large register files. */
int clEnqueueNDRangeKernel(long* queue, Kernel* kernel, unsigned, void*, size_t* all, size_t* group) {
    int most = (kernel->program->has_large_registers ? 32 : 64) * kernel->lanes;
    if (*group != (size_t)kernel->items || kernel->items > most) return INVALID_GROUP_SIZE;
    running = kernel, xe_lanes = kernel->lanes, xe_least_lanes = *queue, xe_groups = *all / *group;
    make_items(*group);
    for (xe_group = 0; xe_group < xe_groups; xe_group++) run_group(*group);
    return 0;
}

int clReleaseKernel(Kernel* kernel) { return delete kernel, 0; }
int clReleaseProgram(Program* program) { return free(program->source), delete program, 0; }
void* clCreateUserEvent(void*, int* error) { return *error = NO_PROFILING, nullptr; }

#define NOTHING(name) int name() { return 0; }
NOTHING(clFinish) NOTHING(clFlush) NOTHING(clRetainCommandQueue) NOTHING(clReleaseCommandQueue)
}
