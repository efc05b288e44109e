/* Which targets this host runs, and its processor's name as targets/host.py gives it. */
#include <stdio.h>
#include <string.h>

/* A target's level is its place in `target_names`, where each includes those before it. */
static int host_level = -1;
static char host_model[96], host_note[160];

#if defined(__x86_64__)
#include <cpuid.h>
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *const target_names[] = {"avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"};

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static int highest_level(int cap) {
    enum { FMA = 1 << 12, OSXSAVE = 1 << 27, F16C = 1 << 29, AVX2_BMI2 = 1 << 5 | 1 << 8 };
    enum { VNNI = 1 << 11, BF16 = 1 << 5, AMX = 1 << 22 | 1 << 24 | 1 << 25 };
    enum { SAVES_YMM = 0x6, SAVES_ZMM = 0xe6, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    const unsigned avx512_f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    unsigned a, b, c, d, saved, more = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, FMA | OSXSAVE | F16C)) return -1;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    __get_cpuid_count(7, 1, &more, &b, &c, &d);
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return -1;
    const int adds[] = {has_all(saved, SAVES_YMM) && has_all(b, AVX2_BMI2),
                        has_all(saved, SAVES_ZMM) && has_all(b, avx512_f_dq_bw_vl),
                        has_all(c, VNNI), has_all(more, BF16), has_all(d, AMX)};
    int level = -1;
    while (level < cap && adds[level + 1]) level++;
    if (level == 4 && syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA)) {
        snprintf(host_note, sizeof host_note, " (Linux did not permit AMX: %s)", strerror(errno));
        level--;
    }
    return level;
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

static const char *const target_names[] = {"neon"};

static int highest_level(int cap) { return getauxval(AT_HWCAP) & HWCAP_ASIMD ? cap : -1; }

static void name_model(void) {
    unsigned long id = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID) __asm__ volatile("mrs %0, midr_el1" : "=r"(id));
    snprintf(host_model, sizeof host_model, "AArch64 (implementer 0x%02lx part 0x%03lx)",
             id >> 24 & 255, id >> 4 & 0xfff);
}
#endif

/* `wanted` is the bundle's highest level: AMX is not asked for unless it would be used. */
static void inspect_host(int wanted) {
    enum { LEVELS = sizeof target_names / sizeof *target_names };
    const char *name = getenv("TILEWRIGHT_MAX_TARGET");
    int cap = LEVELS - 1;
    if (name && *name) {
        while (cap >= 0 && strcasecmp(name, target_names[cap])) cap--;
        snprintf(host_note, sizeof host_note, " (TILEWRIGHT_MAX_TARGET is %.40s%s)", name,
                 cap < 0 ? ", which is not a target of this architecture" : "");
    }
    host_level = highest_level(least(cap, wanted));
    name_model();
}
