/* Runs AMX instructions on a CPU without them: each raises SIGILL, and the handler does its work.
 *
 * It follows Intel's instruction reference, faults included. Where the hardware would fault, it
 * says why on standard error and lets the signal end the process.
 */
#define _GNU_SOURCE
#include <math.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

enum { TILES = 8, MAX_ROWS = 16, ROW_BYTES = 64 };
enum { CONFIGURE, RELEASE, ZERO, LOAD, STORE, MULTIPLY, KINDS };
enum { NO_PREFIX, PREFIX_66, PREFIX_F3, PREFIX_F2 };

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} Config;

typedef struct {
  int prefix, opcode, reg, rm, vvvv, is_memory, length;
  uint8_t* base;
  int64_t scaled_index; /* the row stride of a tile load or store */
} Instruction;

/* Not allocated on first use, which a signal handler could not do. */
#define PER_THREAD static __thread __attribute__((tls_model("initial-exec")))
PER_THREAD Config config;
PER_THREAD int slot;

enum { MAX_THREADS = 1024 };
static uint8_t registers[MAX_THREADS][TILES][MAX_ROWS][ROW_BYTES];
static atomic_int threads;

atomic_long amx_counts[KINDS];

static uint8_t (*tile(int number))[ROW_BYTES] {
  if (!slot) slot = ++threads;
  return registers[slot % MAX_THREADS][number];
}

static int64_t general_register(const ucontext_t* context, int number) {
  static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
  return context->uc_mcontext.gregs[names[number]];
}

/* Every tile instruction is a three-byte VEX in map 0F38 with W = 0 and L = 0. */
static int decode(const ucontext_t* context, Instruction* in) {
  const uint8_t *start = (const uint8_t*)context->uc_mcontext.gregs[REG_RIP], *at = start + 5;
  if (start[0] != 0xC4 || (start[1] & 0x1F) != 2 || start[2] & 0x84) return 0;
  int r = !(start[1] & 0x80) << 3, x = !(start[1] & 0x40) << 3, b = !(start[1] & 0x20) << 3;
  int mod = start[4] >> 6, rm = start[4] & 7, has_base = 1, from_rip = 0;
  *in = (Instruction){.prefix = start[2] & 3, .opcode = start[3], .reg = r | (start[4] >> 3 & 7),
                      .rm = b | rm, .vvvv = ~start[2] >> 3 & 15, .is_memory = mod != 3};
  if (in->is_memory) {
    int base = in->rm;
    if (rm == 4) {
      int sib = *at++, index = x | (sib >> 3 & 7);
      if (index != 4) in->scaled_index = general_register(context, index) * (1 << (sib >> 6));
      base = b | (sib & 7);
    }
    if (mod == 0 && (base & 7) == 5) has_base = 0, from_rip = rm != 4;
    int32_t displacement = mod == 1 ? (int8_t)*at++ : 0;
    if (mod == 2 || !has_base) memcpy(&displacement, at, 4), at += 4;
    int64_t origin = has_base ? general_register(context, base) : from_rip ? (int64_t)at : 0;
    in->base = (uint8_t*)(origin + displacement);
  }
  in->length = (int)(at - start);
  return 1;
}

static const char* configure(const Config* wanted) {
  if (wanted->palette > 1) return "no such palette";
  for (int i = 0; wanted->palette && i < 16; i++) {
    if (i < 14 && wanted->reserved[i]) return "reserved configuration bytes are set";
    if (wanted->bytes[i] > (i < TILES ? ROW_BYTES : 0) || wanted->rows[i] > (i < TILES ? MAX_ROWS : 0))
      return "a tile is too large";
    if (!wanted->bytes[i] != !wanted->rows[i]) return "a tile has rows or bytes, but not both";
  }
  config = wanted->palette ? *wanted : (Config){0};
  for (int i = 0; i < TILES; i++) memset(tile(i), 0, MAX_ROWS * ROW_BYTES);
  return NULL;
}

static const char* unusable(int number) {
  if (!config.palette) return "tiles are not configured on this thread";
  return number < TILES && config.rows[number] ? NULL : "the tile is not configured";
}

static const char* move(const Instruction* in, int is_store) {
  if (unusable(in->reg)) return unusable(in->reg);
  if (config.bytes[in->reg] % 4) return "a tile's rows are not whole words";
  if (!is_store) memset(tile(in->reg), 0, MAX_ROWS * ROW_BYTES);
  for (int row = 0; row < config.rows[in->reg]; row++) {
    uint8_t *memory = in->base + row * in->scaled_index, *held = tile(in->reg)[row];
    memcpy(is_store ? memory : held, is_store ? held : memory, config.bytes[in->reg]);
  }
  return NULL;
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float bf16(const uint8_t* bytes) {
  uint32_t bits = (uint32_t)bytes[1] << 24 | (uint32_t)bytes[0] << 16;
  float value;
  memcpy(&value, &bits, 4);
  return flushed(value);
}

/* Unlike bf16, denormals are not taken for zero. */
static float f16(const uint8_t* bytes) {
  int exponent = bytes[1] >> 2 & 31, fraction = (bytes[1] & 3) << 8 | bytes[0];
  float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return bytes[1] & 0x80 ? -size : size;
}

/* Even and odd products are summed apart, and only then added to the total. */
static void add_floats(uint8_t* sum, const uint8_t* row, const uint8_t* column, int words, int prefix) {
  float (*value)(const uint8_t*) = prefix == PREFIX_F2 ? f16 : bf16;
  float halves[2] = {0, 0}, total;
  for (int k = 0; k < words; k++)
    for (int i = 0; i < 2; i++)
      halves[i] = flushed(fmaf(value(row + 4 * k + 2 * i), value(column + ROW_BYTES * k + 2 * i), halves[i]));
  memcpy(&total, sum, 4);
  total = flushed(flushed(total) + flushed(halves[0] + halves[1]));
  memcpy(sum, &total, 4);
}

static void add_int8(uint8_t* sum, const uint8_t* row, const uint8_t* column, int words, int prefix) {
  int row_is_signed = prefix == PREFIX_F2 || prefix == PREFIX_F3;
  int column_is_signed = prefix == PREFIX_F2 || prefix == PREFIX_66;
  uint32_t total;
  memcpy(&total, sum, 4);
  for (int k = 0; k < 4 * words; k++) {
    uint8_t a = row[k], b = column[ROW_BYTES * (k / 4) + k % 4];
    total += (uint32_t)((row_is_signed ? (int8_t)a : a) * (column_is_signed ? (int8_t)b : b));
  }
  memcpy(sum, &total, 4);
}

static const char* multiply(const Instruction* in) {
  int c = in->reg, a = in->rm, b = in->vvvv;
  const int operands[] = {c, a, b};
  for (int i = 0; i < 3; i++) {
    if (unusable(operands[i])) return unusable(operands[i]);
    if (config.bytes[operands[i]] % 4) return "a tile's rows are not whole words";
  }
  if (c == a || c == b || a == b) return "a tile is used twice in one product";
  if (config.rows[c] != config.rows[a] || config.bytes[c] != config.bytes[b] ||
      config.bytes[a] / 4 != config.rows[b])
    return "the tiles' shapes do not match";
  for (int m = 0; m < config.rows[c]; m++)
    for (int n = 0; n < config.bytes[c]; n += 4) {
      uint8_t *sum = tile(c)[m] + n, *column = (uint8_t*)tile(b) + n;
      if (in->opcode == 0x5C) add_floats(sum, tile(a)[m], column, config.rows[b], in->prefix);
      else add_int8(sum, tile(a)[m], column, config.rows[b], in->prefix);
    }
  return NULL;
}

static const char* execute(const Instruction* in) {
  if (in->opcode == 0x49 && in->prefix == NO_PREFIX) {
    Config wanted = {0};
    if (in->is_memory) memcpy(&wanted, in->base + in->scaled_index, sizeof wanted);
    amx_counts[in->is_memory ? CONFIGURE : RELEASE]++;
    return configure(&wanted);
  }
  if (in->opcode == 0x49 && in->prefix == PREFIX_F2 && !in->is_memory) {
    if (unusable(in->reg)) return unusable(in->reg);
    amx_counts[ZERO]++;
    memset(tile(in->reg), 0, MAX_ROWS * ROW_BYTES);
    return NULL;
  }
  if (in->opcode == 0x4B && in->prefix != NO_PREFIX && in->is_memory) {
    amx_counts[in->prefix == PREFIX_F3 ? STORE : LOAD]++;
    return move(in, in->prefix == PREFIX_F3);
  }
  if (!in->is_memory && (in->opcode == 0x5E || (in->opcode == 0x5C && in->prefix >= PREFIX_F3))) {
    amx_counts[MULTIPLY]++;
    return multiply(in);
  }
  return "not an instruction that is emulated";
}

static void on_illegal_instruction(int number, siginfo_t* info, void* context) {
  (void)info;
  Instruction in;
  const char* fault = decode(context, &in) ? execute(&in) : "not a tile instruction";
  if (fault) {
    (void)!write(STDERR_FILENO, fault, strlen(fault));
    signal(number, SIG_DFL); /* the instruction runs again, and now ends the process */
  } else {
    ((ucontext_t*)context)->uc_mcontext.gregs[REG_RIP] += in.length;
  }
}

void amx_emulate(void) {
  struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
  sigaction(SIGILL, &action, NULL);
}
