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
  bool used = ARENA_BYTES_PER_SAMPLE > 0 || CHECKS_INDICES || r->batch > s->workspace.samples;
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

static void run_in_turn(state *s, const request *r, int *bad_index) {
  bool shares = uses_workspace(s, r);
  if (shares && !wait_for_workspace(s, r->stream)) return;
  if ((!CHECKS_INDICES || CALL(cuMemsetD32Async, s->status_word, 0, 1, r->stream)) && run_passes(s, r, false) &&
      CHECKS_INDICES)
    CALL(cuMemcpyDtoHAsync_v2, bad_index, s->status_word, sizeof *bad_index, r->stream);

  /* Also after a failure, when some of the work may have been queued. */
  if (r->on_host || CHECKS_INDICES) {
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
  int bad_index = 0;
  forget_error(s);
  if (enter(s, &pushed) && (r->on_host || CALL(cuStreamIsCapturing, r->stream, &capturing))) {
    s->workspace.captured |= capturing != 0;
    if (capturing) run_passes(s, r, true);
    else run_in_turn(s, r, &bad_index);
  }
  tropc_status status = leave(s, pushed);
  return status == TROPC_OK && bad_index ? TROPC_INDEX_OUT_OF_RANGE : status;
}
