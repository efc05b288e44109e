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

/* The code for up to `last_row` rows. Its record is for `rows`: info[1] if that holds here. */
typedef struct {
    int64_t rows, last_row;
    tw_step run;
    const tw_step *pack;
    bundle_info info[2];
} tw_part;

/* A kernel for one target, as tuned on one machine. Its packed weights hold what each of `packs`
   makes, and at copies[i], unless that is 0, argument i as it is. */
typedef struct {
    uint64_t features;
    const tw_part *parts;
    int part_count;
    const tw_step *packs;
    int pack_count;
    const size_t *copies;
} tw_variant;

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
    int64_t rows;
    const tw_pattern *patterns;
    const tw_sample *samples;
    int sample_count;
} tw_probe;

struct bundle_kernel {
    const char *const *spellings; /* NULL ends them; `*` stands for any number of rows */
    const char *driver;
    const int64_t *dims;
    int dim_count;
    const bundle_argument *arguments;
    int argument_count, has_rows;
    int in_place; /* the output may be the very memory of the first input */
    const tw_variant *variants; /* the preferred target first */
    int variant_count;
    const tw_probe *probes;
    int probe_count;
    const char *kernel_lines; /* what a graph's verbose line is preceded by */
    /* Set at load. `chosen` is NULL if nothing runs here. */
    const tw_variant *chosen;
    int measured_here;
};
