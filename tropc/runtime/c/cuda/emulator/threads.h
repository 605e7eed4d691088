/* Runs a grid. Blocks go one after another. In a block, each thread in turn runs until its next barrier. */

/* The odd size keeps the tops of the stacks in different sets of the cache. */
enum { STACK_BYTES = (256 << 10) + 320, FINISHED = -1 };

static struct {
  const kernel *kernel;
  const uint64_t *parameters;
  unsigned blocks, threads, block, thread;
  unsigned phase; /* 1, plus the barriers that the block has passed */
  int stopped_at; /* the line of a barrier, or FINISHED */
  CUresult error;
  span stacks;
  void *scheduler, *suspended[MOST_THREADS];
} grid;

static void start_block(void), finish_stores(void);

unsigned tropc_thread_index(void) { return grid.thread; }
unsigned tropc_block_index(void) { return grid.block; }
unsigned tropc_thread_count(void) { return grid.threads; }
unsigned tropc_block_count(void) { return grid.blocks; }

/* Ends the grid. Only a running thread may call it. */
[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] static void fault(CUresult error, const char *format, ...) {
  char text[256];
  va_list values;
  va_start(values, format);
  vsnprintf(text, sizeof text, format, values);
  va_end(values);
  snprintf(tropc_machine.fault, sizeof tropc_machine.fault, "kernel %s, block %u, thread %u: %s", grid.kernel->name,
           grid.block, grid.thread, text);
  grid.error = error;
  tropc_switch_stack(&grid.suspended[grid.thread], grid.scheduler);
  __builtin_unreachable();
}

static const char *describe_stop(int line, char text[static 32]) {
  snprintf(text, 32, line == FINISHED ? "the end" : "the barrier on line %d", line);
  return text;
}

void tropc_barrier(int line) {
  char here[32], there[32];
  finish_stores();
  if (grid.thread && line != grid.stopped_at)
    fault(CUDA_ERROR_LAUNCH_FAILED, "divergent barrier: it reached %s, and thread 0 %s", describe_stop(line, here),
          describe_stop(grid.stopped_at, there));
  grid.stopped_at = line;
  tropc_switch_stack(&grid.suspended[grid.thread], grid.scheduler);
}

static void thread_main(void) {
  grid.kernel->run(grid.parameters);
  tropc_barrier(FINISHED);
}

static void run_block(void) {
  start_block();
  grid.stopped_at = 0;
  for (grid.phase = 1; grid.stopped_at != FINISHED; grid.phase++)
    for (grid.thread = 0; grid.thread < grid.threads; grid.thread++) {
      if (grid.phase == 1) {
        /* Threads that meet no barrier all use one stack, which stays in the cache. */
        size_t stack = grid.stopped_at == FINISHED ? 0 : grid.thread;
        grid.suspended[grid.thread] = new_stack((char *)grid.stacks.start + (stack + 1) * STACK_BYTES, thread_main);
      }
      tropc_switch_stack(&grid.scheduler, grid.suspended[grid.thread]);
      if (grid.error) return;
    }
}

static CUresult run_grid(const kernel *k, unsigned blocks, unsigned threads, const uint64_t *parameters) {
  if (!grid.stacks.start) {
    size_t bytes = (size_t)MOST_THREADS * STACK_BYTES;
    void *stacks = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    grid.stacks = (span){(uintptr_t)stacks, bytes};
  }
  grid.kernel = k, grid.blocks = blocks, grid.threads = threads, grid.parameters = parameters;
  grid.error = CUDA_SUCCESS;
  for (grid.block = 0; grid.block < blocks && !grid.error; grid.block++) run_block();
  return grid.error;
}

[[gnu::destructor]] static void free_stacks(void) {
  if (grid.stacks.start) munmap((void *)grid.stacks.start, grid.stacks.bytes);
}
