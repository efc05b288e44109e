/* Timing from C, so that Python's cost is no part of a measurement. Bundles leave this out. */
#include <time.h>

#include "runtime.h"

/* Seconds for `calls` calls that take the `count` argument sets in turn, beginning with `next`.
   Negative if memory ran out. */
double tw_time(const tw_routine *routine, void *const *const *sets, int64_t count, int64_t next,
               int64_t calls, const tw_team *team) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (; calls > 0; calls--) {
        if (tw_execute(routine, sets[next], team, NULL)) return -1;
        if (++next == count) next = 0;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
}

static _Thread_local double *next_mark;

/* A region for one thread, which under OpenMP is the caller. */
static void mark(void *const *arguments, void *shared, void *own, int64_t part, int64_t parts) {
    (void)arguments, (void)shared, (void)own, (void)part, (void)parts;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *next_mark++ = (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* One call. `marks` gets the time before each region, and after the last. */
int tw_trace(const tw_routine *routine, void *const *arguments, const tw_team *team,
             double *marks) {
    tw_routine marked = *routine;
    tw_region regions[marked.region_count = 2 * routine->region_count + 1];
    for (int64_t i = 0; i < marked.region_count; i++)
        regions[i] = i % 2 ? routine->regions[i / 2] : (tw_region){mark, 1};
    marked.regions = regions, next_mark = marks;
    return tw_execute(&marked, arguments, team, NULL);
}
