/* Whether every core of a 64-bit ARM machine has half arithmetic. There is no C library to ask. */
#if defined(__APPLE__) && defined(__ENVIRONMENT_MAC_OS_X_VERSION_MIN_REQUIRED__)

static inline int tropc_has_neon_fp16(void) { return 1; } /* as all Apple silicon does */

#elif defined(__APPLE__)

/* The kernel lists the CPU's features in a page that every process has: XNU's `_COMM_PAGE_CPU_CAPABILITIES`. */
static inline int tropc_has_neon_fp16(void) { return *(const volatile unsigned *)0xfffffc020 >> 3 & 1; }

#else

enum { TROPC_OPENAT = 56, TROPC_CLOSE = 57, TROPC_READ = 63, TROPC_UNAME = 160 };
enum { TROPC_AT_FDCWD = -100, TROPC_O_CLOEXEC = 02000000, TROPC_AT_HWCAP = 16, TROPC_HWCAP_HALVES = 3 << 9 };
enum { TROPC_HALVES_UNKNOWN, TROPC_HALVES_ABSENT, TROPC_HALVES_PRESENT };

/* The audit allows system instructions in tropc_detect_halves alone, so its helpers are inlined. */
#define TROPC_INLINED __attribute__((always_inline)) static inline

TROPC_INLINED long tropc_system_call(long number, long a, long b, long c) {
  register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
  __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
  return x0;
}

TROPC_INLINED int tropc_is_digit(char c) { return c >= '0' && c <= '9'; }

/* Linux lets a program read the ID registers from 4.11 on. Before that, trying is fatal. */
TROPC_INLINED int tropc_may_read_id_registers(void) {
  char names[6][65];
  const char *release = names[2];
  if (tropc_system_call(TROPC_UNAME, (long)names, 0, 0) || !tropc_is_digit(release[0])) return 0;
  if (tropc_is_digit(release[1]) || release[0] != '4') return tropc_is_digit(release[1]) || release[0] > '4';
  return tropc_is_digit(release[3]) && (release[2] > '1' || release[3] > '0');
}

/* What `getauxval(AT_HWCAP)` would say. A sandbox may hide the file. */
TROPC_INLINED int tropc_halves_by_auxiliary_vector(void) {
  long file = tropc_system_call(TROPC_OPENAT, TROPC_AT_FDCWD, (long)"/proc/self/auxv", TROPC_O_CLOEXEC);
  if (file < 0) return TROPC_HALVES_UNKNOWN;
  unsigned long entry[2];
  int found = TROPC_HALVES_UNKNOWN;
  while (!found && tropc_system_call(TROPC_READ, file, (long)entry, sizeof entry) == sizeof entry)
    if (entry[0] == TROPC_AT_HWCAP) found = ~entry[1] & TROPC_HWCAP_HALVES ? TROPC_HALVES_ABSENT : TROPC_HALVES_PRESENT;
  tropc_system_call(TROPC_CLOSE, file, 0, 0);
  return found;
}

__attribute__((noinline)) static int tropc_detect_halves(void) {
  if (!tropc_may_read_id_registers()) return tropc_halves_by_auxiliary_vector();
  unsigned long features;
  __asm__ volatile("mrs %0, ID_AA64PFR0_EL1" : "=r"(features));
  /* Its fields for scalars and for vectors are 0 without halves, and negative without floats. */
  int scalars = features >> 16 & 15, vectors = features >> 20 & 15;
  return scalars > 0 && scalars < 8 && vectors > 0 && vectors < 8 ? TROPC_HALVES_PRESENT : TROPC_HALVES_ABSENT;
}

/* Asking enters the kernel, so the answer is kept. Racing threads store the same word. */
static inline int tropc_has_neon_fp16(void) {
  static int known;
  int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found == TROPC_HALVES_UNKNOWN) __atomic_store_n(&known, found = tropc_detect_halves(), __ATOMIC_RELAXED);
  return found == TROPC_HALVES_PRESENT;
}

#endif
