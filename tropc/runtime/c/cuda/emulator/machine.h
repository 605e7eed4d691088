/* What the parts of the emulator share. driver.c includes them all, as one translation unit. */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "../driver-api.h"

#define EXPORTED __attribute__((visibility("default")))

enum { MOST_THREADS = 1024, MOST_BLOCKS = 0x7fffffff, MOST_SHARED_BYTES = 48 << 10, MOST_PARAMETERS = 512 };
enum {
  CUDA_ERROR_INVALID_VALUE = 1,
  CUDA_ERROR_NOT_INITIALIZED = 3,
  CUDA_ERROR_INVALID_CONTEXT = 201,
  CUDA_ERROR_INVALID_HANDLE = 400,
  CUDA_ERROR_NOT_FOUND = 500,
  CUDA_ERROR_ILLEGAL_ADDRESS = 700,
  CUDA_ERROR_MISALIGNED_ADDRESS = 716,
  CUDA_ERROR_LAUNCH_FAILED = 719,
  CUDA_ERROR_NOT_SUPPORTED = 801,
  CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
  CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901,
};

/* The machine to simulate, and what has happened on it. `Machine` in runtime/cuda/emulator.py is the same. */
EXPORTED struct {
  int has_driver, gpus, capability;
  int failing_call, failing_result; /* the call that takes `calls` to this number returns this */
  int calls, held;                  /* `held` counts memory, handles and retained contexts */
  size_t free_bytes;
  char fault[512];
  char log[8192]; /* the names of the calls since it was last emptied, until it is full */
} tropc_machine = {.has_driver = 1, .gpus = 1, .free_bytes = (size_t)16 << 30};

/* The last parameter is the batch, and the others are pointers. */
typedef struct {
  const char *name;
  unsigned most_threads, parameters;
  void (*run)(const uint64_t *parameters);
} kernel;
extern const kernel tropc_kernels[]; /* ends with a null name */
extern const int tropc_capability;   /* of the bundle's best image */

[[gnu::constructor]] static void choose_gpu(void) { tropc_machine.capability = tropc_capability; }

typedef struct {
  uintptr_t start;
  size_t bytes;
} span;

static bool holds(span s, uintptr_t address, size_t bytes) {
  return address - s.start <= s.bytes && bytes <= s.bytes - (address - s.start);
}

/* NaN as floats, and far out at both ends as integers, so that it wins a min or a max. */
static void poison(void *memory, size_t bytes) {
  const uint32_t words[] = {0x7fff7fff, 0xff808001};
  for (size_t at = 0; at + sizeof words <= bytes; at += sizeof words) __builtin_memcpy((char *)memory + at, words, sizeof words);
  memcpy((char *)memory + bytes / sizeof words * sizeof words, words, bytes % sizeof words);
}
