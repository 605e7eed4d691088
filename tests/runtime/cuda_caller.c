/* Reads five samples from standard input, and writes their results three times: from net_run_batch, from a
 * context, and from GPU memory. Exits with the line of the first broken contract. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "net.h"

#define BATCH 5
#define EXPECT(condition) \
  if (!(condition)) return __LINE__

static unsigned char memory[NET_ARENA_BYTES + 1], *const arena = memory + 1;
static float x[BATCH * NET_INPUT0_ELEMENTS], y[BATCH * NET_OUTPUT0_ELEMENTS];

static void show(void) {
  fwrite(y, sizeof y, 1, stdout);
  memset(y, 0, sizeof y);
}

int main(void) {
  int (*retain)(void **, int), (*push)(void *), (*allocate)(void **, size_t);
  net_context context;
  const void *inputs[] = {x};
  void *outputs[] = {y}, *primary, *gpu_x, *gpu_y, *driver;
  const char *function;
  EXPECT(fread(x, sizeof x, 1, stdin) == 1);
  memset(memory, 0xff, sizeof memory);
  memset(&context, 0xff, sizeof context);

  EXPECT(net_run(NULL, x, y) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_run(arena, NULL, y) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_run_batch(arena, 0, x, y) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_run_batch(arena, BATCH, x, y) == TROPC_OK);
  show();

  EXPECT(net_init(&context, arena, net_arena_bytes(2, 1) - 1, 2, 1) == TROPC_ARENA_TOO_SMALL);
  EXPECT(net_init_on(&context, arena, NET_ARENA_BYTES, 2, 7) == TROPC_NO_DEVICE);
  EXPECT(net_driver_error(arena, &function) == 101 && !strcmp(function, "cuDeviceGet"));
  EXPECT(net_invoke(&context, 1, inputs, outputs) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_reserve(&context, 1) == TROPC_INVALID_ARGUMENT && !net_image(&context));
  EXPECT(net_init(&context, arena, net_arena_bytes(2, 1), 2, 1) == TROPC_OK);
  EXPECT(!strncmp(net_image(&context), "sm_", 3));
  EXPECT(net_invoke(&context, BATCH, inputs, outputs) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke(&context, 1, NULL, outputs) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_reserve(&context, BATCH) == TROPC_OK);
  EXPECT(net_invoke(&context, BATCH, inputs, outputs) == TROPC_OK);
  show();

  /* The stand-in's GPU memory can be reached from here. */
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  *(void **)&retain = dlsym(driver, "cuDevicePrimaryCtxRetain");
  *(void **)&push = dlsym(driver, "cuCtxPushCurrent_v2");
  *(void **)&allocate = dlsym(driver, "cuMemAlloc_v2");
  EXPECT(!retain(&primary, 0) && !push(primary) && !allocate(&gpu_x, sizeof x) && !allocate(&gpu_y, sizeof y));
  inputs[0] = memcpy(gpu_x, x, sizeof x), outputs[0] = gpu_y;
  EXPECT(net_invoke(&context, BATCH, inputs, outputs) == TROPC_DRIVER_ERROR);
  EXPECT(net_enqueue(&context, BATCH, inputs, outputs, NULL) == TROPC_OK);
  memcpy(y, gpu_y, sizeof y);
  show();

  net_destroy(&context);
  net_destroy(&context);
  EXPECT(net_enqueue(&context, 1, inputs, outputs, NULL) == TROPC_INVALID_ARGUMENT);
  return 0;
}
