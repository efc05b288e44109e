/* A model's weights: their file, mapped, and what the chosen variant reads of it. */
#include <errno.h>
#include <sys/stat.h>

/* A file starts and ends with this. `stamp` is a checksum of all that lies between. */
typedef struct {
    char magic[8];
    uint64_t bytes, stamp;
} weights_mark;

struct bundle_model {
    const char *file;
    const tw_variant *variant;
    void *pointers[MOST_ARGUMENTS]; /* the weights that a run reads as they are */
    char *packed, *own;             /* `own` if they were packed here */
    void *anchor;                   /* memory on the GPU that it uses */
};

static const bundle_kernel *const network = &all_kernels[MODEL_KERNEL];

static bundle_status map_weights(const char *folder, const char **file) {
    const weights_mark wanted = {"TlWrWgts", exported.file_bytes, exported.stamp};
    char path[PAGE];
    if (snprintf(path, PAGE, "%s/%s", folder, exported.file) >= PAGE)
        return fail(BUNDLE_BAD_ARGUMENT, "the folder's path is too long");
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail(BUNDLE_BAD_FILE, "%s: %s", path, strerror(errno));
    weights_mark first, last;
    int64_t bytes = lseek(descriptor, 0, SEEK_END);
    bundle_status status = BUNDLE_OK;
    if (pread(descriptor, &first, sizeof first, 0) == sizeof first &&
        memcmp(&first, &wanted, sizeof first))
        status = fail(BUNDLE_BAD_FILE, "%s holds other weights than this library was exported with",
                      path);
    else if (bytes != (int64_t)wanted.bytes)
        status = fail(BUNDLE_BAD_FILE, "%s has %lld bytes, and should have %lld; copy it again",
                      path, (long long)bytes, (long long)wanted.bytes);
    else if (pread(descriptor, &last, sizeof last, bytes - sizeof last) != sizeof last ||
             memcmp(&last, &wanted, sizeof last))
        status = fail(BUNDLE_BAD_FILE, "the end of %s is damaged; copy it again", path);
    else if ((*file = mmap(NULL, bytes, PROT_READ, MAP_SHARED, descriptor, 0)) == MAP_FAILED)
        status = fail(BUNDLE_NO_MEMORY, "cannot map %s: %s", path, strerror(errno));
    close(descriptor);
    return status;
}

/* As zlib's crc32. It reads the whole file. */
static bundle_status verify_weights(const char *file) {
    uint32_t table[8][256], crc = ~0u;
    for (uint32_t i = 0; i < 256; i++) {
        uint32_t entry = i;
        for (int bit = 0; bit < 64; bit++) {
            entry = entry >> 1 ^ (entry & 1 ? 0xedb88320 : 0);
            if (bit % 8 == 7) table[bit / 8][i] = entry;
        }
    }
    for (uint64_t at = PAGE; at < exported.file_bytes - LINE; at += 8) {
        uint64_t word = *(const uint64_t *)(file + at) ^ crc;
        crc = 0;
        for (int i = 0; i < 8; i++) crc ^= table[7 - i][word >> 8 * i & 255];
    }
    if (~crc == exported.stamp) return BUNDLE_OK;
    return fail(BUNDLE_BAD_FILE, "%s is damaged: its checksum is wrong; copy it again",
                exported.file);
}

static int has_slot(const tw_step *step, int argument) {
    for (int i = 0; step && i < step->slot_count; i++)
        if (step->slots[i] == argument) return 1;
    return 0;
}

static void release(void **memory) {
    if (ON_DEVICE && *memory) device_free(*memory);
    else free(*memory);
    *memory = NULL;
}

static bundle_status reserve(void **memory, size_t bytes) {
    if (ON_DEVICE) return from_driver(device_allocate(memory, bytes + 1));
    return (*memory = allocate(bytes + 1)) ? BUNDLE_OK
                                           : fail(BUNDLE_NO_MEMORY, "no memory for %zu bytes", bytes);
}

/* On a GPU, its context is current. */
static void unload(bundle_model *model) {
    for (int i = 0; ON_DEVICE && i < tensors_of(network); i++) release(&model->pointers[i]);
    release((void **)&model->own);
    release(&model->anchor);
}

/* A variant that was not packed at export is packed now. A GPU keeps only what a run reads. */
static bundle_status load(bundle_model *model, const char *file, const tw_variant *variant) {
    const tw_stored *stored = &exported.stored[variant - network->variants];
    const tw_step *pack = stored->offset ? NULL : variant->pack;
    *model = (bundle_model){file, variant, .packed = (char *)file + stored->offset};
    bundle_status status = ON_DEVICE ? reserve(&model->anchor, 0) : BUNDLE_OK;
    for (int i = 0; i < tensors_of(network) && !status; i++) {
        const char *plain = file + exported.plain[i];
        size_t bytes = network->arguments[i].bytes;
        if (!exported.plain[i]) continue;
        if (!ON_DEVICE) model->pointers[i] = (void *)plain;
        else if (!(status = reserve(&model->pointers[i], bytes)) && bytes)
            status = from_driver(device_copy(model->pointers[i], (void *)plain, bytes, 1, NULL));
    }
    if (pack && !status && !(status = reserve((void **)&model->own, stored->bytes))) {
        void *pointers[MOST_ARGUMENTS];
        memcpy(pointers, model->pointers, sizeof pointers);
        for (int i = 0; i < network->size_count; i++)
            pointers[tensors_of(network) + i] = (void *)&network->sizes[i].low;
        model->packed = model->own;
        status = run_step(network, variant, pack, pointers, model->packed - pack->offset,
                          &all_unset);
    }
    if (!ON_DEVICE) return status;
    if (!status) status = from_driver(device_wait(NULL));
    for (int i = 0; i < tensors_of(network); i++)
        if (!has_slot(&variant->run, i)) release(&model->pointers[i]);
    return status;
}

bundle_status bundle_model_open(const char *folder, bundle_model **model) {
    if (!folder || !model) return fail(BUNDLE_BAD_ARGUMENT, "the folder or model is NULL");
    *model = NULL;
    if (!exported.file) return fail(BUNDLE_NOT_FOUND, "the bundle has no model");
    const char *file = NULL;
    bundle_status status = require_variant(network);
    if (status || (status = map_weights(folder, &file))) return status;
    bundle_model *opened = malloc(sizeof *opened);
    if (!opened) status = fail(BUNDLE_NO_MEMORY, "no memory for a model");
    else if (!(status = enter(NULL))) {
        if ((status = load(opened, file, network->chosen))) unload(opened);
        leave();
    }
    if (!status) return *model = opened, BUNDLE_OK;
    free(opened);
    munmap((void *)file, exported.file_bytes);
    return status;
}

void bundle_model_close(bundle_model *model) {
    if (!model) return;
    if (!enter(model->anchor)) unload(model), leave();
    munmap((void *)model->file, exported.file_bytes);
    free(model);
}

const bundle_kernel *bundle_model_kernel(void) { return exported.file ? network : NULL; }
