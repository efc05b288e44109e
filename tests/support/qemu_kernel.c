/* Runs a kernel's parallel regions, a part at a time, on memory that it reads from standard input
 * and writes back. Each buffer ends at an unmapped page.
 *
 *     qemu_kernel LIBRARY BUFFERS SIZE... (SYMBOL PARTS SHARED OWN ARGUMENTS BUFFER...)...
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PAGE = 4096, MOST = 64 };

static char *guarded(size_t size) {
  size_t whole = (size + PAGE - 1) / PAGE * PAGE;
  char *start = mmap(0, whole + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(start + whole, PAGE, PROT_NONE);
  return start + whole - size;
}

int main(int count, char **words) {
  (void)count;
  void *library = dlopen(*++words, RTLD_NOW), *arguments[MOST];
  char *memory[MOST];
  size_t sizes[MOST], buffers = atol(*++words);
  for (size_t i = 0; i < buffers; i++) {
    memory[i] = guarded(sizes[i] = atol(*++words));
    if (!library || fread(memory[i], 1, sizes[i], stdin) != sizes[i]) return 1;
  }
  while (*++words) {
    void (*region)(void *const *, void *, void *, int64_t, int64_t) = dlsym(library, *words);
    long parts = atol(*++words), shared = atol(*++words), own = atol(*++words);
    for (long i = 0, given = atol(*++words); i < given; i++) arguments[i] = memory[atol(*++words)];
    for (long part = 0; part < parts; part++)
      region(arguments, memory[shared], memory[own + part], part, parts);
  }
  for (size_t i = 0; i < buffers; i++) fwrite(memory[i], 1, sizes[i], stdout);
  return 0;
}
