/* A stand-in for libcuda that runs kernels on the CPU, and refuses what the real one would.
 * Work is done when it is queued. It is linked with one bundle's kernels, and only glances at their machine code. */
#define _DEFAULT_SOURCE
#include "machine.h"

#include "fibers.h"
#include "threads.h"
#include "memory.h"
#include "objects.h"

#define DECLARE(function, ...) EXPORTED CUresult function(__VA_ARGS__);
TROPC_DRIVER_FUNCTIONS(DECLARE)

enum { MOST_GPUS = 8, MOST_NESTED_CONTEXTS = 8, ELF_ABI_VERSION = 8, ELF_FLAGS = 48 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool initialised, capture_spoiled;
static int captures, retained[MOST_GPUS]; /* a primary context is the address of its count */
static thread_local int *context_stack[MOST_NESTED_CONTEXTS], context_depth;

static CUresult begin_call(const char *function) {
  pthread_mutex_lock(&mutex);
  size_t used = strlen(tropc_machine.log);
  snprintf(tropc_machine.log + used, sizeof tropc_machine.log - used, "%s ", function);
  return ++tropc_machine.calls == tropc_machine.failing_call ? tropc_machine.failing_result : CUDA_SUCCESS;
}

static void end_call(CUresult *) { pthread_mutex_unlock(&mutex); }

[[gnu::format(printf, 2, 3)]] static CUresult refuse(CUresult result, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(tropc_machine.fault, sizeof tropc_machine.fault, format, values);
  va_end(values);
  return result;
}

/* A call that gives something back does so even if it is made to fail, so that any leak is the caller's. */
#define RELEASING_CALL [[gnu::cleanup(end_call)]] CUresult planned = begin_call(__func__)
#define REQUIRE(condition, result) \
  if (!(condition)) return result
#define PLAIN_CALL RELEASING_CALL; REQUIRE(!planned, planned)
#define DEVICE_CALL(device) \
  PLAIN_CALL;               \
  REQUIRE(initialised, CUDA_ERROR_NOT_INITIALIZED); \
  REQUIRE(device >= 0 && device < tropc_machine.gpus && device < MOST_GPUS, CUDA_ERROR_INVALID_DEVICE)
#define CONTEXT_CALL PLAIN_CALL; REQUIRE(context_depth && *context_stack[context_depth - 1], CUDA_ERROR_INVALID_CONTEXT)
#define NOT_IN_CAPTURE(capturing) REQUIRE(!(capturing), (capture_spoiled = true, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED))
#define STREAM_CALL(stream) \
  CONTEXT_CALL;             \
  REQUIRE((uintptr_t)stream <= (uintptr_t)CU_STREAM_PER_THREAD || find(stream, STREAM), CUDA_ERROR_INVALID_HANDLE)

static object *capture_of(CUstream stream) { return find(stream, STREAM) ? ((object *)stream)->capture : nullptr; }

static CUresult submit(CUstream stream, work w) {
  if (capture_of(stream)) append(capture_of(stream), w);
  else perform(&w);
  return CUDA_SUCCESS;
}

/* Devices and contexts */

CUresult cuInit(unsigned) {
  PLAIN_CALL;
  REQUIRE(tropc_machine.gpus, CUDA_ERROR_NO_DEVICE);
  initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
  DEVICE_CALL(number);
  *device = number;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, unsigned attribute, CUdevice device) {
  DEVICE_CALL(device);
  bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_NOT_SUPPORTED);
  *value = major ? tropc_machine.capability / 10 : tropc_machine.capability % 10;
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
  DEVICE_CALL(device);
  snprintf(name, room, "Emulated sm_%d", tropc_machine.capability);
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) {
  DEVICE_CALL(device);
  snprintf(id, room, "ffff:ff:%02x.0", device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  DEVICE_CALL(device);
  retained[device]++, tropc_machine.held++;
  *context = (CUcontext)&retained[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  RELEASING_CALL;
  REQUIRE(device >= 0 && device < MOST_GPUS && retained[device], CUDA_ERROR_INVALID_CONTEXT);
  tropc_machine.held--;
  if (!--retained[device]) kernel_error = CUDA_SUCCESS;
  return planned;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  PLAIN_CALL;
  *context = context_depth ? (CUcontext)context_stack[context_depth - 1] : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  PLAIN_CALL;
  REQUIRE(context && context_depth < MOST_NESTED_CONTEXTS, CUDA_ERROR_INVALID_CONTEXT);
  context_stack[context_depth++] = (int *)context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  RELEASING_CALL;
  REQUIRE(context_depth, CUDA_ERROR_INVALID_CONTEXT);
  *context = (CUcontext)context_stack[--context_depth];
  return planned;
}

CUresult cuCtxSynchronize(void) {
  CONTEXT_CALL;
  NOT_IN_CAPTURE(captures);
  return kernel_error;
}

/* Modules */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  CONTEXT_CALL;
  const unsigned char *bytes = image;
  bool is_ptx = strncmp(image, "\177ELF", 4);
  const char *directive = is_ptx ? strstr(image, ".target sm_") : nullptr;
  int have = tropc_machine.capability, need = 0;
  REQUIRE(!is_ptx || directive, CUDA_ERROR_INVALID_IMAGE);
  if (is_ptx)
    for (const char *digit = strchr(directive, '_') + 1; *digit >= '0' && *digit <= '9'; digit++) need = 10 * need + *digit - '0';
  else need = bytes[ELF_FLAGS + (bytes[ELF_ABI_VERSION] >= 8)];
  REQUIRE(need <= have && (is_ptx || need / 10 == have / 10), CUDA_ERROR_NO_BINARY_FOR_GPU);
  *module = create(MODULE);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  CONTEXT_CALL;
  REQUIRE(find(module, MODULE), CUDA_ERROR_INVALID_HANDLE);
  const kernel *k = tropc_kernels;
  while (k->name && strcmp(k->name, name)) k++;
  REQUIRE(k->name, refuse(CUDA_ERROR_NOT_FOUND, "there is no kernel %s", name));
  *function = (CUfunction)k;
  return CUDA_SUCCESS;
}

#define DESTROYER(function, type, kind)   \
  CUresult function(type handle) {        \
    RELEASING_CALL;                       \
    return destroy(handle, kind) ?: planned; \
  }
DESTROYER(cuModuleUnload, CUmodule, MODULE)
DESTROYER(cuStreamDestroy_v2, CUstream, STREAM)
DESTROYER(cuEventDestroy_v2, CUevent, EVENT)
DESTROYER(cuGraphDestroy, CUgraph, GRAPH)
DESTROYER(cuGraphExecDestroy, CUgraphExec, EXECUTABLE)

/* Memory */

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) {
  CONTEXT_CALL;
  NOT_IN_CAPTURE(captures);
  void *memory;
  REQUIRE(bytes, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(bytes <= tropc_machine.free_bytes && !posix_memalign(&memory, 256, bytes), CUDA_ERROR_OUT_OF_MEMORY);
  poison(memory, bytes);
  tropc_machine.free_bytes -= bytes;
  ((object *)create(MEMORY))->memory = (span){*address = (uintptr_t)memory, bytes};
  return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  RELEASING_CALL;
  NOT_IN_CAPTURE(captures);
  object *allocation = allocation_at(address, 1);
  REQUIRE(allocation && allocation->memory.start == address, CUDA_ERROR_INVALID_VALUE);
  return destroy(allocation, MEMORY) ?: planned;
}

static CUresult copy(uintptr_t to, bool to_gpu, uintptr_t from, bool from_gpu, size_t bytes, CUstream stream) {
  REQUIRE(to_gpu == !!allocation_at(to, to_gpu ? bytes : 1) && from_gpu == !!allocation_at(from, from_gpu ? bytes : 1),
          refuse(CUDA_ERROR_INVALID_VALUE, "a copy is out of bounds, or mixes up a host pointer and a GPU pointer"));
  return submit(stream, (work){COPY, .to = (void *)to, .from = (const void *)from, .bytes = bytes});
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  STREAM_CALL(stream);
  return copy(to, true, (uintptr_t)from, false, bytes, stream);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  STREAM_CALL(stream);
  return copy((uintptr_t)to, false, from, true, bytes, stream);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  STREAM_CALL(stream);
  return copy(to, true, from, true, bytes, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  STREAM_CALL(stream);
  REQUIRE(to % sizeof word == 0 && allocation_at(to, count * sizeof word), CUDA_ERROR_INVALID_VALUE);
  return submit(stream, (work){FILL, .word = word, .to = (void *)to, .bytes = count * sizeof word});
}

/* Streams and events */

CUresult cuStreamCreate(CUstream *stream, unsigned) {
  CONTEXT_CALL;
  *stream = create(STREAM);
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  STREAM_CALL(stream);
  NOT_IN_CAPTURE(capture_of(stream));
  return kernel_error;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  STREAM_CALL(stream);
  NOT_IN_CAPTURE(capture_of(stream));
  REQUIRE(find(event, EVENT), CUDA_ERROR_INVALID_HANDLE);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, unsigned *capturing) {
  STREAM_CALL(stream);
  *capturing = capture_of(stream) != nullptr;
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamBeginCapture_v2(CUstream stream, unsigned) {
  STREAM_CALL(stream);
  REQUIRE(find(stream, STREAM) && !capture_of(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  ((object *)stream)->capture = create(GRAPH);
  captures++, capture_spoiled = false;
  return CUDA_SUCCESS;
}

EXPORTED CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  STREAM_CALL(stream);
  object *captured = capture_of(stream);
  REQUIRE(captured, CUDA_ERROR_INVALID_VALUE);
  ((object *)stream)->capture = nullptr, captures--;
  REQUIRE(!capture_spoiled, (destroy(captured, GRAPH), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED));
  *graph = (CUgraph)captured;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  CONTEXT_CALL;
  *event = create(EVENT);
  ((object *)*event)->untimed = flags & CU_EVENT_DISABLE_TIMING;
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  STREAM_CALL(stream);
  REQUIRE(find(event, EVENT), CUDA_ERROR_INVALID_HANDLE);
  return submit(stream, (work){RECORD, .to = event});
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent first, CUevent last) {
  CONTEXT_CALL;
  object *start = find(first, EVENT), *end = find(last, EVENT);
  REQUIRE(start && end && start->recorded_at && end->recorded_at && !start->untimed && !end->untimed,
          CUDA_ERROR_INVALID_HANDLE);
  *milliseconds = end->recorded_at - start->recorded_at;
  return CUDA_SUCCESS;
}

/* Launches and graphs */

static CUresult read_launch(const CUDA_KERNEL_NODE_PARAMS *p, work *w) {
  static uint64_t parameters[MOST_PARAMETERS];
  const kernel *k = (const kernel *)p->func;
  REQUIRE(k && p->kernelParams, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(p->gridDimY == 1 && p->gridDimZ == 1 && p->blockDimY == 1 && p->blockDimZ == 1 && !p->sharedMemBytes,
          CUDA_ERROR_NOT_SUPPORTED);
  REQUIRE(p->gridDimX && p->gridDimX <= MOST_BLOCKS,
          refuse(CUDA_ERROR_INVALID_VALUE, "kernel %s: a grid of %u blocks, outside the limits of 1 to %d", k->name,
                 p->gridDimX, MOST_BLOCKS));
  unsigned most_threads = k->most_threads < MOST_THREADS ? k->most_threads : MOST_THREADS;
  REQUIRE(p->blockDimX && p->blockDimX <= most_threads,
          refuse(CUDA_ERROR_INVALID_VALUE, "kernel %s: a block of %u threads, outside its limits of 1 to %u", k->name,
                 p->blockDimX, most_threads));
  REQUIRE(k->parameters <= MOST_PARAMETERS,
          refuse(CUDA_ERROR_INVALID_VALUE, "kernel %s: its parameters are over the limit of 4 KB", k->name));
  for (unsigned i = 0; i < k->parameters; i++)
    parameters[i] = i + 1 < k->parameters ? *(uint64_t *)p->kernelParams[i] : *(uint32_t *)p->kernelParams[i];
  *w = (work){KERNEL, k, p->gridDimX, p->blockDimX, .parameters = parameters};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned shared_bytes, CUstream stream, void **parameters, void **) {
  STREAM_CALL(stream);
  work w;
  return read_launch(&(CUDA_KERNEL_NODE_PARAMS){function, gx, gy, gz, bx, by, bz, shared_bytes, parameters}, &w)
             ?: submit(stream, w);
}

CUresult cuGraphCreate(CUgraph *graph, unsigned) {
  CONTEXT_CALL;
  *graph = create(GRAPH);
  return CUDA_SUCCESS;
}

static CUresult add_node(CUgraphNode *node, CUgraph handle, const CUgraphNode *after, size_t count, work w) {
  object *graph = find(handle, GRAPH);
  REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(count == (graph->work_count > 0) && (!count || (size_t)*after == graph->work_count),
          refuse(CUDA_ERROR_NOT_SUPPORTED, "a node of a graph does not wait for the one before it"));
  append(graph, w);
  *node = (CUgraphNode)graph->work_count;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                                 const CUDA_KERNEL_NODE_PARAMS *launch) {
  CONTEXT_CALL;
  work w;
  return read_launch(launch, &w) ?: add_node(node, graph, after, count, w);
}

CUresult cuGraphAddEventRecordNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event) {
  CONTEXT_CALL;
  REQUIRE(find(event, EVENT), CUDA_ERROR_INVALID_VALUE);
  return add_node(node, graph, after, count, (work){RECORD, .to = event});
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph handle, unsigned long long) {
  CONTEXT_CALL;
  object *graph = find(handle, GRAPH);
  REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
  *executable = create(EXECUTABLE);
  for (size_t i = 0; i < graph->work_count; i++) append((object *)*executable, graph->works[i]);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec handle, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *launch) {
  CONTEXT_CALL;
  object *executable = find(handle, EXECUTABLE);
  size_t index = (size_t)node - 1;
  REQUIRE(executable && index < executable->work_count && executable->works[index].kind == KERNEL, CUDA_ERROR_INVALID_VALUE);
  work w;
  CUresult result = read_launch(launch, &w);
  if (result) return result;
  free(executable->works[index].parameters);
  executable->works[index] = copy_of(w);
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec handle, CUstream stream) {
  STREAM_CALL(stream);
  NOT_IN_CAPTURE(capture_of(stream));
  object *executable = find(handle, EXECUTABLE);
  REQUIRE(executable, CUDA_ERROR_INVALID_VALUE);
  for (size_t i = 0; i < executable->work_count; i++) perform(&executable->works[i]);
  return CUDA_SUCCESS;
}

/* A launcher that is linked with this file finds it through these, and never meets a real driver. */

void *__wrap_dlopen(const char *name, int) {
  return tropc_machine.has_driver && !strcmp(name, "libcuda.so.1") ? &tropc_machine : nullptr;
}

void *__wrap_dlsym(void *, const char *name) {
#define LOOK_UP(function, ...) \
  if (!strcmp(name, #function)) return (void *)function;
  TROPC_DRIVER_FUNCTIONS(LOOK_UP)
  return nullptr;
}
