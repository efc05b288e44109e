/* Errors, the choice of variants at load, and listing kernels and their arguments. */
#include <stdarg.h>
#include <strings.h>

enum { KERNELS = sizeof all_kernels / sizeof *all_kernels, MESSAGE = 1024 };

/* A key rather than _Thread_local, which would make the library depend on the dynamic loader. */
static pthread_key_t message_key;
static int has_messages, verbose;

__attribute__((cold, format(printf, 2, 3))) static bundle_status fail(bundle_status status,
                                                                      const char *format, ...) {
    char *message = has_messages ? pthread_getspecific(message_key) : NULL;
    if (has_messages && !message) pthread_setspecific(message_key, message = malloc(MESSAGE));
    va_list values;
    va_start(values, format);
    if (message) vsnprintf(message, MESSAGE, format, values);
    va_end(values);
    return status;
}

const char *bundle_message(void) {
    const char *message = has_messages ? pthread_getspecific(message_key) : NULL;
    return message ? message : "";
}

static const char *problem_of(const bundle_kernel *kernel) { return kernel->spellings[0]; }

/* Of the first target that runs here: this processor's own winner, or else the first. */
static void choose_variant(bundle_kernel *kernel) {
    for (int i = 0; i < kernel->variant_count && !kernel->measured_here; i++) {
        const tw_variant *variant = &kernel->variants[i];
        if (!runs_here(variant->features)) continue;
        if (kernel->chosen && variant->features != kernel->chosen->features) break;
        kernel->measured_here = *variant->machine && !strcmp(variant->machine, host_model);
        if (!kernel->chosen || kernel->measured_here) kernel->chosen = variant;
    }
}

__attribute__((constructor(102))) static void choose_variants(void) {
    has_messages = pthread_key_create(&message_key, free) == 0;
    const char *setting = getenv("TILEWRIGHT_VERBOSE");
    verbose = setting && *setting && strcmp(setting, "0");
    inspect_host();
    for (int i = 0; i < KERNELS; i++) choose_variant(&all_kernels[i]);
}

static bundle_status require_variant(const bundle_kernel *kernel) {
    if (!kernel) return fail(BUNDLE_BAD_ARGUMENT, "the kernel is NULL");
    if (kernel->chosen) return BUNDLE_OK;
    return fail(BUNDLE_UNSUPPORTED_CPU,
                "%s needs %s at least, but %s runs %s%s; export it for that", problem_of(kernel),
                kernel->variants[kernel->variant_count - 1].whole.info->target, host_model,
                best_target(), host_note);
}

int bundle_count(void) { return KERNELS; }

uint32_t bundle_identity(void) { return IDENTITY; }

const bundle_kernel *bundle_at(int index) {
    return index >= 0 && index < KERNELS ? &all_kernels[index] : NULL;
}

const bundle_argument *bundle_argument_at(const bundle_kernel *kernel, int index) {
    return kernel && index >= 0 && index < kernel->argument_count ? &kernel->arguments[index]
                                                                  : NULL;
}

int bundle_argument_index(const bundle_kernel *kernel, const char *name) {
    for (int i = 0; kernel && name && i < kernel->argument_count; i++)
        if (!strcmp(kernel->arguments[i].name, name)) return i;
    return -1;
}
