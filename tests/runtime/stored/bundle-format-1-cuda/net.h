/* net: a model compiled by tropc 0.1.0 for NVIDIA GPUs and x86_64-linux-gnu.
 *
 * The library loads NVIDIA's driver when it is first called, and needs no other part of CUDA. It works in the
 * GPU's primary context, and leaves the calling thread's current context as it was.
 *
 * Tensors are dense and row-major, in the model's own order and layout, and aligned for their element type.
 * A bool is one byte, 0 or 1.
 * Outputs must not overlap each other, the inputs or the arena. Nothing outside them is read or written.
 *
 * The arena is scratch memory of any alignment and any contents. Calls may run concurrently if each has its
 * own arena.
 *
 * Tensors and the arena are in host memory, except where noted. The library allocates the GPU memory it needs.
 */
#ifndef TROPC_MODEL_net_H
#define TROPC_MODEL_net_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TROPC_STATUS_DEFINED
#define TROPC_STATUS_DEFINED
#define TROPC_GPU_STATUSES_DEFINED
typedef enum tropc_status {
  TROPC_OK = 0,
  TROPC_INVALID_ARGUMENT = 1, /* a null pointer, or a batch that the model or context does not take */
  TROPC_UNSUPPORTED_CPU = 2,  /* this CPU lacks instructions that the bundle was compiled for */
  TROPC_ARENA_TOO_SMALL = 3,
  TROPC_INDEX_OUT_OF_RANGE = 4, /* a Gather was given an index beyond its axis; the outputs are unspecified */
  TROPC_NO_DRIVER = 5, /* NVIDIA's driver, libcuda.so.1, is missing or older than CUDA 12 */
  TROPC_NO_DEVICE = 6, /* the driver finds no such GPU */
  TROPC_UNSUPPORTED_GPU = 7, /* the bundle holds no code that this GPU and its driver can run */
  TROPC_OUT_OF_MEMORY = 8, /* the GPU is out of memory */
  TROPC_DRIVER_ERROR = 9 /* a call to the GPU's driver failed */
} tropc_status;
#elif !defined TROPC_GPU_STATUSES_DEFINED
/* An older bundle's header came first. In C++ its enum cannot hold these, so the type becomes its integer. */
#define TROPC_GPU_STATUSES_DEFINED
#define tropc_status unsigned
#define TROPC_NO_DRIVER 5
#define TROPC_NO_DEVICE 6
#define TROPC_UNSUPPORTED_GPU 7
#define TROPC_OUT_OF_MEMORY 8
#define TROPC_DRIVER_ERROR 9
#endif

/* An integer bundle was given NaN; the outputs are unspecified. It is a macro, since the enum may come from an
 * older bundle's header. */
#ifndef TROPC_NAN_INPUT
#define TROPC_NAN_INPUT ((tropc_status)10)
#endif

#define NET_ARENA_BYTES 2776
#define NET_INPUT_COUNT 1
#define NET_OUTPUT_COUNT 1

/* Shapes and sizes are those of one sample. A BATCHED tensor holds its samples one after another. */
#define NET_INPUT0_NAME "x"
#define NET_INPUT0_TYPE float
#define NET_INPUT0_RANK 2
#define NET_INPUT0_SHAPE {1, 2}
#define NET_INPUT0_ELEMENTS 2
#define NET_INPUT0_BATCHED 1
#define NET_OUTPUT0_NAME "y"
#define NET_OUTPUT0_TYPE float
#define NET_OUTPUT0_RANK 2
#define NET_OUTPUT0_SHAPE {1, 2}
#define NET_OUTPUT0_ELEMENTS 2
#define NET_OUTPUT0_BATCHED 1

/* Runs one sample. `arena` holds NET_ARENA_BYTES. Each call starts the GPU and uploads the weights, which
 * can take a second: to run the model more than once, use a context. */
tropc_status net_run(void *arena, const float *input0, float *output0);

/* Runs `batch` samples in the same arena. A model with no BATCHED input takes only a batch of 1. */
tropc_status net_run_batch(void *arena, size_t batch, const float *input0, float *output0);

/* The general form: a context that the caller owns. Its fields are private. */
typedef struct net_context {
  void *arena;
  size_t batch;
} net_context;

/* The arena that a context needs for at most `batch` samples a call, on at most `threads` threads. */
size_t net_arena_bytes(size_t batch, size_t threads);

/* Prepares a context, which borrows `arena` until it is destroyed. `batch` and `threads` are upper bounds:
 * this library starts no threads. It uploads the weights to GPU 0, and allocates there for `batch` samples. */
tropc_status net_init(net_context *context, void *arena, size_t arena_bytes, size_t batch, size_t threads);

/* Runs `batch` samples. `inputs` and `outputs` hold one pointer per tensor. One call at a time per context. */
tropc_status net_invoke(net_context *context, size_t batch, const void *const *inputs, void *const *outputs);

/* Waits for the GPU and frees its memory. Gives the arena back. Invoking the context afterwards returns TROPC_INVALID_ARGUMENT. */
void net_destroy(net_context *context);

/* net_init on a chosen GPU, numbered as by CUDA. */
tropc_status net_init_on(net_context *context, void *arena, size_t arena_bytes, size_t batch, int gpu);

/* Raises the batch that a context takes, and keeps its weights. It may wait for the GPU, so do not call it
 * during a stream capture. If memory runs out, the context stays as it was. */
tropc_status net_reserve(net_context *context, size_t batch);

/* net_invoke for tensors in GPU memory. It queues the work on `stream`, a cudaStream_t or CUstream of the
 * GPU's primary context, and returns without waiting, unless the model has indices to check. Tensors that are not
 * aligned to 16 bytes cost a copy. Calls on different streams take turns with the context's GPU memory.
 *
 * The stream may be under capture. Inputs then go unchecked, the graph is valid until the context is destroyed,
 * and it must not run at the same time as other work of the context. */
tropc_status net_enqueue(net_context *context, size_t batch, const void *const *inputs, void *const *outputs, void *stream);

/* The code that the context loaded, such as "sm_90". */
const char *net_image(const net_context *context);

/* After a status from TROPC_NO_DRIVER on, the CUresult behind it, or 0. `arena` is the one given to the call or
 * to its context. `function` may be null; it receives the name of the driver function that failed, or null. */
int net_driver_error(const void *arena, const char **function);

#ifndef TROPC_LAUNCH_TIME_DEFINED
#define TROPC_LAUNCH_TIME_DEFINED
typedef struct tropc_launch_time {
  const char *kernel;
  int layer; /* its place among the layers of manifest.json; -1 for copies to the outputs */
  int runs;      /* 0 for a launch that serves other batches; more than 1 if the batch ran in passes */
  float milliseconds;
} tropc_launch_time;
#endif

size_t net_launch_count(void);

/* net_invoke with an event between launches. `times` has room for net_launch_count() of them. */
tropc_status net_profile(net_context *context, size_t batch, const void *const *inputs, void *const *outputs, tropc_launch_time *times);

#ifdef __cplusplus
}
#endif

#endif
