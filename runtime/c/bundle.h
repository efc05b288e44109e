/* Kernels exported by Tilewright. manifest.json lists them.
 *
 *     const bundle_kernel *kernel;
 *     if (bundle_find("matmul 128x768:768x768", 0, &kernel)) puts(bundle_message());
 *     void *packed = aligned_alloc(64, bundle_describe(kernel, 0)->packed_bytes);
 *     void *arguments[] = {src, wei, dst};
 *     bundle_pack(kernel, arguments, packed, NULL);   // once
 *     bundle_run(kernel, arguments, packed, NULL);    // as often as you like
 *
 * Every function may be called from many threads at once, and after fork.
 */
#ifndef BUNDLE_H_INCLUDED
#define BUNDLE_H_INCLUDED

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    BUNDLE_OK = 0,
    BUNDLE_NOT_FOUND = 1,
    BUNDLE_AMBIGUOUS = 2,
    BUNDLE_UNSUPPORTED_CPU = 3,
    BUNDLE_BAD_ARGUMENT = 4,
    BUNDLE_WRONG_LAYOUT = 5,
    BUNDLE_NO_MEMORY = 6,
    BUNDLE_WRONG_RESULT = 7,
    BUNDLE_DEVICE_ERROR = 8,
    BUNDLE_UNCHECKED = 9,
    BUNDLE_BAD_FILE = 10,
    BUNDLE_CACHE_FULL = 11
} bundle_status;

/* What went wrong in the latest call that failed on this thread. */
const char *bundle_message(void);

/* ---- Finding kernels ---- */

typedef struct bundle_kernel bundle_kernel;

/* A flag: refuse a kernel whose config was not measured on this model of processor. */
#define BUNDLE_STRICT 1

int bundle_count(void);
const bundle_kernel *bundle_at(int index); /* NULL past the end */

/* By a problem's text as it was exported. Its options may come in any order. A problem with ranges
   is also found by the text of any call, with a number or a `*` in place of each size. */
bundle_status bundle_find(const char *problem, int flags, const bundle_kernel **kernel);

/* The same, and sets the first `count` of the kernel's `sizes` as the text has them, or to -1. */
bundle_status bundle_find_sizes(const char *problem, int flags, const bundle_kernel **kernel,
                                int64_t *sizes, int count);

/* By the dimensions of src followed by those of wei: {M, K, K, N} for a "matmul". If two
   problems have them, in whatever layouts or types, the result is BUNDLE_AMBIGUOUS. */
bundle_status bundle_find_dims(const char *driver, const int64_t *dims, int count, int flags,
                               const bundle_kernel **kernel);

/* ---- Reading them. The library owns these structures, and may add fields at their ends. ---- */

typedef struct {
    const char *problem;
    const char *target, *instructions;
    const char *config;   /* "schedule=NAME knob=value ..." */
    const char *match;    /* "exact"; "nearest": measured at other sizes or elsewhere; "default" */
    const char *machine;  /* the processor that it was measured on, or "" */
    double seconds;       /* a call took this there, or 0 */
    int threads;          /* it was tuned for this many */
    int argument_count;
    size_t packed_bytes;  /* a multiple of 64; 0 if the kernel has no weights */
    uint64_t layout;      /* packed weights can be reused wherever this is the same */
} bundle_info;

/* A size that each call gives. A kernel's last arguments point to its sizes, as int64_t. Where a
   function takes an array of `sizes`, they are in the same order. */
typedef struct {
    const char *name;
    int64_t low, high;
} bundle_size;

const bundle_size *bundle_size_at(const bundle_kernel *kernel, int index); /* NULL past the end */

/* What runs on this host at these sizes; for NULL, the kernel as a whole. */
const bundle_info *bundle_describe_at(const bundle_kernel *kernel, const int64_t *sizes);

/* The same, with `rows` for the size of a kernel that has just one. Any other ignores it. */
const bundle_info *bundle_describe(const bundle_kernel *kernel, int64_t rows);

/* In a shape, a length that depends on the sizes. `bundle_argument_shape` gives it. */
#define BUNDLE_ROWS (-1)

/* Strides and bytes follow the one size, "rows", of a kernel that has just one. They are -1 where
   they vary in any other way. */
typedef struct {
    const char *name;
    const char *type;                     /* "f32", "bf16", "s4" (low nibble first), ... */
    int rank;
    const int64_t *shape;                 /* of the physical array, if the layout is blocked */
    const int64_t *strides, *row_strides; /* in elements: strides[d] + rows * row_strides[d] */
    int64_t bytes, row_bytes;             /* its size: bytes + rows * row_bytes */
    int read, written;
    int packed;                           /* bundle_pack reads it, in place of bundle_run */
    const void *fallback;                 /* if set, this is used when the argument is NULL */
} bundle_argument;

const bundle_argument *bundle_argument_at(const bundle_kernel *kernel, int index); /* or NULL */
int bundle_argument_index(const bundle_kernel *kernel, const char *name);          /* or -1 */

/* An argument at these sizes: `rank` lengths, `rank` strides, and its bytes. Each may be NULL. */
bundle_status bundle_argument_shape(const bundle_kernel *kernel, int index, const int64_t *sizes,
                                    int64_t *shape, int64_t *strides, int64_t *bytes);

/* ---- Running them ---- */

/* Zero every field that you do not set. NULL stands for all zeros. */
typedef struct {
    int threads; /* by default, as many as were tuned for, within OpenMP's limit */
    /* Your pool instead of OpenMP: call task(work, part) for each part in [0, parts), in any
       order or at once, and return when all have ended. */
    void (*parallel_for)(void *pool, void (*task)(void *work, int64_t part), void *work,
                         int64_t parts);
    void *pool;
    void *scratch; /* 64-byte aligned; by default each calling thread keeps and reuses its own */
    size_t scratch_bytes;
    void *stream; /* on a GPU: a CUstream, or the cl_command_queue of the arguments' context */
    void *reserved[2];
} bundle_options;

/* Enough scratch for any call of the kernel with these options. */
size_t bundle_scratch_bytes(const bundle_kernel *kernel, const bundle_options *options);

/* Enough for a call at these sizes, which may be far less. 0 if one is outside its range. */
size_t bundle_scratch_bytes_at(const bundle_kernel *kernel, const int64_t *sizes,
                               const bundle_options *options);

/* `arguments` has one pointer for each argument, aligned to its element. Packing reads only those
   marked `packed`, and fills `packed_bytes` at the 64-byte aligned `packed`.
   In an OpenCL bundle each tensor, and `packed`, is a cl_mem. */
bundle_status bundle_pack(const bundle_kernel *kernel, void *const *arguments, void *packed,
                          const bundle_options *options);

/* Whether bytes that were saved, perhaps elsewhere, are this kernel's packed weights here.
   In a CUDA bundle they may be on the host or on a GPU, whose work this waits for. In an OpenCL
   bundle they are on the host. */
bundle_status bundle_verify(const bundle_kernel *kernel, const void *packed, size_t bytes);

/* If `packed` is NULL, the weights are packed for this call. An output may overlap an input. */
bundle_status bundle_run(const bundle_kernel *kernel, void *const *arguments, const void *packed,
                         const bundle_options *options);

/* Run all the code that this host can, and compare samples with references stored at export.
   If all that is right but a kernel has no reference, the result is BUNDLE_UNCHECKED. So it is
   for a model, which needs its weights: see `bundle_model_self_check`. */
bundle_status bundle_self_check(void);

/* A checksum of the manifest's description of the kernels. */
uint32_t bundle_identity(void);

/* ---- A whole model, if the bundle has one ----
 *
 *     bundle_model *model;
 *     bundle_context *context;
 *     bundle_tensor result;
 *     bundle_model_open("path/to/bundle", &model);
 *     bundle_context_open(model, NULL, &context);
 *     bundle_set_input(context, "input_ids", "s64", (int64_t[]){1, 12}, 2, ids);
 *     bundle_context_run(context);
 *     bundle_get_output(context, "last_hidden_state", &result);
 *
 * Any number of contexts run at once over one model. Each serves one thread at a time.
 * Tensors are row-major and in the host's memory, in a GPU's bundle too.
 */

typedef struct bundle_model bundle_model;
typedef struct bundle_context bundle_context;

/* An input or output. The library owns it, and may add fields at its end. */
typedef struct {
    const char *name;     /* the model's own, in UTF-8 */
    const char *type;     /* "f32", "s64", ..., or "bool", which takes a byte */
    int rank;
    const int64_t *shape; /* -1 where it depends on the sizes */
    int64_t low, high;    /* the values that an input may hold; any, if low > high */
} bundle_port;

const bundle_port *bundle_input_at(int index); /* NULL past the end */
const bundle_port *bundle_output_at(int index);

/* The kernel that runs the model, for its sizes and its description. NULL if there is no model. */
const bundle_kernel *bundle_model_kernel(void);

/* Map the weights file in the bundle's folder. A GPU's bundle copies them to the device. */
bundle_status bundle_model_open(const char *folder, bundle_model **model);
void bundle_model_close(bundle_model *model); /* after its contexts */

/* The weights' checksum, the whole model against references stored at export, and other kernels. */
bundle_status bundle_model_self_check(const bundle_model *model);

/* A context holds inputs, outputs and the model's state, such as a key-value cache, which starts
   as zeros. It keeps a copy of the options. On a GPU it has its own stream, unless they name one. */
bundle_status bundle_context_open(const bundle_model *model, const bundle_options *options,
                                  bundle_context **context);
bundle_status bundle_context_reset(bundle_context *context); /* the state, to zeros */
void bundle_context_close(bundle_context *context);

/* Check and copy an input. It stays set for later runs. */
bundle_status bundle_set_input(bundle_context *context, const char *name, const char *type,
                               const int64_t *shape, int rank, const void *data);

/* For a size that no input's shape gives. -1 takes it back. */
bundle_status bundle_set_size(bundle_context *context, const char *name, int64_t value);

/* A decoder adds the call's tokens to its cache, or gives BUNDLE_CACHE_FULL and adds none. */
bundle_status bundle_context_run(bundle_context *context);

/* Its pointers are the context's, and last until the next run. */
typedef struct {
    const char *type;
    int rank;
    const int64_t *shape;
    const void *data;
    size_t bytes;
} bundle_tensor;

bundle_status bundle_get_output(const bundle_context *context, const char *name,
                                bundle_tensor *tensor);

#ifdef __cplusplus
}
#endif
#endif
