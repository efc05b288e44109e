/* What export writes about each kernel, for the rest of a bundle to read. None of it is public. */

/* Bytes before packed weights, or after those on a device. The first eight are their layout. */
enum { HEADER = 64 };

/* A routine's argument is one of the kernel's, by index, or one of these. */
enum { SLOT_PACKED = -1, SLOT_STREAM = -2, SLOT_STATUS = -3 };

/* A feature is a bit of a word that CPUID gives, or of the entry `leaf` of the auxiliary vector.
   `state` has the bits of XCR0 that it needs. In a set of features, bit i is all_features[i]. */
typedef struct {
    unsigned leaf, subleaf, reg, bit, state;
} tw_feature;

typedef struct {
    const char *name;
    uint64_t features;
} tw_target;

/* A routine, with a slot for each of its arguments. `offset` locates its packed weights. */
typedef struct {
    tw_routine routine;
    const short *slots;
    int slot_count;
    size_t offset;
} tw_step;

/* A record, measured `at` a sample point if that is set: info[1] if it holds here. As a part of a
   range, it describes the calls in which none of the kernel's measures is over its limit. */
typedef struct {
    const int64_t *at, *limits;
    bundle_info info[2];
} tw_part;

/* A kernel for one target, as tuned on one machine. Its packed weights hold what `pack` makes, and
   at copies[i], unless that is 0, argument i as it is. Only a range has `parts`. */
typedef struct {
    uint64_t features;
    const char *machine;
    tw_step run;
    const tw_step *pack;
    const size_t *copies;
    tw_part whole;
    const tw_part *parts;
} tw_variant;

/* A length that depends on the sizes, with its bounds. A kernel's first are its sizes themselves. */
typedef struct {
    int64_t low, high;
    const int64_t *program;
} tw_form;

/* An element of an output, and the least and greatest right bit patterns, as `ordered` ranks. */
typedef struct {
    int argument;
    int64_t offset, low, high;
} tw_sample;

/* Bytes to repeat all over an input. */
typedef struct {
    const char *bytes;
    int length;
} tw_pattern;

typedef struct {
    const int64_t *sizes;
    const tw_pattern *patterns;
    const tw_sample *samples;
    int sample_count;
} tw_probe;

struct bundle_kernel {
    const char *const *spellings; /* NULL ends them; `*` and the byte 128 + i are forms[i] */
    const char *driver;
    const int64_t *dims; /* -1 - i is forms[i] */
    int dim_count;
    const bundle_argument *arguments;
    int argument_count; /* with the sizes */
    const bundle_size *sizes;
    int size_count;
    /* Programs (formula.h) over the sizes: for each tensor that varies, its bytes, shape and
       strides; and the measures by which parts are told apart. */
    const int64_t *const *shapes, *measures;
    int measure_count;
    const tw_form *forms;
    int form_count;
    int in_place; /* the output may be the very memory of the first input */
    const tw_variant *variants; /* the preferred target first */
    int variant_count;
    const tw_probe *probes;
    int probe_count, unchecked;
    const char *kernel_lines; /* what a graph's verbose line is preceded by */
    /* Set at load. `chosen` is NULL if nothing runs here. */
    const tw_variant *chosen;
    int measured_here;
};

/* ---- A model ---- */

enum { MOST_RANK = 12 };

/* `program` gives its shape, which lies between `least` and `most`, and reads as `expected`. */
typedef struct {
    bundle_port port;
    int argument, element_bytes;
    const int64_t *program, *least, *most;
    const char *expected;
} tw_named;

/* A variant's packed weights in the file. At offset 0, they are packed when it is opened. */
typedef struct {
    size_t offset, bytes;
} tw_stored;

typedef struct {
    int argument;
    size_t bytes;
} tw_state;

/* The dimension of an input that gives a size, once those before it are known; or input -1. */
typedef struct {
    int size, input, dim;
} tw_source;

/* A decoder's keys and values. The size at `past` is how many tokens a context holds. */
typedef struct {
    int64_t capacity; /* 0 if there is no cache */
    int past;
    const int64_t *program; /* gives the tokens that a call adds, and then its batch */
} tw_cache;

typedef struct {
    const char *file; /* NULL if the bundle has no model */
    uint64_t file_bytes, stamp;
    const size_t *plain; /* each argument's offset in the file, or 0 */
    const tw_stored *stored;
    const tw_state *states; /* one of no bytes ends them */
    const tw_source *sources;
    tw_cache cache;
} tw_network;
