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
