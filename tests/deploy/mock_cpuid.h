/* Stands in for <cpuid.h>. If MOCK is set, it holds EBX and ECX of leaf 7, EAX of its subleaf 1,
   and XCR0. */
#include_next <cpuid.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned mocked(int index) {
    unsigned words[4];
    sscanf(getenv("MOCK"), "%u %u %u %u", words, words + 1, words + 2, words + 3);
    return words[index];
}

static int mock_cpuid(unsigned leaf, unsigned sub, unsigned *a, unsigned *b, unsigned *c,
                      unsigned *d) {
    if (leaf != 7 || !getenv("MOCK")) return __get_cpuid_count(leaf, sub, a, b, c, d);
    *a = sub ? mocked(2) : 1, *b = sub ? 0 : mocked(0), *c = sub ? 0 : mocked(1), *d = 0;
    return 1;
}

#define __get_cpuid_count mock_cpuid
#define __builtin_ia32_xgetbv(n) (getenv("MOCK") ? mocked(3) : __builtin_ia32_xgetbv(n))
