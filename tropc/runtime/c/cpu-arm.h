/* Whether every core of a 64-bit ARM machine has half arithmetic. */
#if defined(__APPLE__) && defined(__ENVIRONMENT_MAC_OS_X_VERSION_MIN_REQUIRED__)

static inline int tropc_has_neon_fp16(void) { return 1; } /* as all Apple silicon does */

#elif defined(__APPLE__)

/* The kernel lists the CPU's features in a page that every process has: XNU's `_COMM_PAGE_CPU_CAPABILITIES`. */
static inline int tropc_has_neon_fp16(void) { return *(const volatile unsigned *)0xfffffc020 >> 3 & 1; }

#else

#include "asking-linux.h"

enum { TROPC_HWCAP_HALVES = 3 << 9 };

TROPC_INLINED int tropc_is_digit(char c) { return c >= '0' && c <= '9'; }

/* Linux lets a program read the ID registers from 4.11 on. Before that, trying is fatal. */
TROPC_INLINED int tropc_may_read_id_registers(void) {
  char names[6][65];
  const char *release = names[2];
  if (tropc_system_call(TROPC_UNAME, (long)names, 0, 0) || !tropc_is_digit(release[0])) return 0;
  if (tropc_is_digit(release[1]) || release[0] != '4') return tropc_is_digit(release[1]) || release[0] > '4';
  return tropc_is_digit(release[3]) && (release[2] > '1' || release[3] > '0');
}

__attribute__((noinline)) static int tropc_detect_halves(void) {
  if (!tropc_may_read_id_registers()) return tropc_capabilities(TROPC_HWCAP_HALVES);
  unsigned long features;
  __asm__ volatile("mrs %0, ID_AA64PFR0_EL1" : "=r"(features));
  /* Its fields for scalars and for vectors are 0 without halves, and negative without floats. */
  int scalars = features >> 16 & 15, vectors = features >> 20 & 15;
  return scalars > 0 && scalars < 8 && vectors > 0 && vectors < 8 ? TROPC_PRESENT : TROPC_ABSENT;
}

static inline int tropc_has_neon_fp16(void) { return tropc_is_present(tropc_detect_halves); }

#endif
