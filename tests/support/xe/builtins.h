/* OpenCL C as C++: the built-ins that kernels use, with Intel's as its specifications define them
 * (cl_intel_subgroups, cl_intel_subgroup_matrix_multiply_accumulate 1.1 and
 * cl_intel_subgroup_2d_block_io 1.1). What those leave undefined ends the process, by name. */
#include "device.h"

#define __kernel extern "C"
#define __global
#define __local
#define cl_khr_fp64
#define cl_intel_subgroup_2d_block_io
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
enum { CLK_LOCAL_MEM_FENCE, CLK_GLOBAL_MEM_FENCE };

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned uint;
typedef unsigned long ulong;
typedef _Float16 half;

template <class T> struct Two { T s0, s1; };
template <class T> struct Four { T s0, s1, s2, s3; };
template <class T> struct Eight {
    T s0, s1, s2, s3, s4, s5, s6, s7;
    T& operator[](int i) { return (&s0)[i]; }
};
typedef Two<int> int2;
typedef Two<uint> uint2;
typedef Four<uint> uint4;

#define SCALAR(T)                                                              \
    typedef Eight<T> T##8;                                                     \
    template <class X> T convert_##T(X x) { return (T)x; }                     \
    template <class X> T as_##T(X x) { return __builtin_bit_cast(T, x); }      \
    template <class X> T##8 as_##T##8(X x) { return __builtin_bit_cast(T##8, x); }
SCALAR(char) SCALAR(uchar) SCALAR(short) SCALAR(ushort) SCALAR(int) SCALAR(uint)
SCALAR(long) SCALAR(ulong) SCALAR(float) SCALAR(double)

#define UNARY(name)                                                          \
    static inline float name(float x) { return __builtin_##name##f(x); }     \
    static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                                   \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); }   \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(exp2) UNARY(log) UNARY(log1p) UNARY(sqrt) UNARY(tanh) UNARY(erf) UNARY(fabs)
UNARY(floor) UNARY(rint) UNARY(sin) UNARY(cos) BINARY(fmin) BINARY(fmax) BINARY(pow)

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
static inline uint mul_hi(uint a, uint b) { return (ulong)a * b >> 32; }
static inline int convert_int_sat_rte(double x) {
    return x != x ? 0 : (int)__builtin_rint(min(max(x, -0x1p31), 0x1p31 - 1));
}
static inline float vload_half(int i, const half* from) { return from[i]; }
static inline void vstore_half_rte(float x, int i, half* to) { to[i] = (half)x; }
template <class T> Eight<T> vload8(int i, const T* from) { return ((const Eight<T>*)from)[i]; }

static inline ulong get_local_id(int) { return xe_item; }
static inline ulong get_group_id(int) { return xe_group; }
static inline ulong get_num_groups(int) { return xe_groups; }
#define barrier(fences) xe_barrier(__LINE__)

/* ---- Sub-groups. Every lane must make the same call. ---- */

static inline int lane() { return xe_item % xe_lanes; }

template <class T> T shuffled(int line, T x, uint from) {
    xe_require(from < xe_lanes, "a shuffle reads a lane of its own sub-group");
    return *(const T*)xe_exchange(line, &x, sizeof x)[from].bytes;
}
#define intel_sub_group_shuffle(x, from) shuffled(__LINE__, x, from)
#define intel_sub_group_shuffle_xor(x, mask) shuffled(__LINE__, x, lane() ^ (mask))

struct bf16 {
    ushort bits;
    operator float() const { return as_float((uint)bits << 16); }
};

/* A row of A is spread over the lanes in order. A lane has a column of B and of the sums. */
template <class A, class B, class Rows, class Column, class Sum>
Eight<Sum> multiply(int line, Eight<Rows> a, Eight<Column> b, Eight<Sum> sums) {
    constexpr bool is_unsigned[] = {__is_same(A, uchar), __is_same(B, uchar)};
    static_assert(is_unsigned[0] == (Rows(-1) > 0) && is_unsigned[1] == (Column(-1) > 0));
    static_assert(sizeof(Column) == 4 && __is_same(Sum, int) == (sizeof(A) == 1));
    constexpr int depth = 32 / sizeof(A), own = sizeof(Rows) / sizeof(A);
    xe_require(xe_lanes == xe_least_lanes, "DPAS takes the device's least sub-group size");
    xe_require(own * xe_lanes == depth, "the type of A is the one for this sub-group size");
    const xe_slot* lanes = xe_exchange(line, &a, sizeof a);
    for (int k = 0; k < depth; k++) {
        Sum y = ((B*)&b)[k];
        const A* x = (const A*)lanes[k / own].bytes + k % own;
        for (int row = 0; row < 8; row++) (&sums.s0)[row] += (Sum)x[row * own] * y;
    }
    return sums;
}
typedef signed char i8;
#define intel_sub_group_bf16_bf16_matrix_mad_k16(...) multiply<bf16, bf16>(__LINE__, __VA_ARGS__)
#define intel_sub_group_f16_f16_matrix_mad_k16(...) multiply<half, half>(__LINE__, __VA_ARGS__)
#define intel_sub_group_i8_i8_matrix_mad_k32(...) multiply<i8, i8>(__LINE__, __VA_ARGS__)
#define intel_sub_group_i8_u8_matrix_mad_k32(...) multiply<i8, uchar>(__LINE__, __VA_ARGS__)
#define intel_sub_group_u8_i8_matrix_mad_k32(...) multiply<uchar, i8>(__LINE__, __VA_ARGS__)
#define intel_sub_group_u8_u8_matrix_mad_k32(...) multiply<uchar, uchar>(__LINE__, __VA_ARGS__)

/* ---- 2-D blocks. Only the shapes that the specification lists are defined. ---- */

struct Region {
    const char* base;
    int width, height, pitch, x, y, size;

    Region(int line, const void* start, int width, int height, int pitch, int2 at, int size)
        : base((const char*)start), width(width), height(height), pitch(pitch), x(at.s0), y(at.s1),
          size(size) {
        xe_require(xe_least_lanes == 16 && xe_lanes == 16, "2-D blocks take sub-groups of 16");
        xe_require(x * size % 4 == 0, "a block starts at a multiple of 4 bytes along its rows");
        xe_require((ulong)base % 64 == 0, "a region starts at a multiple of 64 bytes");
        xe_require(width >= 64 && width <= 1 << 24 && width % 4 == 0,
                   "a region's width is a multiple of 4 bytes, from 64 to 2^24");
        xe_require(height > 0 && height <= 1 << 24, "a region's height is from 1 to 2^24");
        xe_require(pitch >= width && pitch % 16 == 0,
                   "a region's pitch is a multiple of 16 bytes, and at least its width");
        xe_require(xe_in_one_buffer(base, (height - 1L) * pitch + width), "a region lies in a buffer");
        xe_require(!__builtin_memcmp(this, xe_exchange(line, this, sizeof *this), 32),
                   "all lanes name the same block");
    }

    uint at(int row, int column) const {
        long i = (long)y + row, j = (long)x + column;
        uint bits = 0;
        if (i >= 0 && i < height && j >= 0 && j * size < width)
            __builtin_memcpy(&bits, base + i * pitch + j * size, size);
        return bits;
    }
};

#define PLACE const void *base, int width, int height, int pitch, int2 at
#define REGION(bits) Region region(line, base, width, height, pitch, at, bits / 8)
#define EACH(rows, blocks) for (int b = 0; b < blocks; b++) for (int r = 0; r < rows; r++)

#define READ(bits, rows, columns, blocks)                                                          \
    static inline void intel_sub_group_2d_block_read_##bits##b_##rows##r##columns##x##blocks##c(   \
        PLACE, ushort* to, int line = __builtin_LINE()) {                                          \
        REGION(bits);                                                                              \
        EACH(rows, blocks) {                                                                       \
            int first = b * columns + lane() * (16 / bits);                                        \
            *to++ = region.at(r, first) | (bits == 8 ? region.at(r, first + 1) << 8 : 0);          \
        }                                                                                          \
    }                                                                                              \
    static inline void intel_sub_group_2d_block_prefetch_##bits##b_##rows##r##columns##x##blocks##c( \
        PLACE, int line = __builtin_LINE()) { REGION(bits); }
#define READS(rows) READ(8, rows, 32, 1) READ(8, rows, 32, 2) READ(16, rows, 16, 1) READ(16, rows, 16, 2)
READS(8) READS(16) READS(32)

#define TRANSFORM(bits, rows, blocks)                                                              \
    static inline void intel_sub_group_2d_block_read_transform_##bits##b_##rows##r16x##blocks##c(  \
        PLACE, uint* to, int line = __builtin_LINE()) {                                            \
        REGION(bits);                                                                              \
        EACH(rows, blocks) {                                                                       \
            uint& word = to[(b * rows + r) * bits / 32];                                           \
            word = (r * bits % 32 ? word : 0) | region.at(r, 16 * b + lane()) << r * bits % 32;    \
        }                                                                                          \
    }
TRANSFORM(8, 32, 1) TRANSFORM(8, 32, 2) TRANSFORM(8, 32, 4)
TRANSFORM(16, 16, 1) TRANSFORM(16, 16, 2) TRANSFORM(16, 32, 1) TRANSFORM(16, 32, 2)

static inline void intel_sub_group_2d_block_read_transpose_32b_16r8x1c(PLACE, uint* to,
                                                                       int line = __builtin_LINE()) {
    REGION(32);
    for (int column = 0; column < 8; column++) to[column] = region.at(lane(), column);
}

/* ---- Calling a kernel with the words of its arguments ---- */

template <class... P> void invoke(void (*kernel)(P...), const long* words) {
    struct InOrder {
        InOrder(void (*kernel)(P...), P... arguments) { kernel(arguments...); }
    } call{kernel, (P)*words++...};
}
