/* The stand-in driver's memory and handles, and the work that streams and graphs hold. */

typedef struct {
  enum { KERNEL, COPY, FILL, RECORD } kind;
  const kernel *kernel;
  unsigned blocks, threads, word;
  uint64_t *parameters;
  void *to;
  const void *from;
  size_t bytes;
} work;

typedef enum { MEMORY, MODULE, STREAM, EVENT, GRAPH, EXECUTABLE } object_kind;

typedef struct object {
  struct object *next;
  object_kind kind;
  span memory;
  work *works; /* of a graph, whose nodes are their numbers from 1 */
  size_t work_count;
  struct object *capture; /* the graph that a stream is being captured into */
  bool untimed;
  double recorded_at;
} object;

static object *objects;

static void *create(object_kind kind) {
  object *made = malloc(sizeof *made);
  if (!made) abort();
  *made = (object){objects, kind};
  tropc_machine.held++;
  return objects = made;
}

static object *find(const void *handle, object_kind kind) {
  object *o = objects;
  while (o && (o != handle || o->kind != kind)) o = o->next;
  return o;
}

static object *allocation_at(uintptr_t address, size_t bytes) {
  object *o = objects;
  while (o && (o->kind != MEMORY || !holds(o->memory, address, bytes))) o = o->next;
  return o;
}

static CUresult destroy(const void *handle, object_kind kind) {
  object *o = find(handle, kind), **link = &objects;
  if (!o) return CUDA_ERROR_INVALID_HANDLE;
  while (*link != o) link = &(*link)->next;
  *link = o->next;
  for (size_t i = 0; i < o->work_count; i++) free(o->works[i].parameters);
  tropc_machine.free_bytes += o->memory.bytes;
  tropc_machine.held--;
  free((void *)o->memory.start);
  free(o->works);
  free(o);
  return CUDA_SUCCESS;
}

static work copy_of(work w) {
  if (!w.parameters) return w;
  size_t bytes = w.kernel->parameters * sizeof *w.parameters;
  uint64_t *parameters = malloc(bytes);
  if (!parameters) abort();
  w.parameters = memcpy(parameters, w.parameters, bytes);
  return w;
}

static void append(object *graph, work w) {
  if (!(graph->works = realloc(graph->works, (graph->work_count + 1) * sizeof w))) abort();
  graph->works[graph->work_count++] = copy_of(w);
}

/* As on a GPU, a kernel's fault surfaces at the next wait, and stays until the context is gone. */
static CUresult kernel_error;

static void perform(const work *w) {
  struct timespec now;
  if (kernel_error) return;
  switch (w->kind) {
    case KERNEL:
      reachable_count = 0;
      for (unsigned i = 0; i + 1 < w->kernel->parameters; i++) {
        object *allocation = allocation_at(w->parameters[i], 0);
        if (allocation) reachable[reachable_count++] = allocation->memory;
      }
      kernel_error = run_grid(w->kernel, w->blocks, w->threads, w->parameters);
      break;
    case COPY: memcpy(w->to, w->from, w->bytes); break;
    case FILL:
      for (size_t i = 0; i < w->bytes / sizeof w->word; i++) ((unsigned *)w->to)[i] = w->word;
      break;
    case RECORD:
      clock_gettime(CLOCK_MONOTONIC, &now);
      if (find(w->to, EVENT)) ((object *)w->to)->recorded_at = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
  }
}
