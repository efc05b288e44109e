/* Running every kernel on the inputs that export chose, against the reference's samples. */

static void fill(char *memory, size_t bytes, tw_pattern pattern) {
    if (!pattern.length) memset(memory, 0xff, bytes);
    for (size_t at = 0; pattern.length && at < bytes; at += pattern.length)
        memcpy(memory + at, pattern.bytes, least(pattern.length, bytes - at));
}

/* An element as an integer that orders as its value does. Floats are sign and magnitude. */
static int64_t ordered(const char *type, const unsigned char *memory, int64_t offset) {
    const char *digits = type + strcspn(type, "123456789");
    int bits = take_number(&digits);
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
        const bundle_info *info = part_for(kernel, variant, probe->sizes)->info;
        if (got < s->low || got > s->high)
            return fail(BUNDLE_WRONG_RESULT, "%s is wrong at element %lld of %s, on %s with %s",
                        info->problem, (long long)s->offset, output->name, info->target,
                        info->config);
    }
    return BUNDLE_OK;
}

/* A sparse operand's entries have no size of their own, and are as long as their pattern. */
static size_t size_in(const bundle_kernel *kernel, const tw_probe *probe, int argument) {
    size_t bytes = bytes_of(kernel, argument, probe->sizes);
    return bytes ? bytes : (size_t)probe->patterns[argument].length;
}

static bundle_status pack_and_run(const bundle_kernel *kernel, const tw_variant *variant,
                                  const int64_t *sizes, void **arguments, void *packed) {
    bundle_status status = pack_variant(kernel, variant, arguments, packed, &all_unset);
    return status ? status : run_variant(kernel, variant, arguments, sizes, packed, &all_unset);
}

static bundle_status run_on_host(const bundle_kernel *kernel, const tw_variant *variant,
                                 const tw_probe *probe, void **arguments) {
    void *packed = allocate(variant->whole.info->packed_bytes + 1);
    if (!packed) return fail(BUNDLE_NO_MEMORY, "no memory for a check");
    bundle_status status = pack_and_run(kernel, variant, probe->sizes, arguments, packed);
    free(packed);
    return status;
}

/* On copies of the arguments, of which the outputs are brought back. */
static bundle_status run_on_device(const bundle_kernel *kernel, const tw_variant *variant,
                                   const tw_probe *probe, void **arguments) {
    void *copies[MOST_ARGUMENTS] = {0}, *packed = NULL;
    int count = tensors_of(kernel), error = enter_device(NULL);
    if (error) return from_driver(error);
    error = device_allocate(&packed, variant->whole.info->packed_bytes + 1);
    for (int i = 0; i < count && !error; i++) {
        size_t bytes = size_in(kernel, probe, i);
        if (i && arguments[i] == arguments[0]) copies[i] = copies[0];
        else if (!(error = device_allocate(&copies[i], bytes + 1)) && bytes)
            error = device_copy(copies[i], arguments[i], bytes, 1, NULL);
    }
    bundle_status status = from_driver(error);
    if (!status) status = pack_and_run(kernel, variant, probe->sizes, copies, packed);
    if (!status) status = from_driver(device_wait(NULL));
    for (int i = 0; i < count && !status; i++)
        if (kernel->arguments[i].written && size_in(kernel, probe, i))
            status = from_driver(
                device_copy(copies[i], arguments[i], size_in(kernel, probe, i), 0, NULL));
    for (int i = 0; i < count; i++)
        if (copies[i] && (!i || copies[i] != copies[0])) device_free(copies[i]);
    if (packed) device_free(packed);
    return leave_device(status);
}

static bundle_status try_probe(const bundle_kernel *kernel, const tw_variant *variant,
                               const tw_probe *probe) {
    void *arguments[MOST_ARGUMENTS] = {0};
    int tensors = tensors_of(kernel), allocated = 1;
    for (int i = 0; i < tensors && allocated; i++) {
        size_t bytes = size_in(kernel, probe, i);
        if ((allocated = (arguments[i] = allocate(bytes + 1)) != NULL))
            fill(arguments[i], bytes, probe->patterns[i]);
    }
    int dst = 0;
    while (!kernel->arguments[dst].written) dst++;
    void *output = arguments[dst];
    if (kernel->in_place) arguments[dst] = arguments[0];
    bundle_status status = allocated ? BUNDLE_OK : fail(BUNDLE_NO_MEMORY, "no memory for a check");
    if (!status)
        status = (ON_DEVICE ? run_on_device : run_on_host)(kernel, variant, probe, arguments);
    if (!status) status = compare(kernel, variant, probe, arguments);
    arguments[dst] = output;
    for (int i = 0; i < tensors; i++) free(arguments[i]);
    return status;
}

/* A kernel that cannot run here, or has no reference, does not stop the others' checks.
   A model's is passed over, and counts as unchecked unless it is the one that is `done`. */
static bundle_status check_kernels(const bundle_kernel *done) {
    bundle_status support = BUNDLE_OK;
    char left_out[MESSAGE] = "";
    int unchecked = 0, compared = 0;
    for (const bundle_kernel *kernel = all_kernels; kernel < all_kernels + KERNELS; kernel++) {
        if (!kernel->chosen) support = require_variant(kernel);
        int is_model = exported.file && kernel == &all_kernels[MODEL_KERNEL];
        compared |= kernel == done && kernel->probe_count;
        if (kernel->unchecked) {
            size_t used = strlen(left_out);
            snprintf(left_out + used, MESSAGE - used, "%s %s", unchecked++ ? ";" : "",
                     problem_of(kernel));
        }
        for (int v = 0; v < kernel->variant_count && !is_model; v++)
            for (int p = 0; p < kernel->probe_count && runs_here(kernel->variants[v].features);
                 p++) {
                bundle_status status = try_probe(kernel, &kernel->variants[v], &kernel->probes[p]);
                if (status) return status;
                compared |= kernel->probes[p].sample_count;
            }
    }
    if (support) return support;
    if (exported.file && !done)
        return fail(BUNDLE_UNCHECKED, "the model was not checked: call bundle_model_self_check");
    if (unchecked)
        return fail(BUNDLE_UNCHECKED,
                    "%d of %d kernels were not checked, being too large for a reference or without "
                    "a finite result:%s", unchecked, KERNELS, left_out);
    if (!compared) return fail(BUNDLE_UNCHECKED, "nothing was checked: every output is empty");
    return BUNDLE_OK;
}

bundle_status bundle_self_check(void) { return check_kernels(NULL); }
