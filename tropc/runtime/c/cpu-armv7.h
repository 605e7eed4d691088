/* Whether a 32-bit ARM has NEON, and what to do about its flushing of denormals. */

/* NEON takes denormals for 0, and leaves a flag whenever it has: IDC for an operand, UFC for a result. Only then is
 * the work done again, by the same kernel on the scalar unit, which follows IEEE. The caller keeps its flags. */
enum { TROPC_FLUSHED = 1 << 7 | 1 << 3 };
/* NEON also drops a NaN's sign and payload. The scalar unit must too, or the bits would tell which one ran. */
enum { TROPC_DEFAULT_NAN = 1 << 25 };

static inline unsigned tropc_float_status(void) {
  unsigned status;
  __asm__ volatile("vmrs %0, fpscr" : "=r"(status)::"memory");
  return status;
}

static inline void tropc_set_float_status(unsigned status) { __asm__ volatile("vmsr fpscr, %0" ::"r"(status) : "memory"); }

#define TROPC_WITHOUT_FLUSHING(on_neon, on_scalars)                        \
  do {                                                                     \
    unsigned before = tropc_float_status();                                \
    tropc_set_float_status((before & ~TROPC_FLUSHED) | TROPC_DEFAULT_NAN); \
    on_neon;                                                               \
    if (tropc_float_status() & TROPC_FLUSHED) on_scalars;                  \
    tropc_set_float_status(before);                                        \
  } while (0)

#ifdef __ANDROID__

static inline int tropc_has_neon32(void) { return 1; } /* as every device from Android 6 on does */

#else

#include "asking-linux.h"

enum { TROPC_HWCAP_NEON = 1 << 12 };

/* Where Linux will not tell, NEON is assumed. */
__attribute__((noinline)) static int tropc_detect_neon(void) {
  return tropc_capabilities(TROPC_HWCAP_NEON) == TROPC_ABSENT ? TROPC_ABSENT : TROPC_PRESENT;
}

static inline int tropc_has_neon32(void) { return tropc_is_present(tropc_detect_neon); }

#endif
