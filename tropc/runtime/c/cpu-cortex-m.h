/* Whether this core has what the kernels need. The entry points are Armv6-M code, so any core gets this far. */

enum { TROPC_THUMB2 = 1, TROPC_DSP = 2, TROPC_FPU = 4, TROPC_FPV5 = 8, TROPC_HELIUM = 16, TROPC_FLOAT_HELIUM = 32 };

/* Four bits of a register of the System Control Space. */
#define TROPC_FIELD(address, bit) (*(const volatile uint32_t *)(address) >> (bit) & 15)

static inline int tropc_core_has(int needed) {
  if (!needed) return 1;
  uint32_t control, exception;
  __asm__ volatile("mrs %0, control\n\tmrs %1, ipsr" : "=r"(control), "=r"(exception));
  if (control & 1 && !exception) return 1; /* unprivileged code would fault on these registers */

  if (TROPC_FIELD(0xe000ed00, 16) != 15) return 0;                         /* CPUID: the architecture */
  /* Of the Armv7-M parts, 0xc2N, only Cortex-M3 lacks the DSP extension. Later ones tell in ID_ISAR3. */
  int has_dsp = TROPC_FIELD(0xe000ed00, 12) == 12 ? TROPC_FIELD(0xe000ed00, 4) != 3 : TROPC_FIELD(0xe000ed6c, 4) >= 3;
  if (needed & TROPC_DSP && !has_dsp) return 0;
  if (!(needed & (TROPC_FPU | TROPC_HELIUM))) return 1;
  if (!(TROPC_FIELD(0xe000ed88, 20) & 1)) return 0;                        /* CPACR: there, and turned on */
  if (needed & TROPC_FPU && !TROPC_FIELD(0xe000ef40, 4)) return 0;         /* MVFR0: single precision */
  if (needed & TROPC_FPV5 && TROPC_FIELD(0xe000ef48, 4) < 4) return 0;     /* MVFR2: min, max and select */
  return TROPC_FIELD(0xe000ef44, 8) >= !!(needed & TROPC_HELIUM) + !!(needed & TROPC_FLOAT_HELIUM); /* MVFR1 */
}
