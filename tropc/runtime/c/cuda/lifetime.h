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
         allocate(s, &s->status_word, CHECKS_INDICES * sizeof(int)) && allocate(s, &s->weights, WEIGHT_BYTES) &&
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
