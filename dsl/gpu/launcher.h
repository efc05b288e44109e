/* What the launchers of all GPU back ends share. launcher.py writes their tables. */

#include <stddef.h>
#include <stdint.h>

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define FLOOR(a, b) ((a) / (b) - ((a) % (b) < 0))

enum { VECTOR_BYTES = 16 };
enum { TOO_LARGE = 1 << 20 }; /* beside the driver's errors: the sizes overflow an index */

typedef struct {
    int64_t bytes; /* none, unless positive */
    int aligned; /* is accessed in vectors, so is copied if it does not start on one */
    int written;
} Argument;

typedef struct {
    int argument; /* one past the last argument is scratch memory */
    size_t offset;
} Address;

typedef struct {
    int64_t size;
    enum { VALUE, MULTIPLIER, SHIFT } form; /* the last two stand in for a division by the size */
} Scalar;

/* For 0 <= x < 2^31, x / size is x * multiplier >> 31 + shift (Granlund and Montgomery). */
static int64_t value_of(Scalar scalar) {
    int64_t divisor = scalar.size < 1 ? 1 : scalar.size > INT32_MAX ? INT32_MAX : scalar.size;
    int shift = 63 - __builtin_clzll(2 * divisor - 1);
    if (scalar.form == MULTIPLIER) return ((INT64_C(1) << (31 + shift)) + divisor - 1) / divisor;
    return scalar.form == SHIFT ? shift : scalar.size;
}
