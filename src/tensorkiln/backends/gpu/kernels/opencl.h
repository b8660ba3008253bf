// The OpenCL C dialect. It needs version 1.2, and no extension but for float64.

#pragma OPENCL FP_CONTRACT OFF

typedef char i8;
typedef uchar u8;
typedef long i64;
typedef ulong u64;

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local __attribute__((aligned(16)))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define GROUP get_group_id(0)
#define ITEM get_local_id(0)

// A cl_mem is no address, so an offset goes with it.
#define BUFFER(name) __global char *name, i64 name##_offset
#define AT(type, name) ((__global type *)(name + name##_offset))

#define replace_atomically atomic_cmpxchg
#define bits_of_f32 as_uint
#define f32_of_bits as_float
#define bits_of_f64 as_ulong
#define f64_of_bits as_double

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

FUNCTION float from_float16(ushort bits) {
  return vload_half(0, (const half *)&bits);
}

FUNCTION ushort to_float16(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half *)&bits);
  return bits;
}
