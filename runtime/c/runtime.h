/* The runtime under every kernel, in tuning, in `compile` and in a bundle: threads and scratch. */
#ifndef TILEWRIGHT_RUNTIME_H
#define TILEWRIGHT_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

/* A bundle includes runtime.c and makes this `static`, so that it exports only its own names. */
#ifndef TW_LINKAGE
#define TW_LINKAGE
#endif

/* Parallel regions and routines are as runtime/module.py describes them. */
typedef struct {
    void (*function)(void *const *arguments, void *shared, void *own, int64_t part, int64_t parts);
    int64_t threads;
} tw_region;

typedef struct {
    const tw_region *regions;
    int64_t region_count;
    int64_t threads; /* of the widest region */
    size_t shared_bytes, own_bytes;
    /* If set, formulas for those two, and for whether threads share the call (formula.h). */
    const int64_t *needs;
} tw_routine;

/* The caller's thread pool: runs task(work, part) for each part in [0, parts), then returns. */
typedef void (*tw_parallel_for)(void *pool, void (*task)(void *work, int64_t part), void *work,
                                int64_t parts);

typedef struct {
    int64_t threads;              /* at least 1 */
    tw_parallel_for parallel_for; /* NULL for OpenMP */
    void *pool;
} tw_team;

/* The routine as it is for the sizes among these arguments. */
TW_LINKAGE tw_routine tw_sized(const tw_routine *routine, void *const *arguments);

TW_LINKAGE size_t tw_scratch_size(const tw_routine *routine, int64_t threads);

/* `scratch` is 64-byte aligned, or NULL to use the calling thread's. Non-zero: out of memory. */
TW_LINKAGE int tw_execute(const tw_routine *routine, void *const *arguments, const tw_team *team,
                          void *scratch);

#endif
