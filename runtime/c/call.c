/* Packing and running: the checks and choices between a caller and the runtime. */
#include <time.h>

static const bundle_options all_unset;

static int is_aligned(const void *memory) { return (uintptr_t)memory % LINE == 0; }

/* Scratch is sized without OpenMP's limit, which may differ by the time of the call. */
static int64_t most_threads(const tw_variant *variant, const bundle_options *options) {
    return options->threads > 0 ? options->threads : variant->whole.info->threads;
}

/* A routine's arguments, from those of its kernel. */
static inline void fill_table(void **table, const tw_step *step, void *const *pointers,
                              const char *packed, void *stream, int32_t *device_status) {
    for (int i = 0; i < step->slot_count; i++) {
        int slot = step->slots[i];
        if (slot >= 0) table[i] = pointers[slot];
        else if (slot == SLOT_PACKED) table[i] = (char *)packed + step->offset;
        else table[i] = slot == SLOT_STREAM ? stream : device_status;
    }
}

static inline bundle_status run_step(const bundle_kernel *kernel, const tw_variant *variant,
                                     const tw_step *step, void *const *pointers,
                                     const char *packed, const bundle_options *options) {
    void *table[MOST_ARGUMENTS];
    int32_t device_status = 0;
    fill_table(table, step, pointers, packed, options->stream, &device_status);
    if (ON_DEVICE) return launch_step(step, table, tensors_of(kernel));
    tw_team team = {1, options->parallel_for, options->pool};
    if (step->routine.threads > 1) {
        team.threads = most_threads(variant, options);
        if (options->threads <= 0 && !options->parallel_for)
            team.threads = least(team.threads, omp_get_max_threads());
    }
    if (options->scratch) {
        tw_routine sized = tw_sized(&step->routine, table);
        size_t needed = tw_scratch_size(&sized, team.threads);
        if (options->scratch_bytes < needed || !is_aligned(options->scratch))
            return fail(BUNDLE_BAD_ARGUMENT, "scratch must be 64-byte aligned and have %zu bytes",
                        needed);
    }
    if (tw_execute(&step->routine, table, &team, options->scratch))
        return fail(BUNDLE_NO_MEMORY, "no memory for scratch");
    return BUNDLE_OK;
}

/* For packing and running at these sizes, or for NULL, at any. */
static size_t scratch_of(const bundle_kernel *kernel, const tw_variant *variant,
                         const int64_t *sizes, const bundle_options *options) {
    void *pointers[MOST_ARGUMENTS] = {0}, *table[MOST_ARGUMENTS];
    const tw_step *steps[] = {&variant->run, variant->pack};
    size_t most = 0;
    if (sizes) point_at(kernel, sizes, pointers + tensors_of(kernel));
    for (int i = 0; i < 2 && steps[i]; i++) {
        fill_table(table, steps[i], pointers, "", NULL, NULL);
        tw_routine routine = sizes ? tw_sized(&steps[i]->routine, table) : steps[i]->routine;
        size_t bytes = tw_scratch_size(&routine, most_threads(variant, options));
        if (bytes > most) most = bytes;
    }
    return most;
}

size_t bundle_scratch_bytes_at(const bundle_kernel *kernel, const int64_t *sizes,
                               const bundle_options *options) {
    if (!kernel || !kernel->chosen || (sizes && check_sizes(kernel, sizes))) return 0;
    return scratch_of(kernel, kernel->chosen, sizes, options ? options : &all_unset);
}

size_t bundle_scratch_bytes(const bundle_kernel *kernel, const bundle_options *options) {
    return bundle_scratch_bytes_at(kernel, NULL, options);
}

static inline bundle_status take(const bundle_argument *argument, void *given, size_t bytes,
                                 void **pointer) {
    *pointer = given ? given : (void *)argument->fallback;
    if (*pointer || !bytes) return BUNDLE_OK;
    return fail(BUNDLE_BAD_ARGUMENT, "the argument %s is NULL", argument->name);
}

static bundle_status check_call(const bundle_kernel *kernel, void *const *arguments,
                                const void *packed) {
    if (!kernel || !kernel->chosen) return require_variant(kernel);
    if (!arguments) return fail(BUNDLE_BAD_ARGUMENT, "the array of arguments is NULL");
    if (!ON_OPENCL && !is_aligned(packed))
        return fail(BUNDLE_BAD_ARGUMENT, "packed is not 64-byte aligned");
    return BUNDLE_OK;
}

/* ---- Packing ---- */

static bundle_status pack_variant(const bundle_kernel *kernel, const tw_variant *variant,
                                  void *const *arguments, char *packed,
                                  const bundle_options *options) {
    const bundle_info *info = variant->whole.info;
    if (!info->packed_bytes) return BUNDLE_OK;
    if (!packed) return fail(BUNDLE_BAD_ARGUMENT, "packed is NULL");
    /* Zeros in the gaps: the same weights then save as the same bytes, and no old memory. */
    if (!ON_DEVICE) memset(packed, 0, info->packed_bytes);
    void *pointers[MOST_ARGUMENTS];
    bundle_status status = BUNDLE_OK;
    for (int i = 0; i < kernel->size_count; i++) /* Packing is the same at every size. */
        pointers[tensors_of(kernel) + i] = (void *)&kernel->sizes[i].low;
    for (int i = 0; i < kernel->argument_count && !status; i++) {
        const bundle_argument *argument = &kernel->arguments[i];
        if (argument->packed) status = take(argument, arguments[i], argument->bytes, &pointers[i]);
        if (!status && variant->copies[i] && argument->bytes)
            memcpy(packed + variant->copies[i], pointers[i], argument->bytes);
    }
    if (variant->pack && !status)
        status = run_step(kernel, variant, variant->pack, pointers, packed, options);
    if (status) return status;
    if (ON_DEVICE)
        return write_on_device(packed, info->packed_bytes - HEADER, info->layout, options->stream);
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
    const bundle_info *info = kernel->chosen->whole.info;
    if (!packed && bytes) return fail(BUNDLE_BAD_ARGUMENT, "packed is NULL");
    if (bytes != info->packed_bytes)
        return fail(BUNDLE_WRONG_LAYOUT,
                    "the packed weights have %zu bytes, but those of %s have %zu", bytes,
                    info->problem, info->packed_bytes);
    if (!ON_DEVICE || !bytes) return check_layout(info, packed);
    uint64_t layout;
    bundle_status status = read_anywhere(packed, bytes - HEADER, &layout);
    return status ? status : check_layout(info, &layout);
}

/* ---- Running ---- */

/* Kernels write while they still read, so an input under an output must be copied first. */
static inline int is_overwritten(const bundle_kernel *kernel, void *const *pointers,
                                 const size_t *bytes, int input) {
    uintptr_t start = (uintptr_t)pointers[input], end = start + bytes[input];
    for (int i = tensors_of(kernel) - 1; i > input && kernel->arguments[i].written; i--) {
        uintptr_t output = (uintptr_t)pointers[i];
        if (output == start && input == 0 && kernel->in_place) continue;
        int meet = ON_OPENCL ? output == start : output < end && start < output + bytes[i];
        if (meet && bytes[i] && bytes[input]) return 1;
    }
    return 0;
}

/* For a call that needs more than scratch: one block holds copies of the overwritten inputs, then
   any weights that it packs, then the scratch. */
__attribute__((noinline)) static bundle_status
run_with_copies(const bundle_kernel *kernel, const tw_variant *variant, void **pointers,
                const size_t *bytes, const int64_t *sizes, const char *packed,
                bundle_options options) {
    int packs = variant->pack && !packed;
    if (ON_DEVICE) return fail(BUNDLE_BAD_ARGUMENT, packs ? "pack first" : "tensors overlap");
    size_t copies[MOST_ARGUMENTS] = {0}, total = 0;
    for (int i = 0; i < tensors_of(kernel); i++) {
        if (!is_overwritten(kernel, pointers, bytes, i)) continue;
        if (kernel->arguments[i].written) return fail(BUNDLE_BAD_ARGUMENT, "two outputs overlap");
        total += round_up(copies[i] = bytes[i], LINE);
    }
    if (packs) total += variant->whole.info->packed_bytes;
    if (!options.scratch)
        total += options.scratch_bytes = scratch_of(kernel, variant, sizes, &options);
    block *borrowed = borrow(total);
    if (!borrowed) return fail(BUNDLE_NO_MEMORY, "no memory for %zu bytes", total);

    char *next = borrowed->data;
    for (int i = 0; i < tensors_of(kernel); i++) {
        if (copies[i]) pointers[i] = memcpy(next, pointers[i], copies[i]);
        next += round_up(copies[i], LINE);
    }
    if (packs) {
        packed = next;
        next += variant->whole.info->packed_bytes;
    }
    if (!options.scratch) options.scratch = next;
    bundle_status status = BUNDLE_OK;
    if (packs) status = run_step(kernel, variant, variant->pack, pointers, packed, &options);
    if (!status) status = run_step(kernel, variant, &variant->run, pointers, packed, &options);
    give_back(borrowed);
    return status;
}

/* The `sizes` are within their ranges. */
static inline bundle_status run_variant(const bundle_kernel *kernel, const tw_variant *variant,
                                        void *const *arguments, const int64_t *sizes,
                                        const char *packed, const bundle_options *options) {
    if (packed && !ON_DEVICE && check_layout(variant->whole.info, packed))
        return BUNDLE_WRONG_LAYOUT;
    void *pointers[MOST_ARGUMENTS];
    size_t bytes[MOST_ARGUMENTS];
    int needs_memory = variant->pack && !packed;
    point_at(kernel, sizes, pointers + tensors_of(kernel));
    for (int i = tensors_of(kernel) - 1; i >= 0; i--) {
        const bundle_argument *argument = &kernel->arguments[i];
        if (packed && argument->packed && !ON_DEVICE) {
            pointers[i] = variant->copies[i] ? (char *)packed + variant->copies[i] : NULL;
            bytes[i] = 0;
            continue;
        }
        bytes[i] = bytes_of(kernel, i, sizes);
        if (take(argument, arguments[i], bytes[i], &pointers[i])) return BUNDLE_BAD_ARGUMENT;
        needs_memory |= is_overwritten(kernel, pointers, bytes, i);
    }
    if (needs_memory)
        return run_with_copies(kernel, variant, pointers, bytes, sizes, packed, *options);
    return run_step(kernel, variant, &variant->run, pointers, packed, options);
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* As problems/verbose.py has it: the sizes start the comment of each line. */
__attribute__((cold)) static void log_call(const bundle_kernel *kernel, const int64_t *sizes,
                                           double took) {
    char at[MESSAGE];
    sizes_text(at, kernel, sizes);
    const bundle_info *info = bundle_describe_at(kernel, sizes);
    const char *rest = kernel->kernel_lines;
    flockfile(stderr);
    for (const char *comment; (comment = strstr(rest, " # ")); rest = comment + 2)
        fprintf(stderr, "%.*s #%s", (int)(comment - rest), rest, at);
    fprintf(stderr, "%stilewright_verbose,%s #%s %s %s %s match=%s%s %.4f ms\n", rest,
            info->problem, at, info->target, info->instructions, info->config, info->match,
            host_note, took);
    funlockfile(stderr);
}

bundle_status bundle_run(const bundle_kernel *kernel, void *const *arguments, const void *packed,
                         const bundle_options *options) {
    bundle_status status = check_call(kernel, arguments, packed);
    if (status) return status;
    int64_t sizes[MOST_FORMS];
    for (int i = 0; i < kernel->size_count; i++) {
        const int64_t *given = arguments[tensors_of(kernel) + i];
        if (!given)
            return fail(BUNDLE_BAD_ARGUMENT, "the argument %s must point to an int64_t",
                        kernel->sizes[i].name);
        sizes[i] = *given;
    }
    if ((status = check_sizes(kernel, sizes))) return status;
    double start = verbose ? milliseconds() : 0;
    status = run_variant(kernel, kernel->chosen, arguments, sizes, packed,
                         options ? options : &all_unset);
    if (verbose && !status) log_call(kernel, sizes, milliseconds() - start);
    return status;
}
