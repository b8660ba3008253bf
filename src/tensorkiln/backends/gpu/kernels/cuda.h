// The CUDA dialect. It includes nothing, so NVRTC needs no toolkit.

typedef signed char i8;
typedef unsigned char u8;
typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP_SIZE)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define BARRIER __syncthreads()
#define GROUP blockIdx.x
#define ITEM threadIdx.x

#define BUFFER(name) char *name
#define AT(type, name) ((type *)name)

#define replace_atomically atomicCAS
#define bits_of_f32 __float_as_uint
#define f32_of_bits __uint_as_float
#define bits_of_f64 __double_as_longlong
#define f64_of_bits __longlong_as_double

FUNCTION float from_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

FUNCTION unsigned short to_float16(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
