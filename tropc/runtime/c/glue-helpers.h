/* Helpers for the entry points of a bundle. */

/* The bits that a scanning kernel reports; `Special` in the IR. */
enum { TROPC_NAN = 1, TROPC_BOTH_INFINITIES = 6 };

static inline int tropc_sum_may_be_nan(int x, int w) {
  return ((x | w) & TROPC_NAN) || (x && w && (x | w) == TROPC_BOTH_INFINITIES);
}

/* Hides a variable from the optimiser, which could turn the loop around it into a multiply or a library call. */
#define TROPC_HIDE(variable) __asm__("" : "+r"(variable))

/* An empty tensor may be null, and C leaves even null + 0 undefined. */
#define TROPC_OFFSET(pointer, bytes) ((char *)((uintptr_t)(pointer) + (bytes)))

/* What the kernels of one sample work on. */
typedef struct tropc_call {
  char **tensors; /* the inputs, then the outputs */
  char *arena;
  char *scratch;                 /* for the buffers that live within one slice of a layer */
  const struct tropc_team *team; /* null on one thread */
  int set;                       /* which build of the kernels */
} tropc_call;
