/* Finding a kernel by its text or its dimensions. */
#include <ctype.h>
#include <fcntl.h>
#include <unistd.h>

/* What a text or dimensions give each of a kernel's forms: -1 for nothing. */
typedef struct {
    int64_t values[MOST_FORMS];
} lengths;

static lengths no_lengths(void) {
    lengths none;
    return memset(&none, 0xff, sizeof none), none;
}

static int give(lengths *found, int form, int64_t value) {
    if (found->values[form] < 0) found->values[form] = value;
    return found->values[form] == value;
}

static int has_all_sizes(const bundle_kernel *kernel, const lengths *found) {
    int i = 0;
    while (i < kernel->size_count && found->values[i] >= 0) i++;
    return i == kernel->size_count;
}

/* Whether they are within their bounds, and those that follow from the sizes do. */
static int can_be(const bundle_kernel *kernel, const lengths *found) {
    for (int i = 0; i < kernel->form_count; i++) {
        const int64_t value = found->values[i], *program = kernel->forms[i].program;
        if (value < 0) continue;
        if (value < kernel->forms[i].low || value > kernel->forms[i].high) return 0;
        if (has_all_sizes(kernel, found) && evaluate(kernel, &program, found->values) != value)
            return 0;
    }
    return 1;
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

static int same_word(const char *pattern, const char *word, lengths *found) {
    lengths own = *found;
    for (; *pattern && *pattern != ' '; pattern++) {
        if (*pattern == '*' && pattern[1] & 128) {
            int form = *++pattern & 127;
            if (*word == '*') word++;
            else if (!isdigit((unsigned char)*word) || !give(&own, form, take_number(&word)))
                return 0;
        } else if (tolower((unsigned char)*pattern) != tolower((unsigned char)*word++)) return 0;
    }
    if (!strchr(SPACES, *word)) return 0;
    return *found = own, 1;
}

/* Whether the text has the pattern's words and no others. */
static int spells(const char *pattern, const char *text, lengths *found) {
    const char *rest = text += strspn(text, SPACES "-");
    *found = no_lengths();
    for (; *pattern; pattern = next_word(pattern), rest = next_word(rest)) {
        const char *word = text;
        while (*word && !same_word(pattern, word, found)) word = next_word(word);
        if (!*word) return 0;
    }
    return !*rest;
}

static int is_spelled(const bundle_kernel *kernel, const char *text, lengths *found) {
    for (const char *const *spelling = kernel->spellings; *spelling; spelling++)
        if (spells(*spelling, text, found)) return 1;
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

static bundle_status answer(const bundle_kernel *found, const lengths *given, int flags,
                            const bundle_kernel **kernel) {
    if (require_variant(found)) return BUNDLE_UNSUPPORTED_CPU;
    const char *match = bundle_describe_at(found, given->values)->match;
    if (!found->measured_here) note_miss(problem_of(found));
    if (flags & BUNDLE_STRICT && strcmp(match, "exact"))
        return fail(BUNDLE_NOT_FOUND, "the match for %s on %s is %s, not exact", problem_of(found),
                    host_model, match);
    *kernel = found;
    return BUNDLE_OK;
}

bundle_status bundle_find(const char *problem, int flags, const bundle_kernel **kernel) {
    return bundle_find_sizes(problem, flags, kernel, NULL, 0);
}

/* Export puts kernels of one shape before those with ranges, so they are found first. */
bundle_status bundle_find_sizes(const char *problem, int flags, const bundle_kernel **kernel,
                                int64_t *sizes, int count) {
    if (!problem || !kernel) return fail(BUNDLE_BAD_ARGUMENT, "the problem or kernel is NULL");
    const bundle_kernel *beyond = *kernel = NULL;
    lengths found;
    for (const bundle_kernel *each = all_kernels; each < all_kernels + KERNELS; each++) {
        if (!is_spelled(each, problem, &found)) continue;
        if (!can_be(each, &found)) {
            beyond = each;
            continue;
        }
        for (int i = 0; sizes && i < count; i++)
            sizes[i] = i < each->size_count ? found.values[i] : -1;
        return answer(each, &found, flags, kernel);
    }
    note_miss(problem);
    if (beyond)
        return fail(BUNDLE_NOT_FOUND, "the sizes of %s are outside the ranges of %s", problem,
                    problem_of(beyond));
    for (int i = 0; i < KERNELS; i++)
        if (strstr(problem, strrchr(problem_of(&all_kernels[i]), ' ')))
            return fail(BUNDLE_NOT_FOUND, "the bundle has no kernel for %s; a similar one is %s",
                        problem, problem_of(&all_kernels[i]));
    return fail(BUNDLE_NOT_FOUND, "the bundle has no kernel for %s; manifest.json lists its %d",
                problem, KERNELS);
}

/* ---- By dimensions ---- */

static int has_dims(const bundle_kernel *kernel, const int64_t *dims, int count, lengths *found) {
    if (count != kernel->dim_count) return 0;
    *found = no_lengths();
    for (int d = 0; d < count; d++) {
        int64_t own = kernel->dims[d];
        if (own >= 0 ? dims[d] != own : dims[d] != BUNDLE_ROWS && dims[d] < 0) return 0;
        if (own < 0 && dims[d] >= 0 && !give(found, -1 - own, dims[d])) return 0;
    }
    return can_be(kernel, found);
}

bundle_status bundle_find_dims(const char *driver, const int64_t *dims, int count, int flags,
                               const bundle_kernel **kernel) {
    if (!driver || !dims || !kernel)
        return fail(BUNDLE_BAD_ARGUMENT, "the driver, dims or kernel is NULL");
    const bundle_kernel *found = *kernel = NULL;
    lengths given, other;
    for (const bundle_kernel *each = all_kernels; each < all_kernels + KERNELS; each++) {
        if (strcmp(each->driver, driver) || !has_dims(each, dims, count, &other)) continue;
        /* A kernel of one shape and a range that covers it are the same problem. */
        if (found && (found->size_count || !is_spelled(each, problem_of(found), &other)))
            return fail(BUNDLE_AMBIGUOUS,
                        "both %s and %s have these dimensions; find one by its text",
                        problem_of(found), problem_of(each));
        if (!found) found = each, given = other;
    }
    if (!found) return fail(BUNDLE_NOT_FOUND, "the bundle has no %s with these dimensions", driver);
    return answer(found, &given, flags, kernel);
}
