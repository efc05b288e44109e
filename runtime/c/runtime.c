#define _GNU_SOURCE
#include "runtime.h"
#include "formula.h"

#include <dlfcn.h>
#include <limits.h>
#include <linux/futex.h>
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LINE = 64, PAGE = 4096, HUGE_PAGE = 2 << 20, STACK_SCRATCH = 8192 };

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/* ---- Memory ---- */

/* Aligned to a cache line, with huge pages wherever one would be at least half full. */
static void *allocate(size_t bytes) {
    size_t huge = (bytes + HUGE_PAGE / 2) / HUGE_PAGE * HUGE_PAGE;
    void *memory;
    if (posix_memalign(&memory, huge ? HUGE_PAGE : LINE, huge > bytes ? huge : bytes)) return NULL;
    if (huge) madvise(memory, huge, MADV_HUGEPAGE);
    return memory;
}

/* Each calling thread keeps one block, which only grows and is freed when the thread ends. */
typedef struct {
    size_t bytes;
    int lent;
    _Alignas(LINE) char data[];
} block;

static pthread_key_t kept_block;
static int can_keep;

/* A pool that steals work may start a second call on a thread whose first is still waiting:
   the second gets a block of its own. */
static block *borrow(size_t bytes) {
    block *kept = can_keep ? pthread_getspecific(kept_block) : NULL, *found = kept;
    if (!kept || kept->lent || kept->bytes < bytes) {
        if (!(found = allocate(sizeof(block) + bytes))) return NULL;
        found->bytes = bytes;
        if (can_keep && !(kept && kept->lent) && !pthread_setspecific(kept_block, found))
            free(kept);
    }
    found->lent = 1;
    return found;
}

static void give_back(block *borrowed) {
    borrowed->lent = 0;
    if (!can_keep || borrowed != pthread_getspecific(kept_block)) free(borrowed);
}

/* Threads' scratch lies a page apart, so that one's prefetcher leaves the next one's alone. */
static size_t spaced(size_t bytes, int64_t parts) {
    return parts > 1 ? round_up(bytes, PAGE) : round_up(bytes, LINE);
}

TW_LINKAGE tw_routine tw_sized(const tw_routine *routine, void *const *arguments) {
    const int64_t *program = routine->needs, beyond_memory = INT64_C(1) << 50;
    tw_routine sized = *routine;
    if (!program) return sized;
    sized.shared_bytes = least(tw_evaluate(&program, arguments), beyond_memory);
    sized.own_bytes = least(tw_evaluate(&program, arguments), beyond_memory);
    if (tw_evaluate(&program, arguments) <= 0) sized.threads = 1;
    return sized;
}

TW_LINKAGE size_t tw_scratch_size(const tw_routine *routine, int64_t threads) {
    int64_t parts = least(routine->threads, threads);
    return spaced(routine->shared_bytes, parts) + parts * spaced(routine->own_bytes, parts);
}

/* ---- Fork ---- */

/* A child would wait for ever on the OpenMP threads of the thread that forked it. Dismissing them
   first lets both sides start new ones; with a runtime too old for that, the child runs serially.
   The name is looked up late because a linked one would refuse to load beside such a runtime. */
static int (*dismiss_threads)(int kind);
static int threads_survive, serial;
static int processors, waits_passively;

static void before_fork(void) {
    enum { PAUSE_SOFT = 1 };
    int dismissed = !serial && dismiss_threads && dismiss_threads(PAUSE_SOFT) == 0;
    __atomic_store_n(&threads_survive, !dismissed, __ATOMIC_RELAXED);
}

static void in_child(void) { serial = threads_survive; }

__attribute__((constructor(101))) static void start_runtime(void) {
    can_keep = pthread_key_create(&kept_block, free) == 0;
    dismiss_threads = (int (*)(int))dlsym(RTLD_DEFAULT, "omp_pause_resource_all");
    const char *policy = getenv("OMP_WAIT_POLICY");
    waits_passively = policy && !strcasecmp(policy, "passive");
    processors = omp_get_num_procs();
    pthread_atfork(before_fork, NULL, in_child);
}

/* ---- Threads ---- */

typedef struct {
    const tw_region *region;
    void *const *arguments;
    char *shared, *own;
    size_t own_step;
    int64_t parts;
} work;

static void run_part(void *opaque, int64_t part) {
    const work *w = opaque;
    w->region->function(w->arguments, w->shared, w->own + part * w->own_step, part, w->parts);
}

static void run_on_pool(const tw_routine *routine, work w, const tw_team *team) {
    for (int64_t i = 0; i < routine->region_count; i++) {
        w.region = &routine->regions[i];
        w.parts = least(w.region->threads, team->threads);
        if (w.parts == 1) run_part(&w, 0);
        else team->parallel_for(team->pool, run_part, &w, w.parts);
    }
}

/* In place of a barrier, which every thread would have to reach: a region opens when the last part
   of the one before ends, and a thread waits only for the next region that has a part for it. */
enum { SPINS = 200000, CROWDED_SPINS = 100, CHANNELS = 32 };

typedef struct {
    _Alignas(LINE) int64_t ended; /* parts, of all regions so far */
    _Alignas(LINE) uint32_t open; /* the region that may run */
    _Alignas(LINE) uint32_t sleeping[CHANNELS]; /* by the region that they wait for */
} progress;

static void await_region(progress *p, uint32_t region, int spins) {
    for (; spins > 0; spins--) {
        if (__atomic_load_n(&p->open, __ATOMIC_ACQUIRE) == region) return;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
    uint32_t open, channel = region % CHANNELS;
    __atomic_add_fetch(&p->sleeping[channel], 1, __ATOMIC_SEQ_CST);
    while ((open = __atomic_load_n(&p->open, __ATOMIC_SEQ_CST)) != region)
        syscall(SYS_futex, &p->open, FUTEX_WAIT_BITSET_PRIVATE, open, NULL, NULL, 1u << channel);
    __atomic_sub_fetch(&p->sleeping[channel], 1, __ATOMIC_RELAXED);
}

static void open_region(progress *p, uint32_t region) {
    uint32_t channel = region % CHANNELS;
    __atomic_store_n(&p->open, region, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&p->sleeping[channel], __ATOMIC_SEQ_CST))
        syscall(SYS_futex, &p->open, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, 1u << channel);
}

/* The whole team starts even if fewer have work: libgomp ends the threads that a region leaves
   out, and the next full region, ours or PyTorch's, would pay to create them again. */
static void run_on_openmp(const tw_routine *routine, work w, const tw_team *team) {
    progress p = {0};
    int spins = waits_passively || team->threads > processors ? CROWDED_SPINS : SPINS;
#pragma omp parallel num_threads(team->threads) firstprivate(w, routine, spins)
    for (int64_t i = 0, due = 0, part = omp_get_thread_num(); i < routine->region_count; i++) {
        w.region = &routine->regions[i];
        w.parts = least(w.region->threads, omp_get_num_threads());
        due += w.parts;
        if (part >= w.parts) continue;
        if (i) await_region(&p, i, spins);
        run_part(&w, part);
        if (i + 1 < routine->region_count && __atomic_add_fetch(&p.ended, 1, __ATOMIC_ACQ_REL) == due)
            open_region(&p, i + 1);
    }
}

static inline void run_serially(const tw_routine *routine, void *const *arguments, char *scratch) {
    char *own = scratch + round_up(routine->shared_bytes, LINE);
    for (int64_t i = 0; i < routine->region_count; i++)
        routine->regions[i].function(arguments, scratch, own, 0, 1);
}

static __attribute__((noinline)) int execute_large(const tw_routine *routine,
                                                   void *const *arguments, const tw_team *team,
                                                   char *scratch) {
    block *borrowed = NULL;
    if (!scratch) {
        if (!(borrowed = borrow(tw_scratch_size(routine, team->threads)))) return 1;
        scratch = borrowed->data;
    }
    int64_t parts = least(routine->threads, team->threads);
    work w = {NULL,
              arguments,
              scratch,
              scratch + spaced(routine->shared_bytes, parts),
              spaced(routine->own_bytes, parts),
              0};
    if (parts > 1 && team->parallel_for) run_on_pool(routine, w, team);
    else if (parts > 1 && !serial) run_on_openmp(routine, w, team);
    else run_serially(routine, arguments, scratch);
    if (borrowed) give_back(borrowed);
    return 0;
}

TW_LINKAGE int tw_execute(const tw_routine *routine, void *const *arguments, const tw_team *team,
                          void *scratch) {
    tw_routine sized;
    if (routine->needs) sized = tw_sized(routine, arguments), routine = &sized;
    if (routine->threads > 1 || routine->shared_bytes + routine->own_bytes > STACK_SCRATCH - LINE)
        return execute_large(routine, arguments, team, scratch);
    _Alignas(LINE) char small[STACK_SCRATCH];
    run_serially(routine, arguments, small);
    return 0;
}
