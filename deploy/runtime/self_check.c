/* Running every kernel on the inputs that export chose, against the reference's samples. */

static void fill(char *memory, size_t bytes, tw_pattern pattern) {
    if (!pattern.length) memset(memory, 0xff, bytes);
    for (size_t at = 0; pattern.length && at < bytes; at += pattern.length)
        memcpy(memory + at, pattern.bytes, least(pattern.length, bytes - at));
}

/* An element as an integer that orders as its value does. Floats are sign and magnitude. */
static int64_t ordered(const char *type, const unsigned char *memory, int64_t offset) {
    int bits = !strcmp(type, "e8m0") ? 8 : atoi(type + strcspn(type, "123456789"));
    uint64_t raw = 0, sign = (uint64_t)1 << (bits - 1);
    if (bits == 4) raw = memory[offset / 2] >> offset % 2 * 4 & 15;
    else memcpy(&raw, memory + offset * bits / 8, bits / 8);
    if (*type == 'u' || *type == 'e' || !(raw & sign)) return raw;
    return *type == 's' ? (int64_t)(raw - 2 * sign) : -(int64_t)(raw - sign);
}

static bundle_status compare(const bundle_kernel *kernel, const tw_variant *variant,
                             const tw_probe *probe, void *const *arguments) {
    for (const tw_sample *s = probe->samples; s < probe->samples + probe->sample_count; s++) {
        const bundle_argument *output = &kernel->arguments[s->argument];
        int64_t got = ordered(output->type, arguments[s->argument], s->offset);
        const bundle_info *info = part_for(variant, probe->rows)->info;
        if (got < s->low || got > s->high)
            return fail(BUNDLE_WRONG_RESULT, "%s is wrong at element %lld of %s, on %s with %s",
                        info->problem, (long long)s->offset, output->name, info->target,
                        info->config);
    }
    return BUNDLE_OK;
}

static bundle_status try_probe(const bundle_kernel *kernel, const tw_variant *variant,
                               const tw_probe *probe) {
    void *arguments[MOST_ARGUMENTS] = {0},
         *packed = allocate(variant->parts->info->packed_bytes + 1);
    int64_t rows = probe->rows;
    int tensors = kernel->argument_count - kernel->has_rows, allocated = packed != NULL;
    for (int i = 0; i < tensors && allocated; i++) {
        size_t bytes = bytes_of(&kernel->arguments[i], rows);
        if ((allocated = (arguments[i] = allocate(bytes + 1)) != NULL))
            fill(arguments[i], bytes, probe->patterns[i]);
    }
    arguments[tensors] = &rows;
    int dst = 0;
    while (!kernel->arguments[dst].written) dst++;
    void *output = arguments[dst];
    if (kernel->in_place) arguments[dst] = arguments[0];
    bundle_status status = allocated ? BUNDLE_OK : fail(BUNDLE_NO_MEMORY, "no memory for a check");
    if (!status) status = pack_variant(kernel, variant, arguments, packed, &all_unset);
    if (!status) status = run_variant(kernel, variant, arguments, rows, packed, &all_unset);
    if (!status) status = compare(kernel, variant, probe, arguments);
    arguments[dst] = output;
    for (int i = 0; i < tensors; i++) free(arguments[i]);
    free(packed);
    return status;
}

/* A kernel that cannot run here does not stop the others from being checked. */
bundle_status bundle_self_check(void) {
    if (ON_DEVICE) return fail(BUNDLE_BAD_ARGUMENT, "a CUDA bundle has no self-check");
    bundle_status support = BUNDLE_OK;
    for (const bundle_kernel *kernel = all_kernels; kernel < all_kernels + KERNELS; kernel++) {
        if (!kernel->chosen) support = require_variant(kernel);
        for (int v = 0; v < kernel->variant_count; v++)
            for (int p = 0; p < kernel->probe_count && kernel->variants[v].level <= host_level;
                 p++) {
                bundle_status status = try_probe(kernel, &kernel->variants[v], &kernel->probes[p]);
                if (status) return status;
            }
    }
    return support;
}
