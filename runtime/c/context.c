/* Running a model: its inputs by name, the sizes that follow from them, its outputs and state. */

/* What a context has of one argument. A GPU's has a copy on the `device`. */
typedef struct {
    void *host, *device;
    size_t capacity, bytes;
    int is_set;
    int64_t shape[MOST_RANK];
} held;

struct bundle_context {
    const bundle_model *model;
    bundle_options options;
    void *own_stream;
    int has_run;
    int64_t past, batch;       /* the tokens in a decoder's cache, and of how many sequences */
    int64_t given[MOST_FORMS]; /* the sizes that were set by name, or -1 */
    held tensors[MOST_ARGUMENTS];
};

static const tw_named *const all_outputs = all_ports + MODEL_INPUTS;

const bundle_port *bundle_input_at(int index) {
    return index >= 0 && index < MODEL_INPUTS ? &all_ports[index].port : NULL;
}

const bundle_port *bundle_output_at(int index) {
    return index >= 0 && index < MODEL_OUTPUTS ? &all_outputs[index].port : NULL;
}

static const tw_named *port_named(const char *name, const tw_named *ports, int count,
                                const char *kind) {
    char names[MESSAGE] = "";
    for (int i = 0, used = 0; i < count; i++) {
        if (name && !strcmp(ports[i].port.name, name)) return &ports[i];
        if (used < MESSAGE)
            used += snprintf(names + used, MESSAGE - used, "%s'%s'", i ? ", " : "",
                             ports[i].port.name);
    }
    fail(BUNDLE_BAD_ARGUMENT, "unknown %s '%.200s'; the model has %s", kind, name ? name : "", names);
    return NULL;
}

/* ---- Memory ---- */

/* Room for so many bytes. What it held is lost if it must grow. */
static bundle_status hold(held *tensor, size_t bytes) {
    if (!tensor->host || tensor->capacity < bytes) {
        free(tensor->host);
        release(&tensor->device);
        tensor->host = NULL;
        if (ON_DEVICE && reserve(&tensor->device, bytes)) return BUNDLE_DEVICE_ERROR;
        if (!(tensor->host = allocate(bytes + 1)))
            return fail(BUNDLE_NO_MEMORY, "no memory for %zu bytes", bytes);
        tensor->capacity = bytes;
    }
    tensor->bytes = bytes;
    return BUNDLE_OK;
}

/* State on a host is a private map of zeros, whose pages are taken only as they are written. */
static bundle_status clear_state(bundle_context *context) {
    context->past = 0;
    for (const tw_state *state = exported.states; state->bytes; state++) {
        void **memory = &context->tensors[state->argument].device;
        if (ON_DEVICE) {
            if (!*memory && reserve(memory, state->bytes + 3)) return BUNDLE_DEVICE_ERROR;
            int error = device_clear(*memory, (state->bytes + 3) / 4, context->options.stream);
            if (error) return from_driver(error);
            continue;
        }
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (*memory ? MAP_FIXED : 0);
        void *zeros = mmap(*memory, state->bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
        if (zeros == MAP_FAILED) return fail(BUNDLE_NO_MEMORY, "no memory for the model's state");
        *memory = zeros;
    }
    return BUNDLE_OK;
}

bundle_status bundle_context_reset(bundle_context *context) {
    if (!context) return fail(BUNDLE_BAD_ARGUMENT, "the context is NULL");
    bundle_status status = enter(context->model->anchor);
    if (!status) status = clear_state(context), leave();
    return status;
}

void bundle_context_close(bundle_context *context) {
    if (!context) return;
    for (const tw_state *state = exported.states; !ON_DEVICE && state->bytes; state++) {
        void **memory = &context->tensors[state->argument].device;
        if (*memory) munmap(*memory, state->bytes);
    }
    if (ON_DEVICE && !enter(context->model->anchor)) {
        device_wait(context->options.stream);
        for (int i = 0; i < MOST_ARGUMENTS; i++) release(&context->tensors[i].device);
        if (context->own_stream) close_stream(context->own_stream);
        leave();
    }
    for (int i = 0; i < MOST_ARGUMENTS; i++) free(context->tensors[i].host);
    free(context);
}

bundle_status bundle_context_open(const bundle_model *model, const bundle_options *options,
                                  bundle_context **context) {
    if (!model || !context) return fail(BUNDLE_BAD_ARGUMENT, "the model or context is NULL");
    bundle_context *opened = calloc(1, sizeof *opened);
    *context = NULL;
    if (!opened) return fail(BUNDLE_NO_MEMORY, "no memory for a context");
    opened->model = model;
    opened->options = options ? *options : all_unset;
    memset(opened->given, 0xff, sizeof opened->given);
    bundle_status status = enter(model->anchor);
    if (!status) {
        if (ON_DEVICE && !opened->options.stream) {
            status = from_driver(open_stream(&opened->own_stream));
            opened->options.stream = opened->own_stream;
        }
        if (!status) status = clear_state(opened);
        leave();
    }
    if (status) bundle_context_close(opened);
    else *context = opened;
    return status;
}

/* ---- Inputs ---- */

static const char *shape_text(char text[MESSAGE], const int64_t *shape, int rank) {
    int used = snprintf(text, MESSAGE, "[");
    for (int d = 0; d < rank && d < 2 * MOST_RANK; d++)
        used += snprintf(text + used, MESSAGE - used, "%s%lld", d ? ", " : "", (long long)shape[d]);
    return snprintf(text + used, MESSAGE - used, "]"), text;
}

static bundle_status wrong_shape(const tw_named *input, const int64_t *shape, int rank) {
    char text[MESSAGE];
    return fail(BUNDLE_BAD_ARGUMENT, "%s has shape %s; expected %s", input->port.name,
                shape_text(text, shape, rank), input->expected);
}

static bundle_status check_values(const tw_named *input, const held *tensor) {
    const bundle_port *port = &input->port;
    const char *type = network->arguments[input->argument].type;
    for (size_t i = 0; port->low <= port->high && i < tensor->bytes / input->element_bytes; i++) {
        int64_t value = ordered(type, tensor->host, i);
        if (value < port->low || value > port->high)
            return fail(BUNDLE_BAD_ARGUMENT, "%s holds %lld at element %zu; use %lld to %lld",
                        port->name, (long long)value, i, (long long)port->low,
                        (long long)port->high);
    }
    return BUNDLE_OK;
}

bundle_status bundle_set_input(bundle_context *context, const char *name, const char *type,
                               const int64_t *shape, int rank, const void *data) {
    if (!context) return fail(BUNDLE_BAD_ARGUMENT, "the context is NULL");
    const tw_named *input = port_named(name, all_ports, MODEL_INPUTS, "input");
    if (!input) return BUNDLE_BAD_ARGUMENT;
    held *tensor = &context->tensors[input->argument];
    tensor->is_set = 0;
    if (!type || strcmp(type, input->port.type))
        return fail(BUNDLE_BAD_ARGUMENT, "%s has type %.20s; expected %s", name, type ? type : "NULL",
                    input->port.type);
    if (rank > 0 && !shape) return fail(BUNDLE_BAD_ARGUMENT, "the shape of %s is NULL", name);
    if (rank != input->port.rank) return wrong_shape(input, shape, rank);
    size_t bytes = input->element_bytes;
    for (int d = 0; d < rank; d++) {
        if (shape[d] < input->least[d] || shape[d] > input->most[d] ||
            __builtin_mul_overflow(bytes, shape[d], &bytes) || bytes >> 50)
            return wrong_shape(input, shape, rank);
        tensor->shape[d] = shape[d];
    }
    if (bytes && !data) return fail(BUNDLE_BAD_ARGUMENT, "the data of %s is NULL", name);
    bundle_status status = enter(context->model->anchor);
    if (!status) status = hold(tensor, bytes), leave();
    if (!status && bytes) memmove(tensor->host, data, bytes);
    if (!status) status = check_values(input, tensor);
    tensor->is_set = !status;
    return status;
}

bundle_status bundle_set_size(bundle_context *context, const char *name, int64_t value) {
    if (!context) return fail(BUNDLE_BAD_ARGUMENT, "the context is NULL");
    for (int i = 0; name && i < network->size_count; i++) {
        const bundle_size *size = &network->sizes[i];
        if (strcmp(size->name, name)) continue;
        if (value != -1 && exported.cache.capacity && i == exported.cache.past)
            return fail(BUNDLE_BAD_ARGUMENT, "the context counts %s itself; leave it out", name);
        if (value != -1 && (value < size->low || value > size->high)) return outside(size, value);
        return context->given[i] = value, BUNDLE_OK;
    }
    return fail(BUNDLE_BAD_ARGUMENT, "the model has no size '%.200s'", name ? name : "");
}

/* The length of a dimension of an input or output, at these sizes. */
static int64_t length_of(const tw_named *port, int dim, const int64_t *sizes) {
    const int64_t *program = port->program;
    int64_t length = 0;
    for (int d = 0; d <= dim; d++) length = evaluate(network, &program, sizes);
    return length;
}

/* Each size is the least that makes its dimension long enough. Then all must agree. */
static bundle_status solve(const bundle_context *context, int64_t *sizes) {
    for (int i = 0; i < network->size_count; i++) sizes[i] = network->sizes[i].low;
    for (const tw_source *s = exported.sources; s < exported.sources + network->size_count; s++) {
        const bundle_size *size = &network->sizes[s->size];
        if ((sizes[s->size] = context->given[s->size]) >= 0) continue;
        if (s->input < 0)
            return fail(BUNDLE_BAD_ARGUMENT, "no input gives the size %s; set it by name", size->name);
        const tw_named *input = &all_ports[s->input];
        int64_t low = size->low, high = size->high;
        while (sizes[s->size] = low + (high - low) / 2, low < high) {
            if (length_of(input, s->dim, sizes) < context->tensors[input->argument].shape[s->dim])
                low = sizes[s->size] + 1;
            else high = sizes[s->size];
        }
    }
    for (const tw_named *input = all_ports; input < all_outputs; input++) {
        const int64_t *shape = context->tensors[input->argument].shape;
        for (int d = 0; d < input->port.rank; d++) {
            if (length_of(input, d, sizes) == shape[d]) continue;
            char text[MESSAGE], known[MESSAGE];
            return fail(BUNDLE_BAD_ARGUMENT, "%s has shape %s; expected %s, and this call is%s",
                        input->port.name, shape_text(text, shape, input->port.rank),
                        input->expected, sizes_text(known, network, sizes));
        }
    }
    return BUNDLE_OK;
}

/* ---- Running ---- */

static bundle_status copy_ports(bundle_context *context, const tw_named *ports, int count) {
    int error = 0;
    for (int i = 0; ON_DEVICE && i < count && !error; i++) {
        const held *t = &context->tensors[ports[i].argument];
        int up = ports == all_ports;
        if (t->bytes) error = device_copy(t->device, t->host, t->bytes, up, context->options.stream);
    }
    return from_driver(error);
}

static bundle_status run_network(bundle_context *context, const int64_t *sizes) {
    const bundle_model *model = context->model;
    bundle_status status = BUNDLE_OK;
    for (const tw_named *p = all_outputs; p < all_outputs + MODEL_OUTPUTS && !status; p++) {
        held *tensor = &context->tensors[p->argument];
        for (int d = 0; d < p->port.rank; d++) tensor->shape[d] = length_of(p, d, sizes);
        status = hold(tensor, bytes_of(network, p->argument, sizes));
    }
    void *pointers[MOST_ARGUMENTS];
    for (int i = 0; i < tensors_of(network); i++) {
        const held *tensor = &context->tensors[i];
        pointers[i] = model->pointers[i] ?: tensor->device ?: tensor->host;
    }
    point_at(network, sizes, pointers + tensors_of(network));
    const tw_step *run = &model->variant->run;
    if (!status) status = copy_ports(context, all_ports, MODEL_INPUTS);
    if (!status)
        status = run_step(network, model->variant, run, pointers, model->packed - run->offset,
                          &context->options);
    if (!status) status = copy_ports(context, all_outputs, MODEL_OUTPUTS);
    if (!ON_DEVICE || status) return status;
    return from_driver(device_wait(context->options.stream));
}

/* Whether the cache can take a call. If so, `past` and `batch` are what it holds after that. */
static bundle_status admit(const bundle_context *context, const int64_t *sizes, int64_t *past,
                           int64_t *batch) {
    const int64_t *program = exported.cache.program;
    long long tokens = evaluate(network, &program, sizes), capacity = exported.cache.capacity;
    *past = context->past + tokens, *batch = evaluate(network, &program, sizes);
    if (*past > capacity)
        return fail(BUNDLE_CACHE_FULL, "the cache is full: it holds %lld of %lld tokens, and this "
                    "call adds %lld; reset the context", (long long)context->past, capacity, tokens);
    if (context->past && *batch != context->batch)
        return fail(BUNDLE_BAD_ARGUMENT, "the cache holds a batch of %lld, and this call has %lld; "
                    "reset the context", (long long)context->batch, (long long)*batch);
    return BUNDLE_OK;
}

bundle_status bundle_context_run(bundle_context *context) {
    if (!context) return fail(BUNDLE_BAD_ARGUMENT, "the context is NULL");
    context->has_run = 0;
    for (const tw_named *input = all_ports; input < all_outputs; input++)
        if (!context->tensors[input->argument].is_set)
            return fail(BUNDLE_BAD_ARGUMENT, "the input %s is not set", input->port.name);
    int64_t sizes[MOST_FORMS], past = 0, batch = 0;
    if (exported.cache.capacity) context->given[exported.cache.past] = context->past;
    bundle_status status = solve(context, sizes);
    if (!status && exported.cache.capacity) status = admit(context, sizes, &past, &batch);
    if (status || (status = enter(context->model->anchor))) return status;
    double start = verbose ? milliseconds() : 0;
    status = run_network(context, sizes);
    leave();
    if (verbose && !status) log_call(network, sizes, milliseconds() - start);
    if (!status) context->past = past, context->batch = batch;
    context->has_run = !status;
    return status;
}

bundle_status bundle_get_output(const bundle_context *context, const char *name,
                                bundle_tensor *tensor) {
    if (!context || !tensor) return fail(BUNDLE_BAD_ARGUMENT, "the context or tensor is NULL");
    const tw_named *output = port_named(name, all_outputs, MODEL_OUTPUTS, "output");
    if (!output) return BUNDLE_BAD_ARGUMENT;
    if (!context->has_run) return fail(BUNDLE_BAD_ARGUMENT, "there is no output until a run succeeds");
    const held *own = &context->tensors[output->argument];
    *tensor = (bundle_tensor){output->port.type, output->port.rank, own->shape, own->host, own->bytes};
    return BUNDLE_OK;
}

/* ---- The self-check ---- */

static bundle_status try_network(const bundle_model *model, const tw_probe *probe) {
    bundle_context *context;
    bundle_status status = bundle_context_open(model, NULL, &context);
    for (const tw_named *p = all_ports; p < all_outputs && !status; p++) {
        held *tensor = &context->tensors[p->argument];
        if (!(status = hold(tensor, bytes_of(network, p->argument, probe->sizes))))
            fill(tensor->host, tensor->bytes, probe->patterns[p->argument]);
    }
    if (!status) status = run_network(context, probe->sizes);
    void *results[MOST_ARGUMENTS];
    for (int i = 0; i < MOST_ARGUMENTS && !status; i++) results[i] = context->tensors[i].host;
    if (!status) status = compare(network, model->variant, probe, results);
    bundle_context_close(context);
    return status;
}

bundle_status bundle_model_self_check(const bundle_model *model) {
    if (!model) return fail(BUNDLE_BAD_ARGUMENT, "the model is NULL");
    bundle_status status = verify_weights(model->file);
    if (status || (status = enter(model->anchor))) return status;
    for (int v = 0; v < network->variant_count && !status; v++) {
        const tw_variant *variant = &network->variants[v];
        bundle_model other = {0};
        if (!runs_here(variant->features)) continue;
        if (variant != model->variant) status = load(&other, model->file, variant);
        for (int p = 0; p < network->probe_count && !status; p++)
            status = try_network(other.file ? &other : model, &network->probes[p]);
        unload(&other);
    }
    leave();
    return status ? status : check_kernels(network);
}
