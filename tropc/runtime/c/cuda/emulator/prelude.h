// The emulator's CUDA C++: the language's built-ins, and what backends/cuda/prelude.cuh defines.
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define TROPC_INTRINSIC static inline __attribute__((always_inline))
#define __global__ __attribute__((noinline))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define alignas(bytes) __attribute__((aligned(bytes)))
#define __align__ alignas

extern "C" {
// Constant for as long as one thread runs, which is all that a kernel sees.
__attribute__((const)) uint tropc_thread_index(), tropc_block_index(), tropc_thread_count(), tropc_block_count();
void tropc_barrier(int line);
void *tropc_shared_array(int declaration, uint bytes, uint alignment);
void tropc_start_fetch(void *to, const void *from, uint bytes);
void tropc_wait_for_fetches();

float fmaf(float, float, float), powf(float, float), fmaxf(float, float), fminf(float, float);
float fabsf(float), floorf(float), ceilf(float), truncf(float), rintf(float), sqrtf(float);
float expf(float), logf(float), tanhf(float), erff(float);
}

struct dim3 {
  uint x, y, z;
};
#define threadIdx (dim3{tropc_thread_index(), 0, 0})
#define blockIdx (dim3{tropc_block_index(), 0, 0})
#define blockDim (dim3{tropc_thread_count(), 1, 1})
#define gridDim (dim3{tropc_block_count(), 1, 1})
#define __syncthreads() tropc_barrier(__LINE__)

// The emulator checks a vector's alignment. This CPU must not, because on a GPU local arrays need none.
#define TROPC_VECTORS(name, T)                                                                \
  typedef T name##2 __attribute__((ext_vector_type(2), aligned(1)));                          \
  typedef T name##4 __attribute__((ext_vector_type(4), aligned(1)));                          \
  TROPC_INTRINSIC name##2 make_##name##2(T x, T y) { return name##2 {x, y}; }                 \
  TROPC_INTRINSIC name##4 make_##name##4(T x, T y, T z, T w) { return name##4 {x, y, z, w}; }
TROPC_VECTORS(float, float)
TROPC_VECTORS(int, int)
TROPC_VECTORS(uint, uint)
TROPC_VECTORS(short, short)
TROPC_VECTORS(ushort, ushort)
TROPC_VECTORS(char, signed char)
TROPC_VECTORS(uchar, uchar)
TROPC_VECTORS(longlong, int64_t)
TROPC_VECTORS(ulonglong, uint64_t)

template <class A, class B> TROPC_INTRINSIC auto min(A a, B b) -> decltype(a + b) { return a < b ? a : b; }
template <class A, class B> TROPC_INTRINSIC auto max(A a, B b) -> decltype(a + b) { return a > b ? a : b; }
// These two drop a NaN.
TROPC_INTRINSIC float min(float a, float b) { return a < b || b != b ? a : b; }
TROPC_INTRINSIC float max(float a, float b) { return a > b || b != b ? a : b; }

TROPC_INTRINSIC float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
TROPC_INTRINSIC float __uint_as_float(uint a) { return __builtin_bit_cast(float, a); }
TROPC_INTRINSIC int __float_as_int(float a) { return __builtin_bit_cast(int, a); }
TROPC_INTRINSIC uint __float_as_uint(float a) { return __builtin_bit_cast(uint, a); }
TROPC_INTRINSIC float __fadd_rn(float a, float b) { return a + b; }
TROPC_INTRINSIC float __fsub_rn(float a, float b) { return a - b; }
TROPC_INTRINSIC float __fmul_rn(float a, float b) { return a * b; }
TROPC_INTRINSIC float __fdiv_rn(float a, float b) { return a / b; }

#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)

TROPC_INTRINSIC float tropc_maximum(float a, float b) { return __builtin_elementwise_maximum(a, b); }
TROPC_INTRINSIC float tropc_minimum(float a, float b) { return __builtin_elementwise_minimum(a, b); }
TROPC_INTRINSIC void tropc_fetch4(void *to, const void *from) { tropc_start_fetch(to, from, 4); }
TROPC_INTRINSIC void tropc_fetch8(void *to, const void *from) { tropc_start_fetch(to, from, 8); }
TROPC_INTRINSIC void tropc_fetch16(void *to, const void *from) { tropc_start_fetch(to, from, 16); }
TROPC_INTRINSIC uint tropc_fence32(uint a) { return a; }
TROPC_INTRINSIC uint64_t tropc_fence64(uint64_t a) { return a; }

TROPC_INTRINSIC int tropc_pair(short low, short high) { return (ushort)low | (uint)(ushort)high << 16; }
TROPC_INTRINSIC int tropc_pair_add(int a, int b) { return tropc_pair((uint)a + b, (a >> 16) + (b >> 16)); }
TROPC_INTRINSIC int tropc_pair_max(int a, int b) { return tropc_pair(max((short)a, (short)b), max(a >> 16, b >> 16)); }
TROPC_INTRINSIC int tropc_pair_min(int a, int b) { return tropc_pair(min((short)a, (short)b), min(a >> 16, b >> 16)); }
TROPC_INTRINSIC int tropc_pair_add_max(int a, int b, int c) { return tropc_pair_max(tropc_pair_add(a, b), c); }
TROPC_INTRINSIC int tropc_pair_add_min(int a, int b, int c) { return tropc_pair_min(tropc_pair_add(a, b), c); }
TROPC_INTRINSIC int tropc_pair_sum(int a, int total) { return total + (a >> 16) + (short)a; }

// float16 in software, since the host may have no instruction for it. Rounding a float32 sum of two halves gives
// the same as adding them directly.
struct half {
  ushort bits;
  half() = default;
  explicit half(float a) {
    float size = __builtin_fabsf(a);
    uint rebiased = __float_as_uint(size) - ((127 - 15) << 23);
    bits = size != size      ? 0x7fff
           : size >= 65520   ? 0x7c00
           : size < 0x1p-14f ? __float_as_uint(size + 0.5f) - __float_as_uint(0.5f)  // whose last bit is 2^-24
                             : (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
    bits |= __float_as_uint(a) >> 16 & 0x8000;
  }
  explicit operator float() const {
    uint fields = (bits & 0x7fff) << 13;
    float size = (bits & 0x7c00) == 0x7c00 ? __uint_as_float(fields | 0x7f800000) : __uint_as_float(fields) * 0x1p112f;
    return bits >> 15 ? -size : size;
  }
};
TROPC_INTRINSIC half __float2half_rn(float a) { return half(a); }
TROPC_INTRINSIC bool operator==(half a, half b) { return (float)a == (float)b; }
static half operator+(half a, half b) { return half((float)a + (float)b); }
static half tropc_maximum(half a, half b) { return half(tropc_maximum((float)a, (float)b)); }
static half tropc_minimum(half a, half b) { return half(tropc_minimum((float)a, (float)b)); }

TROPC_INTRINSIC int tropc_pair(half low, half high) { return tropc_pair((short)low.bits, (short)high.bits); }
TROPC_INTRINSIC half tropc_low_half(int a) { return __builtin_bit_cast(half, (ushort)a); }
TROPC_INTRINSIC half tropc_high_half(int a) { return tropc_low_half(a >> 16); }
#define TROPC_ON_BOTH_HALVES(name, function)                                    \
  static int name(int a, int b) {                                               \
    return tropc_pair(function(tropc_low_half(a), tropc_low_half(b)),           \
                      function(tropc_high_half(a), tropc_high_half(b)));        \
  }
TROPC_ON_BOTH_HALVES(tropc_halves_add, operator+)
TROPC_ON_BOTH_HALVES(tropc_halves_max, tropc_maximum)
TROPC_ON_BOTH_HALVES(tropc_halves_min, tropc_minimum)
TROPC_INTRINSIC int tropc_halves_add_max(int a, int b, int c) { return tropc_halves_max(tropc_halves_add(a, b), c); }
TROPC_INTRINSIC int tropc_halves_add_min(int a, int b, int c) { return tropc_halves_min(tropc_halves_add(a, b), c); }
