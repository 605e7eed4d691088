/* Helpers for the entry points of a bundle. */

/* The bits that a scanning kernel reports; `Special` in the IR. */
enum { TROPC_NAN = 1, TROPC_BOTH_INFINITIES = 6 };

static inline int tropc_sum_may_be_nan(int x, int w) {
  return ((x | w) & TROPC_NAN) || (x && w && (x | w) == TROPC_BOTH_INFINITIES);
}

/* The empty statement hides the pointer from the optimiser, which could turn the steps into a multiply. */
#define TROPC_ADVANCE(pointer, count) \
  do {                                \
    pointer += count;                 \
    __asm__("" : "+r"(pointer));      \
  } while (0)

static inline int tropc_has_sse2(void) { return 1; }
static inline int tropc_has_neon(void) { return 1; }
