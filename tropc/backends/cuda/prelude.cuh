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

// float16, and two of them in a word. Denormals are kept, and min and max give NaN if either operand is.
struct half {
  ushort bits;
  half() = default;
  __device__ explicit half(float a) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(a)); }
  __device__ explicit operator float() const {
    float a;
    asm("cvt.f32.f16 %0, %1;" : "=f"(a) : "h"(bits));
    return a;
  }
};
TROPC_INTRINSIC half __float2half_rn(float a) { return half(a); }
TROPC_INTRINSIC bool operator==(half a, half b) { return (float)a == (float)b; }
TROPC_INTRINSIC half operator+(half a, half b) {
  asm("add.rn.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
}

TROPC_INTRINSIC int tropc_pair(half low, half high) { return tropc_pair((short)low.bits, (short)high.bits); }
TROPC_INTRINSIC half tropc_low_half(int a) {
  half low;
  asm("{ .reg .b16 high; mov.b32 {%0, high}, %1; }" : "=h"(low.bits) : "r"(a));
  return low;
}
TROPC_INTRINSIC half tropc_high_half(int a) {
  half high;
  asm("{ .reg .b16 low; mov.b32 {low, %0}, %1; }" : "=h"(high.bits) : "r"(a));
  return high;
}
TROPC_INTRINSIC int tropc_halves_add(int a, int b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

#if __CUDA_ARCH__ >= 800
#define TROPC_HALF_EXTREMUM(name, wins)                              \
  TROPC_INTRINSIC int tropc_halves_##name(int a, int b) {            \
    asm(#name ".NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));          \
    return a;                                                        \
  }                                                                  \
  TROPC_INTRINSIC half tropc_##name##imum(half a, half b) {          \
    asm(#name ".NaN.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));  \
    return a;                                                        \
  }
#else
#define TROPC_HALF_EXTREMUM(name, wins)                                             \
  TROPC_INTRINSIC int tropc_halves_##name(int a, int b) {                           \
    int ahead, is_nan;                                                              \
    asm("set." #wins ".u32.f16x2 %0, %1, %2;" : "=r"(ahead) : "r"(a), "r"(b));      \
    asm("set.nan.u32.f16x2 %0, %1, %1;" : "=r"(is_nan) : "r"(a));                   \
    return (a & (ahead | is_nan)) | (b & ~(ahead | is_nan));                        \
  }                                                                                 \
  TROPC_INTRINSIC half tropc_##name##imum(half a, half b) {                         \
    return tropc_low_half(tropc_halves_##name(tropc_pair(a, a), tropc_pair(b, b))); \
  }
#endif
TROPC_HALF_EXTREMUM(max, gt)
TROPC_HALF_EXTREMUM(min, lt)

TROPC_INTRINSIC int tropc_halves_add_max(int a, int b, int c) { return tropc_halves_max(tropc_halves_add(a, b), c); }
TROPC_INTRINSIC int tropc_halves_add_min(int a, int b, int c) { return tropc_halves_min(tropc_halves_add(a, b), c); }
