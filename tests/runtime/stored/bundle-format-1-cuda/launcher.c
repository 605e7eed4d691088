/* The host code of net: its tables, a launcher that is the same for every model, and the entry points.
 * The libraries hold it already. The emulator builds it again when they are for another CPU. */
#pragma GCC visibility push(default)
#include "net.h"
#pragma GCC visibility pop

/* The part of NVIDIA's driver API that the launcher uses, so that no toolkit is needed. It is all in CUDA 12.0. */
#include <stddef.h>

typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUevent_st *CUevent;
typedef struct CUfunc_st *CUfunction;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUmod_st *CUmodule;
typedef struct CUstream_st *CUstream;

typedef struct {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra;
  struct CUkern_st *kern;
  CUcontext ctx;
} CUDA_KERNEL_NODE_PARAMS;

enum {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_STUB_LIBRARY = 34,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_INVALID_DEVICE = 101,
  CUDA_ERROR_INVALID_IMAGE = 200,
  CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
  CUDA_ERROR_JIT_COMPILER_NOT_FOUND = 221,
  CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
  CUDA_ERROR_JIT_COMPILATION_DISABLED = 223,
};
enum { CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76 };
enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DEFAULT = 0, CU_EVENT_DISABLE_TIMING = 2 };
#define CU_STREAM_LEGACY ((CUstream)1)
#define CU_STREAM_PER_THREAD ((CUstream)2)

/* Each function's exported name and parameters. All return a CUresult. */
#define TROPC_DRIVER_FUNCTIONS(F)                                                                              \
  F(cuInit, unsigned)                                                                                          \
  F(cuDeviceGet, CUdevice *, int)                                                                              \
  F(cuDeviceGetAttribute, int *, unsigned, CUdevice)                                                           \
  F(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                                           \
  F(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                                    \
  F(cuCtxGetCurrent, CUcontext *)                                                                              \
  F(cuCtxPushCurrent_v2, CUcontext)                                                                            \
  F(cuCtxPopCurrent_v2, CUcontext *)                                                                           \
  F(cuCtxSynchronize, void)                                                                                    \
  F(cuModuleLoadData, CUmodule *, const void *)                                                                \
  F(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                                 \
  F(cuModuleUnload, CUmodule)                                                                                  \
  F(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                                      \
  F(cuMemFree_v2, CUdeviceptr)                                                                                 \
  F(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                                         \
  F(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                                               \
  F(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                                          \
  F(cuMemsetD32Async, CUdeviceptr, unsigned, size_t, CUstream)                                                 \
  F(cuStreamCreate, CUstream *, unsigned)                                                                      \
  F(cuStreamDestroy_v2, CUstream)                                                                              \
  F(cuStreamIsCapturing, CUstream, unsigned *)                                                                 \
  F(cuStreamSynchronize, CUstream)                                                                             \
  F(cuStreamWaitEvent, CUstream, CUevent, unsigned)                                                            \
  F(cuEventCreate, CUevent *, unsigned)                                                                        \
  F(cuEventDestroy_v2, CUevent)                                                                                \
  F(cuEventElapsedTime, float *, CUevent, CUevent)                                                             \
  F(cuEventRecord, CUevent, CUstream)                                                                          \
  F(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,          \
    CUstream, void **, void **)                                                                                \
  F(cuGraphCreate, CUgraph *, unsigned)                                                                        \
  F(cuGraphDestroy, CUgraph)                                                                                   \
  F(cuGraphAddKernelNode_v2, CUgraphNode *, CUgraph, const CUgraphNode *, size_t,                              \
    const CUDA_KERNEL_NODE_PARAMS *)                                                                           \
  F(cuGraphAddEventRecordNode, CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUevent)                   \
  F(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                                   \
  F(cuGraphExecKernelNodeSetParams_v2, CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS *)              \
  F(cuGraphExecDestroy, CUgraphExec)                                                                           \
  F(cuGraphLaunch, CUgraphExec, CUstream)

/* How a bundle describes its model to the launcher. See backends/cuda/module.py. */

/* An input or output. `bytes` is one sample's. */
typedef struct {
  size_t bytes;
  bool batched;
} port;

/* Machine code, or PTX. That of a GPU which is built into a board suits no other GPU. */
typedef struct {
  const char *name;
  const unsigned char *content;
  int capability;
  enum { MACHINE_CODE, BOARD_MACHINE_CODE, PTX } kind;
} image;

/* `at` is a port's number, or else an offset in bytes. In the arena it is multiplied by the samples held. */
typedef struct {
  enum { PORT, ARENA, WEIGHTS, STATUS_WORD } space;
  size_t at;
} argument;

typedef struct {
  int kernel, layer;
  unsigned threads;
  size_t samples, items, items_per_block, repeats;
  size_t least_batch, most_batch;
  int first_argument, argument_count;
} launch;

__attribute__((used, aligned(64))) static const unsigned char net_image_sm_90[] = {
#embed "net_image_sm_90.bin" clang::offset(1)
};
__attribute__((used, aligned(64))) static const unsigned char net_weights[] = {
#embed "net_weights.bin" clang::offset(1)
};

enum {
  INPUT_COUNT = 1,
  OUTPUT_COUNT = 1,
  IMAGE_COUNT = 1,
  KERNEL_COUNT = 1,
  LAUNCH_COUNT = 1,
  MOST_ARGUMENTS = 3,
  MOST_SAMPLES = 536870912,
  ARENA_BYTES_PER_SAMPLE = 0,
  WEIGHT_BYTES = 128,
  REPORTS_STATUS = 0,
  POINTER_ALIGNMENT = 16,
  KEPT_GRAPHS = 8,
};
#define WEIGHT_VALUES net_weights

/* Each table ends in a blank row, because C has no empty arrays. */
static const port ports[] = {
  {8, 1},
  {8, 1},
  {},
};
static const image images[] = {
  {"sm_90", net_image_sm_90, 90, MACHINE_CODE},
  {},
};
static const char *const kernel_names[] = {
  "net_kernel0",
  {},
};
static const argument arguments[] = {
  {PORT, 1},
  {PORT, 0},
  {WEIGHTS, 0},
  {},
};
static const launch launches[] = {
  {0, 0, 64, 1, 2, 64, 1, 1, 536870912, 0, 3},
  {},
};

/* What a context holds, and how driver calls are checked. */

enum {
  PORT_COUNT = INPUT_COUNT + OUTPUT_COUNT,
  /* Memory that a caller's graph may point to is outgrown by doubling, and a pass has fewer than 2^31 samples. */
  MOST_WORKSPACES = 32,
};

/* The GPU memory that grows with the batch. Host arrays and misaligned tensors pass through `staging`. */
typedef struct {
  size_t samples;
  CUdeviceptr arena, staging[PORT_COUNT];
  bool captured;
} workspace;

/* One run of the kernels: its batch, and where they find each port. */
typedef struct {
  size_t batch;
  CUdeviceptr ports[PORT_COUNT];
} pass;

typedef struct {
  pass pass;
  CUgraph graph;
  CUgraphExec executable;
  CUgraphNode nodes[LAUNCH_COUNT + 1];
  size_t last_use;
} pass_graph;

typedef struct {
#define DECLARE(function, ...) CUresult (*function)(__VA_ARGS__);
  TROPC_DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
  CUresult error;
  const char *failed_call;

  CUdevice device;
  CUcontext context;
  const image *image;
  CUmodule module;
  CUfunction functions[KERNEL_COUNT + 1];
  CUdeviceptr weights, status_word;
  CUstream own_stream;
  workspace workspace, outgrown[MOST_WORKSPACES];
  int outgrown_count;

  /* If `busy`, work on `last_stream` may still be using the workspace. */
  bool busy;
  CUstream last_stream;
  CUevent last_work;

  pass_graph graphs[KEPT_GRAPHS];
  size_t uses;
} state;

static state *state_in(const void *arena) {
  return (state *)((size_t)arena + (-(size_t)arena & (alignof(state) - 1)));
}

/* Keeps the first failure, since those in the clean-up after it say less. */
static bool succeeded(state *s, const char *function, CUresult result) {
  if (result && !s->error) s->error = result, s->failed_call = function;
  return !result;
}

#define CALL(function, ...) succeeded(s, #function, s->function(__VA_ARGS__))

static void forget_error(state *s) { s->error = CUDA_SUCCESS, s->failed_call = nullptr; }

static tropc_status status_of(const state *s) {
  switch (s->error) {
    case CUDA_SUCCESS: return TROPC_OK;
    case CUDA_ERROR_STUB_LIBRARY: return TROPC_NO_DRIVER;
    case CUDA_ERROR_NO_DEVICE:
    case CUDA_ERROR_INVALID_DEVICE: return TROPC_NO_DEVICE;
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
    case CUDA_ERROR_JIT_COMPILATION_DISABLED: return TROPC_UNSUPPORTED_GPU;
    case CUDA_ERROR_OUT_OF_MEMORY: return TROPC_OUT_OF_MEMORY;
    default: return TROPC_DRIVER_ERROR;
  }
}

/* Makes the GPU's primary context current, until `leave` puts the caller's back. */
static bool enter(state *s, bool *pushed) {
  CUcontext current;
  *pushed = false;
  if (!CALL(cuCtxGetCurrent, &current)) return false;
  return current == s->context || (*pushed = CALL(cuCtxPushCurrent_v2, s->context));
}

static tropc_status leave(state *s, bool pushed) {
  CUcontext popped;
  if (pushed) CALL(cuCtxPopCurrent_v2, &popped);
  return status_of(s);
}

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static size_t port_bytes(int index, size_t batch) { return ports[index].bytes * (ports[index].batched ? batch : 1); }

/* The launches of a pass: as a graph that is kept, as a graph with timers, or one by one. */

typedef struct {
  CUDA_KERNEL_NODE_PARAMS node;
  CUdeviceptr addresses[MOST_ARGUMENTS + 1];
  int batch;
  void *values[MOST_ARGUMENTS + 1];
} kernel_call;

static CUdeviceptr address_of(const state *s, const pass *p, const argument *a) {
  switch (a->space) {
    case PORT: return p->ports[a->at];
    case ARENA: return s->workspace.arena + a->at * s->workspace.samples;
    case WEIGHTS: return s->weights + a->at;
    default: return s->status_word;
  }
}

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

/* Fills in `call`, or says that the launch has no part in this pass. */
static bool prepare(const state *s, const pass *p, const launch *l, kernel_call *call) {
  size_t blocks = divide_up(divide_up(p->batch, l->samples) * l->items, l->items_per_block) * l->repeats;
  if (p->batch < l->least_batch || p->batch > l->most_batch || !blocks) return false;
  for (int i = 0; i < l->argument_count; i++) {
    call->addresses[i] = address_of(s, p, &arguments[l->first_argument + i]);
    call->values[i] = &call->addresses[i];
  }
  call->batch = (int)p->batch;
  call->values[l->argument_count] = &call->batch;
  /* A grid too large for the field must be refused by the driver, and not wrap around. */
  call->node = (CUDA_KERNEL_NODE_PARAMS){
      s->functions[l->kernel], (unsigned)least(blocks, ~0u), 1, 1, l->threads, 1, 1, .kernelParams = call->values};
  return true;
}

static bool launch_singly(state *s, const pass *p, CUstream stream) {
  kernel_call call;
  const CUDA_KERNEL_NODE_PARAMS *n = &call.node;
  for (int i = 0; i < LAUNCH_COUNT; i++)
    if (prepare(s, p, &launches[i], &call) &&
        !CALL(cuLaunchKernel, n->func, n->gridDimX, 1, 1, n->blockDimX, 1, 1, 0, stream, call.values, nullptr))
      return false;
  return true;
}

/* The driver lets a graph that is still running finish. */
static void discard_graph(state *s, pass_graph *g) {
  if (g->executable) CALL(cuGraphExecDestroy, g->executable);
  if (g->graph) CALL(cuGraphDestroy, g->graph);
  *g = (pass_graph){};
}

static bool add_timer(state *s, CUgraph graph, CUgraphNode *last, CUevent *timer) {
  CUgraphNode before = *last;
  return CALL(cuEventCreate, timer, CU_EVENT_DEFAULT) &&
         CALL(cuGraphAddEventRecordNode, last, graph, before ? &before : nullptr, before != nullptr, *timer);
}

/* A chain of kernels. With `timers`, an event is recorded at the start, and number i + 1 after launch i. */
static bool build_graph(state *s, pass_graph *g, const pass *p, CUevent *timers) {
  CUgraphNode last = nullptr;
  kernel_call call;
  if (!CALL(cuGraphCreate, &g->graph, 0) || (timers && !add_timer(s, g->graph, &last, timers))) return false;
  for (int i = 0; i < LAUNCH_COUNT; i++) {
    if (!prepare(s, p, &launches[i], &call)) continue;
    if (!CALL(cuGraphAddKernelNode_v2, &g->nodes[i], g->graph, last ? &last : nullptr, last != nullptr, &call.node))
      return false;
    last = g->nodes[i];
    if (timers && !add_timer(s, g->graph, &last, &timers[i + 1])) return false;
  }
  return CALL(cuGraphInstantiateWithFlags, &g->executable, g->graph, 0);
}

static bool uses_moved_port(const launch *l, const pass *before, const pass *now) {
  const argument *first = &arguments[l->first_argument];
  for (const argument *a = first; a < first + l->argument_count; a++)
    if (a->space == PORT && before->ports[a->at] != now->ports[a->at]) return true;
  return false;
}

/* Points a graph at other tensors of the same batch. Launches already made keep the old ones. */
static bool repoint_graph(state *s, pass_graph *g, const pass *p) {
  kernel_call call;
  for (int i = 0; i < LAUNCH_COUNT; i++)
    if (uses_moved_port(&launches[i], &g->pass, p) && prepare(s, p, &launches[i], &call) &&
        !CALL(cuGraphExecKernelNodeSetParams_v2, g->executable, g->nodes[i], &call.node))
      return false;
  return true;
}

static bool same_pass(const pass *a, const pass *b) {
  for (int i = 0; i < PORT_COUNT; i++)
    if (a->ports[i] != b->ports[i]) return false;
  return a->batch == b->batch;
}

/* The kept graph for this pass. Failing that, the one unused for longest is made into it. */
static pass_graph *graph_for(state *s, const pass *p) {
  pass_graph *oldest = s->graphs;
  for (pass_graph *g = s->graphs; g < s->graphs + KEPT_GRAPHS; g++) {
    if (same_pass(&g->pass, p)) return g;
    if (g->last_use < oldest->last_use) oldest = g;
  }
  if (oldest->pass.batch != p->batch) discard_graph(s, oldest);
  if (oldest->executable ? repoint_graph(s, oldest, p) : build_graph(s, oldest, p, nullptr)) {
    oldest->pass = *p;
    return oldest;
  }
  discard_graph(s, oldest);
  return nullptr;
}

static bool launch_graph(state *s, const pass *p, CUstream stream) {
  pass_graph *g = graph_for(s, p);
  if (g) g->last_use = ++s->uses;
  return g && CALL(cuGraphLaunch, g->executable, stream);
}

/* Adds each launch's time to `times`. A graph's first run also uploads it, so the second is the one read. */
static bool launch_timed(state *s, const pass *p, CUstream stream, tropc_launch_time *times) {
  pass_graph g = {};
  CUevent timers[LAUNCH_COUNT + 1] = {};
  bool fine = build_graph(s, &g, p, timers) && CALL(cuGraphLaunch, g.executable, stream) &&
              CALL(cuGraphLaunch, g.executable, stream) && CALL(cuStreamSynchronize, stream);
  for (int i = 0, start = 0; fine && i < LAUNCH_COUNT; i++) {
    float milliseconds = 0;
    if (!timers[i + 1]) continue;
    fine = CALL(cuEventElapsedTime, &milliseconds, timers[start], timers[i + 1]);
    times[i].runs++;
    times[i].milliseconds += milliseconds;
    start = i + 1;
  }
  discard_graph(s, &g);
  for (int i = 0; i <= LAUNCH_COUNT; i++)
    if (timers[i]) CALL(cuEventDestroy_v2, timers[i]);
  return fine;
}

/* Acquiring the driver, the GPU and its memory, and giving them back. */

void *dlopen(const char *, int);
void *dlsym(void *, const char *);
enum { RTLD_NOW = 2 };

/* The driver is never closed: it has threads of its own, which would outlive its code. */
static bool bind_driver(state *s) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define BIND(function, ...) &&(s->function = (typeof(s->function))dlsym(library, #function))
  return library TROPC_DRIVER_FUNCTIONS(BIND);
#undef BIND
}

static bool suits(const image *candidate, int capability) {
  switch (candidate->kind) {
    case PTX: return candidate->capability <= capability;
    case MACHINE_CODE: return candidate->capability <= capability && candidate->capability / 10 == capability / 10;
    default: return candidate->capability == capability;
  }
}

/* The images are listed best first. The driver has the last word on each. */
static bool load_best_code(state *s, int capability) {
  for (const image *candidate = images; candidate < images + IMAGE_COUNT; candidate++) {
    if (!suits(candidate, capability)) continue;
    forget_error(s);
    if (CALL(cuModuleLoadData, &s->module, candidate->content)) return (s->image = candidate);
    s->module = nullptr;
    if (status_of(s) != TROPC_UNSUPPORTED_GPU) return false;
  }
  return succeeded(s, nullptr, CUDA_ERROR_NO_BINARY_FOR_GPU);
}

static bool allocate(state *s, CUdeviceptr *address, size_t bytes) {
  CUdeviceptr allocated = 0;
  if (bytes && !CALL(cuMemAlloc_v2, &allocated, bytes)) return false;
  *address = allocated;
  return true;
}

static void deallocate(state *s, CUdeviceptr address) {
  if (address) CALL(cuMemFree_v2, address);
}

static void free_workspace(state *s, const workspace *w) {
  deallocate(s, w->arena);
  for (int i = 0; i < PORT_COUNT; i++) deallocate(s, w->staging[i]);
}

/* Makes room for a pass of `batch`, or else changes nothing. */
static bool grow_workspace(state *s, size_t batch) {
  workspace *old = &s->workspace, grown = {.samples = least(batch, MOST_SAMPLES)};
  if (grown.samples <= old->samples) return true;
  if (old->captured && grown.samples < 2 * old->samples) grown.samples = least(2 * old->samples, MOST_SAMPLES);

  bool fine = allocate(s, &grown.arena, ARENA_BYTES_PER_SAMPLE * grown.samples);
  for (int i = 0; fine && i < PORT_COUNT; i++) fine = allocate(s, &grown.staging[i], port_bytes(i, grown.samples));
  if (!fine || (s->busy && !CALL(cuCtxSynchronize))) {
    free_workspace(s, &grown);
    return false;
  }
  s->busy = false;
  for (int i = 0; i < KEPT_GRAPHS; i++) discard_graph(s, &s->graphs[i]);
  if (old->captured) s->outgrown[s->outgrown_count++] = *old;
  else free_workspace(s, old);
  *old = grown;
  return true;
}

static bool load_model(state *s, int capability) {
  if (!load_best_code(s, capability)) return false;
  for (int i = 0; i < KERNEL_COUNT; i++)
    if (!CALL(cuModuleGetFunction, &s->functions[i], s->module, kernel_names[i])) return false;
  return CALL(cuStreamCreate, &s->own_stream, CU_STREAM_NON_BLOCKING) &&
         CALL(cuEventCreate, &s->last_work, CU_EVENT_DISABLE_TIMING) &&
         allocate(s, &s->status_word, REPORTS_STATUS * sizeof(int)) && allocate(s, &s->weights, WEIGHT_BYTES) &&
         (!WEIGHT_BYTES || CALL(cuMemcpyHtoDAsync_v2, s->weights, WEIGHT_VALUES, WEIGHT_BYTES, s->own_stream)) &&
         CALL(cuStreamSynchronize, s->own_stream);
}

/* Releases whatever is held, even if some calls fail. */
static void close_state(state *s) {
  bool pushed;
  if (!s->context) return;
  if (enter(s, &pushed)) CALL(cuCtxSynchronize);
  for (int i = 0; i < KEPT_GRAPHS; i++) discard_graph(s, &s->graphs[i]);
  for (int i = 0; i < s->outgrown_count; i++) free_workspace(s, &s->outgrown[i]);
  free_workspace(s, &s->workspace);
  deallocate(s, s->weights);
  deallocate(s, s->status_word);
  if (s->last_work) CALL(cuEventDestroy_v2, s->last_work);
  if (s->own_stream) CALL(cuStreamDestroy_v2, s->own_stream);
  if (s->module) CALL(cuModuleUnload, s->module);
  leave(s, pushed);
  CALL(cuDevicePrimaryCtxRelease_v2, s->device);
  s->context = nullptr;
}

static tropc_status open_state(state *s, int gpu, size_t batch) {
  int major, minor;
  bool pushed;
  CUcontext context;
  __builtin_memset(s, 0, sizeof *s);
  if (!bind_driver(s)) return TROPC_NO_DRIVER;
  if (!CALL(cuInit, 0) || !CALL(cuDeviceGet, &s->device, gpu) ||
      !CALL(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, s->device) ||
      !CALL(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, s->device) ||
      !CALL(cuDevicePrimaryCtxRetain, &context, s->device))
    return status_of(s);
  s->context = context;
  if (enter(s, &pushed) && load_model(s, 10 * major + minor)) grow_workspace(s, batch);
  if (leave(s, pushed) != TROPC_OK) close_state(s);
  return status_of(s);
}

static tropc_status reserve(state *s, size_t batch) {
  bool pushed;
  forget_error(s);
  if (enter(s, &pushed)) grow_workspace(s, batch);
  return leave(s, pushed);
}

/* One call of the model: its passes, the copies around them, and its place among other streams' work. */

typedef struct {
  size_t batch;
  const void *const *inputs;
  void *const *outputs;
  CUstream stream;
  bool on_host;
  tropc_launch_time *times;
} request;

static CUdeviceptr given_address(const request *r, int index, size_t first_sample) {
  const void *start = index < INPUT_COUNT ? r->inputs[index] : r->outputs[index - INPUT_COUNT];
  return (CUdeviceptr)start + (ports[index].batched ? port_bytes(index, first_sample) : 0);
}

static bool is_complete(const request *r) {
  if ((INPUT_COUNT > 0 && !r->inputs) || !r->outputs) return false;
  for (int i = 0; i < PORT_COUNT; i++)
    if (ports[i].bytes && !given_address(r, i, 0)) return false;
  return true;
}

static bool is_staged(const request *r, int index, size_t first_sample) {
  return ports[index].bytes && (r->on_host || given_address(r, index, first_sample) % POINTER_ALIGNMENT);
}

static bool uses_workspace(const state *s, const request *r) {
  bool used = ARENA_BYTES_PER_SAMPLE > 0 || REPORTS_STATUS || r->batch > s->workspace.samples;
  for (int i = 0; i < PORT_COUNT; i++) used |= is_staged(r, i, 0);
  return used;
}

static bool copy_staged(state *s, const request *r, const pass *p, size_t first_sample, int first, int stop) {
  for (int i = first; i < stop; i++) {
    if (!is_staged(r, i, first_sample)) continue;
    CUdeviceptr given = given_address(r, i, first_sample), staged = p->ports[i];
    size_t bytes = port_bytes(i, p->batch);
    bool inward = i < INPUT_COUNT;
    if (!(!r->on_host ? CALL(cuMemcpyDtoDAsync_v2, inward ? staged : given, inward ? given : staged, bytes, r->stream)
          : inward    ? CALL(cuMemcpyHtoDAsync_v2, staged, (const void *)given, bytes, r->stream)
                      : CALL(cuMemcpyDtoHAsync_v2, (void *)given, staged, bytes, r->stream)))
      return false;
  }
  return true;
}

/* A graph cannot be launched into a stream that is being captured, so there the kernels go one by one. */
static bool run_passes(state *s, const request *r, bool capturing) {
  for (size_t done = 0; done < r->batch; done += s->workspace.samples) {
    pass p = {.batch = least(r->batch - done, s->workspace.samples)};
    for (int i = 0; i < PORT_COUNT; i++)
      p.ports[i] = is_staged(r, i, done) ? s->workspace.staging[i] : given_address(r, i, done);
    if (!copy_staged(s, r, &p, done, 0, INPUT_COUNT) ||
        !(capturing  ? launch_singly(s, &p, r->stream)
          : r->times ? launch_timed(s, &p, r->stream, r->times)
                     : launch_graph(s, &p, r->stream)) ||
        !copy_staged(s, r, &p, done, INPUT_COUNT, PORT_COUNT))
      return false;
  }
  return true;
}

/* Any other stream may be gone by the next call, so its work has to be marked with an event at once. */
static bool is_permanent(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY; }

static bool wait_for_workspace(state *s, CUstream stream) {
  if (!s->busy || (stream == s->last_stream && stream != CU_STREAM_PER_THREAD)) return true;
  return (!is_permanent(s->last_stream) || CALL(cuEventRecord, s->last_work, s->last_stream)) &&
         CALL(cuStreamWaitEvent, stream, s->last_work, 0);
}

static void run_in_turn(state *s, const request *r, int *reported) {
  bool shares = uses_workspace(s, r);
  if (shares && !wait_for_workspace(s, r->stream)) return;
  if ((!REPORTS_STATUS || CALL(cuMemsetD32Async, s->status_word, 0, 1, r->stream)) && run_passes(s, r, false) &&
      REPORTS_STATUS)
    CALL(cuMemcpyDtoHAsync_v2, reported, s->status_word, sizeof *reported, r->stream);

  /* Also after a failure, when some of the work may have been queued. */
  if (r->on_host || REPORTS_STATUS) {
    CALL(cuStreamSynchronize, r->stream);
    s->busy = false;
  } else if (shares) {
    s->busy = true, s->last_stream = r->stream;
    if (!is_permanent(r->stream)) CALL(cuEventRecord, s->last_work, r->stream);
  }
}

static tropc_status run(state *s, const request *r) {
  bool pushed;
  unsigned capturing = 0;
  int reported = 0;
  forget_error(s);
  if (enter(s, &pushed) && (r->on_host || CALL(cuStreamIsCapturing, r->stream, &capturing))) {
    s->workspace.captured |= capturing != 0;
    if (capturing) run_passes(s, r, true);
    else run_in_turn(s, r, &reported);
  }
  tropc_status status = leave(s, pushed);
  return status == TROPC_OK ? (tropc_status)reported : status;
}

static_assert(sizeof(state) + alignof(state) <= NET_ARENA_BYTES);

static bool takes(size_t batch) { return batch > 0; }

static tropc_status run_checked(net_context *context, request r) {
  if (!context || !r.batch || r.batch > context->batch || !is_complete(&r)) return TROPC_INVALID_ARGUMENT;
  state *s = state_in(context->arena);
  if (r.on_host) r.stream = s->own_stream;
  return run(s, &r);
}

size_t net_arena_bytes(size_t batch, size_t threads) { return NET_ARENA_BYTES; }

tropc_status net_init_on(net_context *context, void *arena, size_t arena_bytes, size_t batch, int gpu) {
  if (context) *context = (net_context){};
  if (!context || !arena || !takes(batch)) return TROPC_INVALID_ARGUMENT;
  if (arena_bytes < NET_ARENA_BYTES) return TROPC_ARENA_TOO_SMALL;
  tropc_status status = open_state(state_in(arena), gpu, batch);
  if (status == TROPC_OK) *context = (net_context){arena, batch};
  return status;
}

tropc_status net_init(net_context *context, void *arena, size_t arena_bytes, size_t batch, size_t threads) {
  return net_init_on(context, arena, arena_bytes, threads ? batch : 0, 0);
}

tropc_status net_reserve(net_context *context, size_t batch) {
  if (!context || !context->arena || !takes(batch)) return TROPC_INVALID_ARGUMENT;
  tropc_status status = reserve(state_in(context->arena), batch);
  if (status == TROPC_OK && batch > context->batch) context->batch = batch;
  return status;
}

tropc_status net_invoke(net_context *context, size_t batch, const void *const *inputs, void *const *outputs) {
  return run_checked(context, (request){batch, inputs, outputs, .on_host = true});
}

tropc_status net_enqueue(net_context *context, size_t batch, const void *const *inputs, void *const *outputs, void *stream) {
  return run_checked(context, (request){batch, inputs, outputs, stream});
}

size_t net_launch_count(void) { return LAUNCH_COUNT; }

tropc_status net_profile(net_context *context, size_t batch, const void *const *inputs, void *const *outputs, tropc_launch_time *times) {
  if (!times) return TROPC_INVALID_ARGUMENT;
  for (int i = 0; i < LAUNCH_COUNT; i++) times[i] = (tropc_launch_time){kernel_names[launches[i].kernel], launches[i].layer};
  return run_checked(context, (request){batch, inputs, outputs, .on_host = true, .times = times});
}

const char *net_image(const net_context *context) {
  return context && context->arena ? state_in(context->arena)->image->name : nullptr;
}

int net_driver_error(const void *arena, const char **function) {
  if (function) *function = arena ? state_in(arena)->failed_call : nullptr;
  return arena ? state_in(arena)->error : CUDA_SUCCESS;
}

void net_destroy(net_context *context) {
  if (!context) return;
  if (context->arena) close_state(state_in(context->arena));
  *context = (net_context){};
}

tropc_status net_run_batch(void *arena, size_t batch, const float *input0, float *output0) {
  const void *inputs[] = {input0, nullptr};
  void *outputs[] = {output0};
  net_context context;
  if (!is_complete(&(request){batch, inputs, outputs})) return TROPC_INVALID_ARGUMENT;
  tropc_status status = net_init(&context, arena, NET_ARENA_BYTES, batch, 1);
  if (status != TROPC_OK) return status;
  status = net_invoke(&context, batch, inputs, outputs);
  net_destroy(&context);
  return status == TROPC_OK ? status_of(state_in(arena)) : status;
}

tropc_status net_run(void *arena, const float *input0, float *output0) {
  return net_run_batch(arena, 1, input0, output0);
}
