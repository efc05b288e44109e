/* A call's sizes: their ranges, the shapes that follow, and the record that describes the call. */

static inline int tensors_of(const bundle_kernel *kernel) {
    return kernel->argument_count - kernel->size_count;
}

static inline void point_at(const bundle_kernel *kernel, const int64_t *sizes, void **pointers) {
    for (int i = 0; i < kernel->size_count; i++) pointers[i] = (void *)&sizes[i];
}

static int64_t evaluate(const bundle_kernel *kernel, const int64_t **program,
                        const int64_t *sizes) {
    void *pointers[MOST_FORMS];
    point_at(kernel, sizes, pointers);
    return tw_evaluate(program, pointers);
}

/* The first size that is outside its range, or -1. */
static inline int first_outside(const bundle_kernel *kernel, const int64_t *sizes) {
    for (int i = 0; i < kernel->size_count; i++)
        if (!sizes || sizes[i] < kernel->sizes[i].low || sizes[i] > kernel->sizes[i].high) return i;
    return -1;
}

static bundle_status outside(const bundle_size *size, int64_t value) {
    return fail(BUNDLE_BAD_ARGUMENT, "%s is %lld, outside its range, %lld to %lld", size->name,
                (long long)value, (long long)size->low, (long long)size->high);
}

static inline bundle_status check_sizes(const bundle_kernel *kernel, const int64_t *sizes) {
    int i = first_outside(kernel, sizes);
    if (i < 0) return BUNDLE_OK;
    if (!sizes) return fail(BUNDLE_BAD_ARGUMENT, "the array of sizes is NULL");
    return outside(&kernel->sizes[i], sizes[i]);
}

/* As " at batch=2+length=77", or empty for a kernel with no sizes. */
static const char *sizes_text(char text[MESSAGE], const bundle_kernel *kernel,
                              const int64_t *sizes) {
    *text = 0;
    for (int i = 0, used = 0; i < kernel->size_count && used < MESSAGE; i++)
        used += snprintf(text + used, MESSAGE - used, "%s%s=%lld", i ? "+" : " at ",
                         kernel->sizes[i].name, (long long)sizes[i]);
    return text;
}

static inline const int64_t *shape_program(const bundle_kernel *kernel, int index) {
    return kernel->size_count && index < tensors_of(kernel) ? kernel->shapes[index] : NULL;
}

static inline size_t bytes_of(const bundle_kernel *kernel, int index, const int64_t *sizes) {
    const int64_t *program = shape_program(kernel, index);
    int64_t bytes = program ? evaluate(kernel, &program, sizes) : kernel->arguments[index].bytes;
    for (int d = 0; program && d < kernel->arguments[index].rank; d++)
        if (!evaluate(kernel, &program, sizes)) return 0;
    return bytes;
}

const bundle_size *bundle_size_at(const bundle_kernel *kernel, int index) {
    return kernel && index >= 0 && index < kernel->size_count ? &kernel->sizes[index] : NULL;
}

bundle_status bundle_argument_shape(const bundle_kernel *kernel, int index, const int64_t *sizes,
                                    int64_t *shape, int64_t *strides, int64_t *bytes) {
    const bundle_argument *argument = bundle_argument_at(kernel, index);
    if (!argument) return fail(BUNDLE_BAD_ARGUMENT, "there is no argument %d", index);
    if (check_sizes(kernel, sizes)) return BUNDLE_BAD_ARGUMENT;
    const int64_t *program = shape_program(kernel, index);
    const int64_t *fixed[] = {argument->shape, argument->strides};
    int64_t *wanted[] = {shape, strides};
    if (program) evaluate(kernel, &program, sizes);
    for (int i = 0; i < 2; i++)
        for (int d = 0; d < argument->rank; d++) {
            int64_t value = program ? evaluate(kernel, &program, sizes) : fixed[i][d];
            if (wanted[i]) wanted[i][d] = value;
        }
    if (bytes) *bytes = bytes_of(kernel, index, sizes);
    return BUNDLE_OK;
}

/* Only for describing a call: a range's own code chooses the part that runs. */
static const tw_part *part_for(const bundle_kernel *kernel, const tw_variant *variant,
                               const int64_t *sizes) {
    if (!variant->parts || first_outside(kernel, sizes) >= 0) return &variant->whole;
    for (const tw_part *part = variant->parts;; part++) {
        const int64_t *program = kernel->measures;
        int i = 0;
        while (i < kernel->measure_count && evaluate(kernel, &program, sizes) <= part->limits[i]) i++;
        if (i == kernel->measure_count) return part;
    }
}

const bundle_info *bundle_describe_at(const bundle_kernel *kernel, const int64_t *sizes) {
    if (!kernel) return NULL;
    const tw_part *part = part_for(kernel, kernel->chosen ? kernel->chosen : kernel->variants, sizes);
    int elsewhere = part->at && first_outside(kernel, sizes) < 0 &&
                    memcmp(part->at, sizes, kernel->size_count * sizeof *sizes);
    return &part->info[kernel->measured_here && !elsewhere];
}

const bundle_info *bundle_describe(const bundle_kernel *kernel, int64_t rows) {
    return bundle_describe_at(kernel, kernel && kernel->size_count == 1 ? &rows : NULL);
}
