/* Which targets this host runs, and its processor's name as targets/host.py gives it. */
#include <stdio.h>
#include <string.h>

enum { TARGETS = sizeof all_targets / sizeof *all_targets };

static uint64_t host_features;
static char host_model[96], host_note[160];

#if defined(__x86_64__)
#include <cpuid.h>
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((target("xsave"))) static uint64_t saved_state(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c & bit_OSXSAVE ? __builtin_ia32_xgetbv(0) : 0;
}

/* Tile registers enlarge every signal frame, so they are asked for only if they would be `used`. */
static int has_feature(const tw_feature *feature, int used) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned r[4];
    if (!__get_cpuid_count(feature->leaf, feature->subleaf, r, r + 1, r + 2, r + 3)) return 0;
    if (!(r[feature->reg] >> feature->bit & 1)) return 0;
    if (feature->state >> TILE_DATA & 1) {
        if (!used) return 0;
        if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) {
            snprintf(host_note, sizeof host_note, " (Linux did not permit AMX: %s)",
                     strerror(errno));
            return 0;
        }
    }
    return (saved_state() & feature->state) == feature->state;
}

static void name_model(void) {
    unsigned brand[13] = {0}, id = 0, b, c, d;
    for (unsigned *at = brand, leaf = 0x80000002; at < brand + 12; at += 4, leaf++)
        __get_cpuid(leaf, at, at + 1, at + 2, at + 3);
    const char *name = (const char *)brand + strspn((const char *)brand, " ");
    int length = strlen(name);
    while (length && name[length - 1] == ' ') length--;
    __get_cpuid(1, &id, &b, &c, &d);
    unsigned family = id >> 8 & 15, model = id >> 4 & 15;
    if (family >= 6) model |= id >> 12 & 0xf0;
    if (family == 15) family += id >> 20 & 255;
    snprintf(host_model, sizeof host_model, "%.*s (family %u model %u)", length, name, family,
             model);
}

#elif defined(__aarch64__)
#include <sys/auxv.h>

static int has_feature(const tw_feature *feature, int used) {
    (void)used;
    return getauxval(feature->leaf) >> feature->bit & 1;
}

static void name_model(void) {
    unsigned long id = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID) __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
    snprintf(host_model, sizeof host_model, "AArch64 (implementer 0x%02lx part 0x%03lx)",
             id >> 24 & 255, id >> 4 & 0xfff);
}
#endif

static int runs_here(uint64_t features) { return !(features & ~host_features); }

static const char *best_target(void) {
    for (int i = TARGETS - 1; i >= 0; i--)
        if (runs_here(all_targets[i].features)) return all_targets[i].name;
    return "no target";
}

static void inspect_host(void) {
    const char *name = getenv("TILEWRIGHT_MAX_TARGET");
    uint64_t allowed = ALL_FEATURES;
    if (name && *name) {
        allowed = 0;
        for (int i = 0; i < TARGETS; i++)
            if (!strcasecmp(name, all_targets[i].name)) allowed = all_targets[i].features;
        snprintf(host_note, sizeof host_note, " (TILEWRIGHT_MAX_TARGET is %.40s%s)", name,
                 allowed ? "" : ", which is not a target of this architecture");
    }
    for (int i = 0; allowed >> i; i++)
        if (allowed >> i & 1 && has_feature(&all_features[i], (uint64_t)USED_FEATURES >> i & 1))
            host_features |= (uint64_t)1 << i;
    name_model();
}
