/* Errors, the choice of variants at load, and finding kernels. */
#include <ctype.h>
#include <fcntl.h>
#include <stdarg.h>
#include <strings.h>
#include <unistd.h>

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

static int was_measured_here(const tw_variant *variant) {
    for (int i = 0; i < variant->part_count; i++)
        if (!strcmp(variant->parts[i].info->machine, host_model)) return 1;
    return 0;
}

/* Of the first target that runs here: this processor's own winner, or else the first. */
static void choose_variant(bundle_kernel *kernel) {
    for (int i = 0; i < kernel->variant_count && !kernel->measured_here; i++) {
        const tw_variant *variant = &kernel->variants[i];
        if (!runs_here(variant->features)) continue;
        if (kernel->chosen && variant->features != kernel->chosen->features) break;
        kernel->measured_here = was_measured_here(variant);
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
                kernel->variants[kernel->variant_count - 1].parts->info->target, host_model,
                best_target(), host_note);
}

static inline const tw_part *part_for(const tw_variant *variant, int64_t rows) {
    const tw_part *part = variant->parts;
    while (rows > part->last_row) part++;
    return part;
}

int bundle_count(void) { return KERNELS; }

uint32_t bundle_identity(void) { return IDENTITY; }

const bundle_kernel *bundle_at(int index) {
    return index >= 0 && index < KERNELS ? &all_kernels[index] : NULL;
}

const bundle_info *bundle_describe(const bundle_kernel *kernel, int64_t rows) {
    if (!kernel) return NULL;
    const tw_part *part = part_for(kernel->chosen ? kernel->chosen : kernel->variants, rows);
    return &part->info[kernel->measured_here && (!kernel->has_rows || rows == part->rows)];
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

/* ---- By text ---- */

#define SPACES " \t\r\n"

static const char *next_word(const char *word) {
    word += strcspn(word, SPACES);
    return word + strspn(word, SPACES);
}

/* Not strtoll, which a recent glibc's headers rename to a function that an older one lacks. */
static int64_t take_number(const char **text) {
    int64_t number = 0;
    for (; isdigit((unsigned char)**text); ++*text)
        number = number < INT64_MAX / 10 ? 10 * number + (**text - '0') : INT64_MAX;
    return number;
}

static int same_word(const char *pattern, const char *word, int64_t *rows) {
    for (; *pattern && *pattern != ' '; pattern++) {
        if (*pattern == '*' && isdigit((unsigned char)*word)) *rows = take_number(&word);
        else if (tolower((unsigned char)*pattern) != tolower((unsigned char)*word++)) return 0;
    }
    return strchr(SPACES, *word) != NULL;
}

/* Whether the text has the pattern's words and no others. */
static int spells(const char *pattern, const char *text, int64_t *rows) {
    const char *rest = text += strspn(text, SPACES "-");
    for (; *pattern; pattern = next_word(pattern), rest = next_word(rest)) {
        const char *word = text;
        while (*word && !same_word(pattern, word, rows)) word = next_word(word);
        if (!*word) return 0;
    }
    return !*rest;
}

static int serves(const bundle_kernel *kernel, const char *text, int64_t *rows) {
    for (const char *const *spelling = kernel->spellings; *spelling; spelling++)
        if (spells(*spelling, text, rows)) return 1;
    return 0;
}

/* One write to a file opened for appending, so that lines from many processes stay whole. */
static void note_miss(const char *text) {
    const char *path = getenv("TILEWRIGHT_MISSES");
    size_t length = strlen(text);
    char *line = path && *path ? malloc(length + 1) : NULL;
    if (!line) return;
    for (size_t i = 0; i < length; i++) line[i] = iscntrl((unsigned char)text[i]) ? ' ' : text[i];
    line[length] = '\n';
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0 || write(file, line, length + 1) < 0) perror(path);
    if (file >= 0) close(file);
    free(line);
}

static bundle_status answer(const bundle_kernel *found, int64_t rows, int flags,
                            const bundle_kernel **kernel) {
    if (require_variant(found)) return BUNDLE_UNSUPPORTED_CPU;
    const char *match = bundle_describe(found, rows)->match;
    if (!found->measured_here) note_miss(problem_of(found));
    if (flags & BUNDLE_STRICT && strcmp(match, "exact"))
        return fail(BUNDLE_NOT_FOUND, "the match for %s on %s is %s, not exact", problem_of(found),
                    host_model, match);
    *kernel = found;
    return BUNDLE_OK;
}

/* Export puts kernels of one shape before those with run-time rows, so they are found first. */
bundle_status bundle_find(const char *problem, int flags, const bundle_kernel **kernel) {
    if (!problem || !kernel) return fail(BUNDLE_BAD_ARGUMENT, "the problem or kernel is NULL");
    *kernel = NULL;
    int64_t rows = 0;
    for (int i = 0; i < KERNELS; i++)
        if (serves(&all_kernels[i], problem, &rows))
            return answer(&all_kernels[i], rows, flags, kernel);
    note_miss(problem);
    for (int i = 0; i < KERNELS; i++)
        if (strstr(problem, strrchr(problem_of(&all_kernels[i]), ' ')))
            return fail(BUNDLE_NOT_FOUND, "the bundle has no kernel for %s; a similar one is %s",
                        problem, problem_of(&all_kernels[i]));
    return fail(BUNDLE_NOT_FOUND, "the bundle has no kernel for %s; manifest.json lists its %d",
                problem, KERNELS);
}

/* ---- By dimensions ---- */

static int has_dims(const bundle_kernel *kernel, const int64_t *dims, int count, int64_t *rows) {
    if (count != kernel->dim_count) return 0;
    for (int d = 0; d < count; d++) {
        if (kernel->dims[d] == BUNDLE_ROWS && dims[d] >= 0) *rows = dims[d];
        else if (kernel->dims[d] != dims[d]) return 0;
    }
    return 1;
}

bundle_status bundle_find_dims(const char *driver, const int64_t *dims, int count, int flags,
                               const bundle_kernel **kernel) {
    if (!driver || !dims || !kernel)
        return fail(BUNDLE_BAD_ARGUMENT, "the driver, dims or kernel is NULL");
    const bundle_kernel *found = *kernel = NULL;
    int64_t rows = 0;
    for (const bundle_kernel *each = all_kernels; each < all_kernels + KERNELS; each++) {
        if (strcmp(each->driver, driver) || !has_dims(each, dims, count, &rows)) continue;
        /* A kernel of one shape and a range that covers it are the same problem. */
        if (found && (found->has_rows || !serves(each, problem_of(found), &rows)))
            return fail(BUNDLE_AMBIGUOUS,
                        "both %s and %s have these dimensions; find one by its text",
                        problem_of(found), problem_of(each));
        if (!found) found = each;
    }
    if (!found) return fail(BUNDLE_NOT_FOUND, "the bundle has no %s with these dimensions", driver);
    return answer(found, rows, flags, kernel);
}
