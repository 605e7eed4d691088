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
