/* Packing and running: the checks and choices between a caller and the runtime. */
#include <time.h>

static const bundle_options all_unset;

static inline size_t bytes_of(const bundle_argument *argument, int64_t rows) {
    int64_t bytes = argument->bytes + rows * argument->row_bytes;
    return bytes > 0 ? bytes : 0;
}

static int is_aligned(const void *memory) { return (uintptr_t)memory % LINE == 0; }

/* Scratch is sized without OpenMP's limit, which may differ by the time of the call. */
static int64_t most_threads(const tw_variant *variant, const bundle_options *options) {
    return options->threads > 0 ? options->threads : variant->parts->info->threads;
}

static inline bundle_status run_step(const tw_variant *variant, const tw_step *step,
                                     void *const *pointers, const char *packed,
                                     const bundle_options *options) {
    void *table[MOST_ARGUMENTS];
    int32_t device_status = 0;
    for (int i = 0; i < step->slot_count; i++) {
        int slot = step->slots[i];
        if (slot >= 0) table[i] = pointers[slot];
        else if (slot == SLOT_PACKED) table[i] = (char *)packed + step->offset;
        else table[i] = slot == SLOT_STREAM ? options->stream : &device_status;
    }
    tw_team team = {1, options->parallel_for, options->pool};
    if (step->routine.threads > 1) {
        team.threads = most_threads(variant, options);
        if (options->threads <= 0 && !options->parallel_for)
            team.threads = least(team.threads, omp_get_max_threads());
    }
    if (options->scratch) {
        size_t needed = tw_scratch_size(&step->routine, team.threads);
        if (options->scratch_bytes < needed || !is_aligned(options->scratch))
            return fail(BUNDLE_BAD_ARGUMENT, "scratch must be 64-byte aligned and have %zu bytes",
                        needed);
    }
    if (tw_execute(&step->routine, table, &team, options->scratch))
        return fail(BUNDLE_NO_MEMORY, "no memory for scratch");
    return ON_DEVICE ? from_driver(device_status) : BUNDLE_OK;
}

static size_t scratch_of(const tw_variant *variant, const bundle_options *options) {
    int64_t threads = most_threads(variant, options);
    size_t most = 0;
    for (int i = 0; i < variant->part_count + variant->pack_count; i++) {
        int pack = i - variant->part_count;
        const tw_step *step = pack < 0 ? &variant->parts[i].run : &variant->packs[pack];
        size_t bytes = tw_scratch_size(&step->routine, threads);
        if (bytes > most) most = bytes;
    }
    return most;
}

size_t bundle_scratch_bytes(const bundle_kernel *kernel, const bundle_options *options) {
    if (!kernel || !kernel->chosen) return 0;
    return scratch_of(kernel->chosen, options ? options : &all_unset);
}

static inline bundle_status take(const bundle_argument *argument, void *given, int64_t rows,
                                 void **pointer) {
    *pointer = given ? given : (void *)argument->fallback;
    if (*pointer || !bytes_of(argument, rows)) return BUNDLE_OK;
    return fail(BUNDLE_BAD_ARGUMENT, "the argument %s is NULL", argument->name);
}

static bundle_status check_call(const bundle_kernel *kernel, void *const *arguments,
                                const void *packed) {
    if (!kernel || !kernel->chosen) return require_variant(kernel);
    if (!arguments) return fail(BUNDLE_BAD_ARGUMENT, "the array of arguments is NULL");
    if (!is_aligned(packed)) return fail(BUNDLE_BAD_ARGUMENT, "packed is not 64-byte aligned");
    return BUNDLE_OK;
}

/* ---- Packing ---- */

static bundle_status pack_variant(const bundle_kernel *kernel, const tw_variant *variant,
                                  void *const *arguments, char *packed,
                                  const bundle_options *options) {
    const bundle_info *info = variant->parts->info;
    if (!info->packed_bytes) return BUNDLE_OK;
    if (!packed) return fail(BUNDLE_BAD_ARGUMENT, "packed is NULL");
    /* Zeros in the gaps: the same weights then save as the same bytes, and no old memory. */
    if (!ON_DEVICE) memset(packed, 0, info->packed_bytes);
    void *pointers[MOST_ARGUMENTS];
    bundle_status status = BUNDLE_OK;
    for (int i = 0; i < kernel->argument_count && !status; i++) {
        const bundle_argument *argument = &kernel->arguments[i];
        if (argument->packed) status = take(argument, arguments[i], 0, &pointers[i]);
        if (!status && variant->copies[i] && argument->bytes)
            memcpy(packed + variant->copies[i], pointers[i], argument->bytes);
    }
    for (int i = 0; i < variant->pack_count && !status; i++)
        status = run_step(variant, &variant->packs[i], pointers, packed, options);
    if (status) return status;
    if (ON_DEVICE)
        return write_on_device(packed + info->packed_bytes - HEADER, info->layout, options->stream);
    memcpy(packed, &info->layout, sizeof info->layout);
    return BUNDLE_OK;
}

bundle_status bundle_pack(const bundle_kernel *kernel, void *const *arguments, void *packed,
                          const bundle_options *options) {
    bundle_status status = check_call(kernel, arguments, packed);
    if (status) return status;
    return pack_variant(kernel, kernel->chosen, arguments, packed, options ? options : &all_unset);
}

static inline bundle_status check_layout(const bundle_info *info, const void *packed) {
    if (!info->packed_bytes || !memcmp(packed, &info->layout, sizeof info->layout))
        return BUNDLE_OK;
    return fail(BUNDLE_WRONG_LAYOUT, "these weights were not packed for %s on %s; pack them again",
                info->problem, info->target);
}

bundle_status bundle_verify(const bundle_kernel *kernel, const void *packed, size_t bytes) {
    if (!kernel || !kernel->chosen) return require_variant(kernel);
    const bundle_info *info = kernel->chosen->parts->info;
    if (!packed && bytes) return fail(BUNDLE_BAD_ARGUMENT, "packed is NULL");
    if (bytes != info->packed_bytes)
        return fail(BUNDLE_WRONG_LAYOUT,
                    "the packed weights have %zu bytes, but those of %s have %zu", bytes,
                    info->problem, info->packed_bytes);
    if (!ON_DEVICE || !bytes) return check_layout(info, packed);
    uint64_t layout;
    bundle_status status = read_anywhere((const char *)packed + bytes - HEADER, &layout);
    return status ? status : check_layout(info, &layout);
}

/* ---- Running ---- */

/* Kernels write while they still read, so an input under an output must be copied first. */
static inline int is_overwritten(const bundle_kernel *kernel, void *const *pointers, int64_t rows,
                                 int input) {
    const bundle_argument *all = kernel->arguments;
    uintptr_t start = (uintptr_t)pointers[input], end = start + bytes_of(&all[input], rows);
    for (int i = kernel->argument_count - kernel->has_rows - 1; all[i].written && i > input; i--) {
        uintptr_t output = (uintptr_t)pointers[i];
        if (output == start && input == 0 && kernel->in_place) continue;
        if (output < end && start < output + bytes_of(&all[i], rows)) return 1;
    }
    return 0;
}

/* For a call that needs more than scratch: one block holds copies of the overwritten inputs, then
   any weights that it packs, then the scratch. */
__attribute__((noinline)) static bundle_status
run_with_copies(const bundle_kernel *kernel, const tw_variant *variant, void **pointers,
                int64_t rows, const char *packed, bundle_options options) {
    const tw_part *part = part_for(variant, rows);
    int packs = part->pack && !packed;
    if (ON_DEVICE) return fail(BUNDLE_BAD_ARGUMENT, packs ? "pack first" : "tensors overlap");
    size_t copies[MOST_ARGUMENTS] = {0}, total = 0;
    for (int i = 0; i < kernel->argument_count; i++) {
        const bundle_argument *argument = &kernel->arguments[i];
        if (!is_overwritten(kernel, pointers, rows, i)) continue;
        if (argument->written) return fail(BUNDLE_BAD_ARGUMENT, "two outputs overlap");
        copies[i] = bytes_of(argument, rows);
        total += round_up(copies[i], LINE);
    }
    if (packs) total += part->info->packed_bytes;
    if (!options.scratch) total += options.scratch_bytes = scratch_of(variant, &options);
    block *borrowed = borrow(total);
    if (!borrowed) return fail(BUNDLE_NO_MEMORY, "no memory for %zu bytes", total);

    char *next = borrowed->data;
    for (int i = 0; i < kernel->argument_count; i++) {
        if (copies[i]) pointers[i] = memcpy(next, pointers[i], copies[i]);
        next += round_up(copies[i], LINE);
    }
    if (packs) {
        packed = next;
        next += part->info->packed_bytes;
    }
    if (!options.scratch) options.scratch = next;
    bundle_status status = BUNDLE_OK;
    if (packs) status = run_step(variant, part->pack, pointers, packed, &options);
    if (!status) status = run_step(variant, &part->run, pointers, packed, &options);
    give_back(borrowed);
    return status;
}

static inline bundle_status run_variant(const bundle_kernel *kernel, const tw_variant *variant,
                                        void *const *arguments, int64_t rows, const char *packed,
                                        const bundle_options *options) {
    const tw_part *part = part_for(variant, rows);
    if (packed && !ON_DEVICE && check_layout(part->info, packed)) return BUNDLE_WRONG_LAYOUT;
    void *pointers[MOST_ARGUMENTS];
    int needs_memory = part->pack && !packed;
    for (int i = kernel->argument_count - 1; i >= 0; i--) {
        const bundle_argument *argument = &kernel->arguments[i];
        if (packed && argument->packed && !ON_DEVICE) {
            pointers[i] = variant->copies[i] ? (char *)packed + variant->copies[i] : NULL;
            continue;
        }
        if (take(argument, arguments[i], rows, &pointers[i])) return BUNDLE_BAD_ARGUMENT;
        needs_memory |= is_overwritten(kernel, pointers, rows, i);
    }
    if (needs_memory) return run_with_copies(kernel, variant, pointers, rows, packed, *options);
    return run_step(variant, &part->run, pointers, packed, options);
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

bundle_status bundle_run(const bundle_kernel *kernel, void *const *arguments, const void *packed,
                         const bundle_options *options) {
    bundle_status status = check_call(kernel, arguments, packed);
    if (status) return status;
    int64_t rows = 0;
    if (kernel->has_rows) {
        const int64_t *given = arguments[kernel->argument_count - 1];
        if (!given || *given < 0)
            return fail(BUNDLE_BAD_ARGUMENT,
                        "the argument rows must point to a count of 0 or more");
        if (!(rows = *given)) return BUNDLE_OK;
    }
    double start = verbose ? milliseconds() : 0;
    status = run_variant(kernel, kernel->chosen, arguments, rows, packed,
                         options ? options : &all_unset);
    if (verbose && !status) {
        const bundle_info *info = bundle_describe(kernel, rows);
        fprintf(stderr, "%stilewright_verbose,%s # %s %s %s match=%s%s %.4f ms\n",
                kernel->kernel_lines, info->problem, info->target, info->instructions,
                info->config, info->match, host_note, milliseconds() - start);
    }
    return status;
}
