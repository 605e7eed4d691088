/* Ask Linux what an ARM CPU has, in 32-bit or 64-bit code. There is no C library to do it. */

enum { TROPC_UNKNOWN, TROPC_ABSENT, TROPC_PRESENT };
enum { TROPC_AT_FDCWD = -100, TROPC_O_CLOEXEC = 02000000, TROPC_AT_HWCAP = 16 };

/* The audit allows system instructions only in the function that detects, so its helpers are inlined. */
#define TROPC_INLINED __attribute__((always_inline)) static inline

#ifdef __aarch64__
enum { TROPC_OPENAT = 56, TROPC_CLOSE = 57, TROPC_READ = 63, TROPC_UNAME = 160 };
#define TROPC_CALL_NUMBER __asm__("x8")
#define TROPC_ARGUMENT(n) __asm__("x" #n)
#else
enum { TROPC_OPENAT = 322, TROPC_CLOSE = 6, TROPC_READ = 3 };
#define TROPC_CALL_NUMBER __asm__("r7")
#define TROPC_ARGUMENT(n) __asm__("r" #n)
#endif

TROPC_INLINED long tropc_system_call(long number, long a, long b, long c) {
  register long which TROPC_CALL_NUMBER = number;
  register long first TROPC_ARGUMENT(0) = a, second TROPC_ARGUMENT(1) = b, third TROPC_ARGUMENT(2) = c;
  __asm__ volatile("svc 0" : "+r"(first) : "r"(which), "r"(second), "r"(third) : "memory");
  return first;
}

/* Whether `getauxval(AT_HWCAP)` would have all these bits. A sandbox may hide the file. */
TROPC_INLINED int tropc_capabilities(unsigned long bits) {
  long file = tropc_system_call(TROPC_OPENAT, TROPC_AT_FDCWD, (long)"/proc/self/auxv", TROPC_O_CLOEXEC);
  if (file < 0) return TROPC_UNKNOWN;
  unsigned long entry[2];
  int found = TROPC_UNKNOWN;
  while (!found && tropc_system_call(TROPC_READ, file, (long)entry, sizeof entry) == sizeof entry)
    if (entry[0] == TROPC_AT_HWCAP) found = ~entry[1] & bits ? TROPC_ABSENT : TROPC_PRESENT;
  tropc_system_call(TROPC_CLOSE, file, 0, 0);
  return found;
}

/* Asking enters the kernel, so the answer is kept: a bundle has one question. Racing threads store the same word. */
TROPC_INLINED int tropc_is_present(int (*detect)(void)) {
  static int known;
  int found = __atomic_load_n(&known, __ATOMIC_RELAXED);
  if (found == TROPC_UNKNOWN) __atomic_store_n(&known, found = detect(), __ATOMIC_RELAXED);
  return found == TROPC_PRESENT;
}
