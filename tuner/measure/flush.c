/* Puts some memory out of every cache, and leaves the rest there. */
#include <stddef.h>

enum { LINE = 64 };

#if defined(__x86_64__)
#include <cpuid.h>

void flush(const char *data, size_t bytes) {
    static int is_fast = -1;
    unsigned a, b, c, d;
    if (is_fast < 0) is_fast = __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_CLFLUSHOPT;
    for (size_t at = 0; at < bytes; at += LINE)
        if (is_fast) __asm__ volatile("clflushopt %0" : : "m"(data[at]));
        else __asm__ volatile("clflush %0" : : "m"(data[at]));
    __asm__ volatile("mfence" : : : "memory");
}
#else
void flush(const char *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) __asm__ volatile("dc civac, %0" : : "r"(data + at));
    __asm__ volatile("dsb ish" : : : "memory");
}
#endif
