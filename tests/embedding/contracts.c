/* Holds any bundle named `net` to the contracts of its header.
 *
 *   contracts BATCH < inputs > outputs
 *
 * It runs the batch in every way that the API allows, and each must give the same status and the same bytes. Every
 * tensor and arena touches an inaccessible page. It exits with that status, or with BROKEN. */
#define _DEFAULT_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"
#include "tropc_pool.h"

enum { BROKEN = 99, INPUTS = NET_INPUT_COUNT, TENSORS = NET_INPUT_COUNT + NET_OUTPUT_COUNT };

#define EXPECT(condition)                                          \
  do {                                                             \
    if (!(condition)) {                                            \
      fprintf(stderr, "line %d: not %s\n", __LINE__, #condition); \
      exit(BROKEN);                                                \
    }                                                              \
  } while (0)

/* Memory ends `gap` bytes before a guard page, or starts that far after one. */
typedef struct { int at_start; size_t gap; } placement;
typedef struct { unsigned char *pages, *start; size_t mapped, bytes; } region;

static size_t batch;
static tropc_tensor_info infos[TENSORS];
static unsigned char *wanted[TENSORS];
static tropc_status wanted_status;
static tropc_pool pool;

static region guarded(size_t bytes, placement place) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (bytes + place.gap + page - 1) / page * page;
  unsigned char *pages = mmap(NULL, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && (!room || !mprotect(pages + page, room, PROT_READ | PROT_WRITE)));
  memset(pages + page, 0xff, room); /* NaN, as floats */
  return (region){pages, pages + page + (place.at_start ? place.gap : room - bytes - place.gap), room + 2 * page, bytes};
}

/* What lies between the memory and its guard pages must be untouched. */
static void release(region r) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  for (unsigned char *byte = r.pages + page; byte < r.start; byte++) EXPECT(*byte == 0xff);
  for (unsigned char *byte = r.start + r.bytes; byte < r.pages + r.mapped - page; byte++) EXPECT(*byte == 0xff);
  munmap(r.pages, r.mapped);
}

static size_t bytes_of(size_t tensor, size_t samples) { return infos[tensor].bytes * (infos[tensor].batched ? samples : 1); }

typedef struct {
  size_t threads;
  tropc_parallel_for parallel_for;
  placement place;
  int by_layers;
} way;

static tropc_status invoke_by_layers(net_context *context, void **tensors) {
  tropc_status status = TROPC_OK;
  for (size_t sample = 0; sample < batch; sample++) {
    void *one[TENSORS];
    for (size_t i = 0; i < TENSORS; i++) one[i] = (char *)tensors[i] + (infos[i].batched ? sample * infos[i].bytes : 0);
    for (size_t layer = 0; layer <= NET_LAYER_COUNT && status == TROPC_OK; layer++)
      status = net_invoke_layers(context, layer, 1, (const void *const *)one, one + INPUTS);
  }
  return status;
}

/* The first way that is tried sets what the others must give. */
static void try(way w) {
  region arena = guarded(net_arena_bytes(batch, w.threads), w.place), regions[TENSORS];
  void *tensors[TENSORS];
  for (size_t i = 0; i < TENSORS; i++) {
    tensors[i] = (regions[i] = guarded(bytes_of(i, batch), w.place)).start;
    if (i >= INPUTS) continue;
    memcpy(tensors[i], wanted[i], regions[i].bytes);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    EXPECT(!regions[i].bytes || !mprotect(regions[i].pages + page, regions[i].mapped - 2 * page, PROT_READ));
  }
  net_context context;
  tropc_status status = net_init(&context, arena.start, arena.bytes, batch, w.threads);
  if (status == TROPC_OK) status = net_set_parallel_for(&context, w.parallel_for, &pool);
  if (status == TROPC_OK)
    status = w.by_layers ? invoke_by_layers(&context, tensors)
                         : net_invoke(&context, batch, (const void *const *)tensors, tensors + INPUTS);
  net_destroy(&context);
  if (!wanted[INPUTS]) {
    wanted_status = status;
    for (size_t i = INPUTS; i < TENSORS; i++) wanted[i] = memcpy(malloc(regions[i].bytes + 1), tensors[i], regions[i].bytes);
  }
  EXPECT(status == wanted_status);
  for (size_t i = 0; i < TENSORS; i++) {
    EXPECT(status != TROPC_OK || !memcmp(tensors[i], wanted[i], regions[i].bytes));
    release(regions[i]);
  }
  release(arena);
}

/* The last index then takes every task, in another order and in the last thread's memory. */
static size_t backwards_calls;
static void backwards(void *given_pool, tropc_task task, void *data, size_t count) {
  EXPECT(given_pool == &pool && count >= 2 && count <= 64);
  backwards_calls++;
  while (count--) task(data, count);
}

static void *try_on_pool(void *unused) {
  for (int round = 0; round < 3; round++) try((way){3, tropc_pool_run, {0, 0}, 0});
  return unused;
}

static void check_refusals(void) {
  static unsigned char arena[NET_ARENA_BYTES];
  void *nothing[TENSORS] = {0}, **tensors = (void **)wanted;
  const void *const *inputs = (const void *const *)tensors;
  tropc_tensor_info info;
  net_context context;
  EXPECT(net_describe_input(NET_INPUT_COUNT, &info) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_describe_output(0, NULL) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_arena_bytes(SIZE_MAX, 1) == NET_ARENA_BYTES);
  EXPECT(net_arena_bytes(SIZE_MAX, SIZE_MAX) == net_arena_bytes(SIZE_MAX, 64));
  EXPECT(net_init(NULL, arena, sizeof arena, 1, 1) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_init(&context, arena, sizeof arena, 0, 1) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_init(&context, arena, sizeof arena, 1, 0) == TROPC_INVALID_ARGUMENT);
  /* Until threads are lent, one thread's arena is enough. */
  int wants_more = net_arena_bytes(batch, 2) > sizeof arena;
  EXPECT(net_init(&context, arena, net_arena_bytes(batch, 2) - (size_t)wants_more, batch, 2) == TROPC_OK);
  EXPECT(net_set_parallel_for(&context, backwards, &pool) == (wants_more ? TROPC_ARENA_TOO_SMALL : TROPC_OK));
  EXPECT(net_init(&context, arena, sizeof arena, batch, 2) == TROPC_OK);
  EXPECT(net_invoke(&context, batch, inputs, tensors + INPUTS) == wanted_status);
  EXPECT(net_init(&context, arena, sizeof arena - 1, batch, 2) == TROPC_ARENA_TOO_SMALL);
  EXPECT(net_set_parallel_for(&context, backwards, &pool) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke_layers(&context, 0, 1, inputs, tensors + INPUTS) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_init(&context, arena, sizeof arena, 1, 1) == TROPC_OK);
  EXPECT(net_invoke(&context, 0, inputs, tensors + INPUTS) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke(&context, 1, inputs, NULL) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke(&context, 1, inputs, nothing) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke_layers(&context, 0, NET_LAYER_COUNT + 2, inputs, tensors + INPUTS) == TROPC_INVALID_ARGUMENT);
  EXPECT(net_invoke_layers(&context, 1, SIZE_MAX, inputs, tensors + INPUTS) == TROPC_INVALID_ARGUMENT);
  net_destroy(&context);
  net_destroy(&context);
  net_destroy(NULL);
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  batch = strtoul(argv[1], NULL, 10);
  for (size_t i = 0; i < TENSORS; i++) {
    EXPECT((i < INPUTS ? net_describe_input(i, infos + i) : net_describe_output(i - INPUTS, infos + i)) == TROPC_OK);
    if (i < INPUTS) EXPECT(fread(wanted[i] = malloc(bytes_of(i, batch) + 1), 1, bytes_of(i, batch), stdin) == bytes_of(i, batch));
  }
  EXPECT(tropc_pool_init(&pool, 3) == 3);

  try((way){1, NULL, {0, 0}, 0});
  try((way){1, NULL, {1, 0}, 1});
  try((way){4, NULL, {1, 1}, 0});
  for (size_t threads = 2; threads <= 5; threads++) {
    try((way){threads, backwards, {0, threads - 2}, 0});
    try((way){threads, tropc_pool_run, {1, threads - 2}, threads == 3});
  }
  try((way){100, backwards, {0, 0}, 0});
  pthread_t other;
  EXPECT(!pthread_create(&other, NULL, try_on_pool, NULL));
  try_on_pool(NULL);
  EXPECT(!pthread_join(other, NULL));
  tropc_pool_destroy(&pool);

  if (wanted_status != TROPC_UNSUPPORTED_CPU) check_refusals();
  for (size_t i = INPUTS; i < TENSORS; i++) fwrite(wanted[i], 1, bytes_of(i, batch), stdout);
  fprintf(stderr, "%s; shared %zu times\n", net_status_message(wanted_status), backwards_calls);
  return (int)wanted_status;
}
