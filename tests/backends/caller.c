/* Reads three samples from standard input, and writes their results twice: from net_run, then from a context.
 * Exits with the first bad status, or with the line of the first broken contract. */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

#define BATCH 3
#define EXPECT(condition) \
  if (!(condition)) return __LINE__

/* Memory that ends at an inaccessible page, and starts out full of NaN. */
static void *guarded(size_t bytes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), rounded = (bytes + page - 1) / page * page;
  char *start = mmap(NULL, rounded + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + rounded, page, PROT_NONE)) abort();
  return memset(start + rounded - bytes, 0xff, bytes);
}

int main(void) {
  size_t arena_bytes = net_arena_bytes(BATCH, 1);
  float *x = guarded(BATCH * NET_INPUT0_ELEMENTS * sizeof *x), *y = guarded(BATCH * NET_OUTPUT0_ELEMENTS * sizeof *y);
  unsigned char *odd_arena = guarded(NET_ARENA_BYTES + 1), *arena = guarded(arena_bytes);
  EXPECT(fread(x, NET_INPUT0_ELEMENTS * sizeof *x, BATCH, stdin) == BATCH);

  for (int i = 0; i < BATCH; i++) {
    tropc_status status = net_run(odd_arena, x + i * NET_INPUT0_ELEMENTS, y + i * NET_OUTPUT0_ELEMENTS);
    if (status != TROPC_OK) return (int)status;
  }
  fwrite(y, NET_OUTPUT0_ELEMENTS * sizeof *y, BATCH, stdout);
  memset(y, 0, BATCH * NET_OUTPUT0_ELEMENTS * sizeof *y);

  net_context context;
  const void *inputs[] = {x};
  void *outputs[] = {y};
  EXPECT(net_run(NULL, x, y) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_run(arena, NULL, y) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_run(arena, x, NULL) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_init(&context, arena, arena_bytes - 1, BATCH, 1) == TROPC_ARENA_TOO_SMALL);
  EXPECT(net_invoke(&context, 1, inputs, outputs) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_init(&context, arena, arena_bytes, BATCH, 1) == TROPC_OK);
  EXPECT(net_invoke(&context, BATCH + 1, inputs, outputs) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke(&context, BATCH, inputs, outputs) == TROPC_OK);
  fwrite(y, NET_OUTPUT0_ELEMENTS * sizeof *y, BATCH, stdout);
  net_destroy(&context);
  EXPECT(net_invoke(&context, 1, inputs, outputs) == TROPC_INVALID_ARGUMENT);
  return 0;
}
