/* Uses the compiler's tile intrinsics, rightly and wrongly. On a CPU with AMX the hardware runs
 * them, so the same scenarios hold the emulator to what the hardware does. */
#include <immintrin.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void amx_emulate(void);

enum { M = 5, WORDS = 7, N = 11, STRIDE = 80 };
static uint8_t a[M][STRIDE], b[WORDS][STRIDE];
static union { int32_t whole; float real; } c[M][STRIDE / 4];

/* Some compilers do not know that the intrinsics touch memory. */
#define BARRIER() __asm__ volatile("" ::: "memory")

static void configure(int rows_of_a, int rows_of_b) {
  static struct { uint8_t palette, rest[15]; uint16_t bytes[16]; uint8_t rows[16]; } config = {
      .palette = 1, .bytes = {4 * N, 4 * WORDS, 4 * N}, .rows = {M}};
  config.rows[1] = rows_of_a, config.rows[2] = rows_of_b;
  BARRIER();
  _tile_loadconfig(&config);
}

/* Twice, to see that it accumulates. */
#define PRODUCT(instruction)      \
  do {                            \
    BARRIER();                    \
    _tile_zero(0);                \
    _tile_loadd(1, a, STRIDE);    \
    _tile_loadd(2, b, STRIDE);    \
    instruction(0, 1, 2);         \
    instruction(0, 1, 2);         \
    _tile_stored(0, c, STRIDE);   \
    BARRIER();                    \
  } while (0)

static int wrong_integers(int a_is_signed, int b_is_signed) {
  int wrong = 0;
  for (int m = 0; m < M; m++)
    for (int n = 0; n <= N; n++) {
      int sum = 0;
      for (int k = 0; n < N && k < 4 * WORDS; k++) {
        uint8_t x = a[m][k], y = b[k / 4][4 * n + k % 4];
        sum += (a_is_signed ? (int8_t)x : x) * (b_is_signed ? (int8_t)y : y);
      }
      wrong += c[m][n].whole != 2 * sum;
    }
  return wrong;
}

static void put_bf16(uint8_t* place, float value) { memcpy(place, (char*)&value + 2, 2); }

static int wrong_reals(void) {
  int wrong = 0;
  for (int k = 0; k < 2 * WORDS; k++) {
    for (int m = 0; m < M; m++) put_bf16(&a[m][2 * k], m - k);
    for (int n = 0; n < N; n++) put_bf16(&b[k / 2][4 * n + 2 * (k % 2)], n * k % 7 - 2.5f);
  }
  PRODUCT(_tile_dpbf16ps);
  for (int m = 0; m < M; m++)
    for (int n = 0; n < N; n++) {
      float sum = 0;
      for (int k = 0; k < 2 * WORDS; k++) sum += (m - k) * (n * k % 7 - 2.5f);
      wrong += c[m][n].real != 2 * sum;
    }
  return wrong;
}

static int products(void) {
  int wrong = 0;
  for (int i = 0; i < M * STRIDE; i++) a[i / STRIDE][i % STRIDE] = rand();
  for (int i = 0; i < WORDS * STRIDE; i++) b[i / STRIDE][i % STRIDE] = rand();
  PRODUCT(_tile_dpbssd); wrong += wrong_integers(1, 1);
  PRODUCT(_tile_dpbsud); wrong += wrong_integers(1, 0);
  PRODUCT(_tile_dpbusd); wrong += wrong_integers(0, 1);
  PRODUCT(_tile_dpbuud); wrong += wrong_integers(0, 0);
  return wrong + wrong_reals() != 0;
}

static void* configure_elsewhere(void* unused) {
  configure(M, WORDS);
  return unused;
}

int main(int count, char** arguments) {
  const char* scenario = arguments[count - 1];
  if (syscall(SYS_arch_prctl, 0x1023 /* ask for */, 18 /* tile data */)) amx_emulate();
  pthread_t other;
  if (!strcmp(scenario, "other-thread")) {
    pthread_create(&other, NULL, configure_elsewhere, NULL);
    pthread_join(other, NULL);
  } else if (strcmp(scenario, "unconfigured")) {
    configure(strcmp(scenario, "too-large") ? M : 17, strcmp(scenario, "shapes") ? WORDS : 3);
  }
  if (!strcmp(scenario, "released")) _tile_release();
  /* tdpbssd tmm0, tmm0, tmm0, which the assembler would refuse */
  if (!strcmp(scenario, "same-tile")) __asm__ volatile(".byte 0xc4, 0xe2, 0x7b, 0x5e, 0xc0");
  return products();
}
