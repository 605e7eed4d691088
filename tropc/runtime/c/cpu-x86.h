/* Which of the x86-64 levels v3 (AVX2) and v4 (AVX-512) the CPU and the operating system support. */
#include <cpuid.h>

enum { TROPC_LEVEL_UNKNOWN, TROPC_LEVEL_SSE2, TROPC_LEVEL_AVX2, TROPC_LEVEL_AVX512 };
enum { TROPC_SAVES_YMM = 0x06, TROPC_SAVES_ZMM = 0xe6 }; /* bits of XCR0 */

static inline int tropc_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

__attribute__((noinline)) static int tropc_detect_level(void) {
  unsigned a, b, c, d, saved, v2 = bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !tropc_all(c, v2 | bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE))
    return TROPC_LEVEL_SSE2;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!tropc_all(saved, TROPC_SAVES_YMM)) return TROPC_LEVEL_SSE2;
  if (!__get_cpuid(0x80000001, &a, &b, &c, &d) || !tropc_all(c, bit_LZCNT)) return TROPC_LEVEL_SSE2;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !tropc_all(b, bit_AVX2 | bit_BMI | bit_BMI2))
    return TROPC_LEVEL_SSE2;
  unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
  return tropc_all(b, avx512) && tropc_all(saved, TROPC_SAVES_ZMM) ? TROPC_LEVEL_AVX512 : TROPC_LEVEL_AVX2;
}

/* CPUID costs microseconds in a virtual machine, so the answer is kept. Racing threads store the same word. */
static inline int tropc_level(void) {
  static int known;
  int level = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (level == TROPC_LEVEL_UNKNOWN) __atomic_store_n(&known, level = tropc_detect_level(), __ATOMIC_RELAXED);
  return level;
}

static inline int tropc_has_sse2(void) { return 1; }
static inline int tropc_has_avx2(void) { return tropc_level() >= TROPC_LEVEL_AVX2; }
static inline int tropc_has_avx512(void) { return tropc_level() >= TROPC_LEVEL_AVX512; }
