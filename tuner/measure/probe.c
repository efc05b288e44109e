/* The machine's limits: arithmetic with nothing to wait for, and reading with nothing to do.
 * START prepares the registers, STEP is assembly for one round, and END gives them back. */
#include <omp.h>
#include <stdint.h>

/* Eight AMX tiles of 16 rows of 64 bytes. */
const uint8_t tile_config[64] = {
    1, [16] = 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0,
    [48] = 16, 16, 16, 16, 16, 16, 16, 16,
};

/* Not inlined, so that no value of the caller's is in a vector register. */
__attribute__((noinline)) static void compute(int64_t rounds) {
    __asm__ volatile(START : : "r"(tile_config) : "memory");
    for (int64_t i = 0; i < rounds; i++) __asm__ volatile(STEP : :);
    __asm__ volatile(END : :);
}

double arithmetic(int threads, int64_t rounds) {
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    compute(rounds);
    return omp_get_wtime() - start;
}

typedef uint64_t vector __attribute__((vector_size(VECTOR_BYTES)));

/* Each thread reads its own share of `data`, which is aligned to a vector. */
double stream(int threads, const vector *data, int64_t bytes, int64_t passes) {
    int64_t share = bytes / threads / (4 * VECTOR_BYTES) * 4;
    double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        const volatile vector *own = data + omp_get_thread_num() * share;
        for (int64_t pass = 0; pass < passes; pass++)
            for (int64_t i = 0; i < share; i += 4) {
                vector sum = own[i] + own[i + 1] + own[i + 2] + own[i + 3];
                (void)sum;
            }
    }
    return omp_get_wtime() - start;
}
