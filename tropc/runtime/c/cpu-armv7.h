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

enum { TROPC_READ = 3, TROPC_OPEN = 5, TROPC_CLOSE = 6, TROPC_O_CLOEXEC = 02000000 };
enum { TROPC_AT_HWCAP = 16, TROPC_HWCAP_NEON = 1 << 12 };
enum { TROPC_NEON_UNKNOWN, TROPC_NEON_ABSENT, TROPC_NEON_PRESENT };

__attribute__((always_inline)) static inline long tropc_system_call(long number, long a, long b, long c) {
  register long r7 __asm__("r7") = number, r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c;
  __asm__ volatile("svc 0" : "+r"(r0) : "r"(r7), "r"(r1), "r"(r2) : "memory");
  return r0;
}

/* What `getauxval(AT_HWCAP)` would say, if there were a C library. Where Linux will not tell, NEON is assumed. */
__attribute__((noinline)) static int tropc_detect_neon(void) {
  long file = tropc_system_call(TROPC_OPEN, (long)"/proc/self/auxv", TROPC_O_CLOEXEC, 0);
  if (file < 0) return TROPC_NEON_PRESENT;
  unsigned long entry[2];
  int found = TROPC_NEON_PRESENT;
  while (tropc_system_call(TROPC_READ, file, (long)entry, sizeof entry) == sizeof entry)
    if (entry[0] == TROPC_AT_HWCAP && !(entry[1] & TROPC_HWCAP_NEON)) found = TROPC_NEON_ABSENT;
  tropc_system_call(TROPC_CLOSE, file, 0, 0);
  return found;
}

/* Asking enters the kernel, so the answer is kept. Racing threads store the same word. */
static inline int tropc_has_neon32(void) {
  static int known;
  int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found == TROPC_NEON_UNKNOWN) __atomic_store_n(&known, found = tropc_detect_neon(), __ATOMIC_RELAXED);
  return found == TROPC_NEON_PRESENT;
}

#endif
