/* OpenCL C that TVM's code generator cannot spell. It stands before each program's kernels. */
#define tw_declare_shared(bytes) __local uint4 tw_shared[((bytes) + 15) / 16]
#define tw_in_shared(type, address) (*(__local type*)((__local uchar*)tw_shared + (address)))
#define tw_shared_uint(address) tw_in_shared(uint, address)
#define tw_shared_uint2(address) tw_in_shared(uint2, address)
#define tw_shared_uint4(address) tw_in_shared(uint4, address)
#define tw_shared_ulong(address) tw_in_shared(ulong, address)
#define tw_global_uint(address) (*(__global uint*)(address))
#define tw_global_uint2(address) (*(__global uint2*)(address))
#define tw_global_uint4(address) (*(__global uint4*)(address))
#define tw_advance(pointer, bytes) ((pointer) += (bytes))
#define tw_same(value) (value)
#define tw_set(place, value) ((place) = (value))
#define tw_select(condition, a, b) ((condition) ? (a) : (b))
#define tw_element(vector, i) ((vector).s##i)
#define tw_uint(a) (a)
#define tw_uint2(a, b) ((uint2){a, b})
#define tw_uint4(a, b, c, d) ((uint4){a, b, c, d})
#define tw_float8(a, b, c, d, e, f, g, h) ((float8){a, b, c, d, e, f, g, h})
#define tw_int8(a, b, c, d, e, f, g, h) ((int8){a, b, c, d, e, f, g, h})
#define tw_uint8(a, b, c, d, e, f, g, h) ((uint8){a, b, c, d, e, f, g, h})
#define tw_ushort8(a, b, c, d, e, f, g, h) ((ushort8){a, b, c, d, e, f, g, h})
#define tw_int2(a, b) ((int2){a, b})
#define tw_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

/* Loading and storing a half needs no cl_khr_fp16. */
float tw_from_half(ushort bits) { return vload_half(0, (const half*)&bits); }

ushort tw_to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half*)&bits);
    return bits;
}

#define tw_define_extremes(type)                                      \
    type tw_greater_##type(type a, type b, int keeps_nan) {           \
        return a > b || (keeps_nan && a != a) ? a : b;                \
    }                                                                 \
    type tw_less_##type(type a, type b, int keeps_nan) {              \
        return a < b || (keeps_nan && a != a) ? a : b;                \
    }
tw_define_extremes(float)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
tw_define_extremes(double)
#endif

int tw_quotient(int x, uint multiplier, uint shift) {
    return (int)(mul_hi((uint)(x ^ x >> 31) << 1, multiplier) >> shift) ^ x >> 31;
}
