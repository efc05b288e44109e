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
