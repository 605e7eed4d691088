// The intrinsics that generated kernels call. It stands in for TVM's preamble, which needs the CUDA toolkit.
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define TROPC_INTRINSIC static __device__ __forceinline__

#if __CUDA_ARCH__ >= 800

// NaN if either operand is.
TROPC_INTRINSIC float tropc_maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
TROPC_INTRINSIC float tropc_minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory. It may land at any time until this
// thread next waits.
TROPC_INTRINSIC void tropc_fetch4(void *to, const void *from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"((uint)__cvta_generic_to_shared(to)), "l"(from));
}
TROPC_INTRINSIC void tropc_fetch8(void *to, const void *from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"((uint)__cvta_generic_to_shared(to)), "l"(from));
}
TROPC_INTRINSIC void tropc_fetch16(void *to, const void *from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint)__cvta_generic_to_shared(to)), "l"(from));
}
TROPC_INTRINSIC void tropc_wait_for_fetches() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

TROPC_INTRINSIC float tropc_maximum(float a, float b) { return a > b || a != a ? a : b; }
TROPC_INTRINSIC float tropc_minimum(float a, float b) { return a < b || a != a ? a : b; }
TROPC_INTRINSIC void tropc_fetch4(void *to, const void *from) { *(int *)to = *(const int *)from; }
TROPC_INTRINSIC void tropc_fetch8(void *to, const void *from) { *(int2 *)to = *(const int2 *)from; }
TROPC_INTRINSIC void tropc_fetch16(void *to, const void *from) { *(int4 *)to = *(const int4 *)from; }
TROPC_INTRINSIC void tropc_wait_for_fetches() {}

#endif

// The same value, hidden from the optimiser.
TROPC_INTRINSIC uint tropc_fence32(uint a) {
  asm("" : "+r"(a));
  return a;
}
TROPC_INTRINSIC uint64_t tropc_fence64(uint64_t a) {
  asm("" : "+l"(a));
  return a;
}

// Two int16 in a word, the first in the low half. Adds wrap. From sm_90 on, each of these is one instruction.
TROPC_INTRINSIC int tropc_pair(short low, short high) { return __byte_perm((ushort)low, (ushort)high, 0x5410); }
TROPC_INTRINSIC int tropc_pair_add(int a, int b) { return __vadd2(a, b); }
TROPC_INTRINSIC int tropc_pair_max(int a, int b) { return __vmaxs2(a, b); }
TROPC_INTRINSIC int tropc_pair_min(int a, int b) { return __vmins2(a, b); }
TROPC_INTRINSIC int tropc_pair_add_max(int a, int b, int c) { return __viaddmax_s16x2(a, b, c); }
TROPC_INTRINSIC int tropc_pair_add_min(int a, int b, int c) { return __viaddmin_s16x2(a, b, c); }

// Adds both halves to an int32. The fences keep each shift fused with its add.
TROPC_INTRINSIC int tropc_pair_sum(int a, int total) {
  uint with_high = tropc_fence32((uint)total + (a >> 16));
  return tropc_fence32(with_high + ((int)tropc_fence32((uint)a << 16) >> 16));
}
