/* Times oneDNN from C, as runtime/c/timer.c times Tilewright. */
#include <time.h>

#include <oneapi/dnnl/dnnl.h>

typedef struct {
    const_dnnl_primitive_t primitive;
    const dnnl_exec_arg_t *arguments;
    int64_t argument_count;
} step;

/* Seconds for `calls` calls, each of `length` steps, that take the `count` sets in turn, beginning
   with `next`. Negative on failure. */
double time_steps(dnnl_stream_t stream, const step *steps, int64_t length, int64_t count,
                  int64_t next, int64_t calls) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (; calls > 0; calls--) {
        for (const step *s = steps + next * length; s < steps + (next + 1) * length; s++)
            if (dnnl_primitive_execute(s->primitive, stream, (int)s->argument_count, s->arguments))
                return -1;
        if (++next == count) next = 0;
    }
    dnnl_stream_wait(stream);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (double)(end.tv_sec - start.tv_sec) + 1e-9 * (double)(end.tv_nsec - start.tv_nsec);
}
