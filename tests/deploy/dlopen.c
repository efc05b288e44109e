/* Open a bundle with every symbol bound, check it from a new thread, and print what ran.
   With a second argument, a small signal stack first makes Linux refuse AMX. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

#include "bundle.h"

#define CALL(function) ((__typeof__(function) *)dlsym(library, #function))

static void *check(void *library) {
    const bundle_info *info = CALL(bundle_describe)(CALL(bundle_at)(0), 0);
    bundle_status status = CALL(bundle_self_check)();
    printf("%d %s", status, status ? CALL(bundle_message)() : info->target);
    return NULL;
}

int main(int argc, char **argv) {
    static char small[8192];
    if (argc > 2 && sigaltstack(&(stack_t){.ss_sp = small, .ss_size = sizeof small}, NULL))
        return 1;
    void *library = dlopen(argv[1], RTLD_NOW);
    pthread_t thread;
    if (!library) return fputs(dlerror(), stderr), 1;
    return pthread_create(&thread, NULL, check, library) || pthread_join(thread, NULL);
}
