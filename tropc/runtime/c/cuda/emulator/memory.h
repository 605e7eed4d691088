/* Checks every load and store of a kernel before it happens.
 *
 * Kernels are compiled for ThreadSanitizer, but only for the calls that it plants; they arrive here.
 * Each byte of shared memory remembers who last wrote and first read it, and in which phase. Two threads that meet
 * on a byte in one phase lack a barrier, whatever values they happened to see.
 */

enum { MOST_ARRAYS = 32, ARRAY_GAP = 2048, SHARED_SPACE = MOST_SHARED_BYTES + (MOST_ARRAYS + 1) * 2 * ARRAY_GAP };

/* phase * MOST_THREADS + thread, so that stamps rise in the order that things happen. 0 is never. */
typedef uint32_t stamp;
static const stamp BEING_FETCHED = 0xfffffffe, OUTSIDE_ARRAYS = 0xffffffff;

static struct {
  alignas(ARRAY_GAP) unsigned char bytes[SHARED_SPACE];
  stamp written[SHARED_SPACE], read[SHARED_SPACE];
  struct {
    int declaration;
    unsigned offset, bytes;
  } arrays[MOST_ARRAYS];
  unsigned array_count, array_bytes, end;
  /* Each thread's fetches, as a list of words that ends in 0. */
  unsigned first_fetched[MOST_THREADS], next_fetched[SHARED_SPACE / 4];
  /* A store over another thread's is harmless if it changes nothing, which shows only once it is done. */
  struct {
    unsigned offset, bytes;
    stamp rival;
    unsigned char before[16];
  } contested;
} shared;

/* The allocations that the kernel's parameters point into. */
static span reachable[MOST_PARAMETERS];
static unsigned reachable_count;

static stamp phase_start(void) { return grid.phase * MOST_THREADS; }

static void start_block(void) {
  if (!shared.written[0]) memset(shared.written, 0xff, sizeof shared.written);
  for (unsigned i = 0; i < shared.array_count; i++)
    memset(&shared.written[shared.arrays[i].offset], 0xff, shared.arrays[i].bytes * sizeof(stamp));
  memset(shared.first_fetched, 0, grid.threads * sizeof *shared.first_fetched);
  shared.array_count = shared.array_bytes = shared.end = shared.contested.bytes = 0;
}

/* Arrays lie far apart, each with no more alignment than it declares. */
void *tropc_shared_array(int declaration, unsigned bytes, unsigned alignment) {
  for (unsigned i = 0; i < shared.array_count; i++)
    if (shared.arrays[i].declaration == declaration) return &shared.bytes[shared.arrays[i].offset];
  shared.array_bytes += -shared.array_bytes % alignment + bytes;
  if (shared.array_bytes > MOST_SHARED_BYTES)
    fault(CUDA_ERROR_LAUNCH_FAILED, "%u bytes of static shared memory, over the limit of %d", shared.array_bytes,
          MOST_SHARED_BYTES);
  if (shared.array_count == MOST_ARRAYS) fault(CUDA_ERROR_NOT_SUPPORTED, "more than %d shared arrays", MOST_ARRAYS);
  unsigned offset = shared.end + -shared.end % ARRAY_GAP + ARRAY_GAP + alignment % ARRAY_GAP;
  shared.arrays[shared.array_count++] = (typeof(*shared.arrays)){declaration, offset, bytes};
  shared.end = offset + bytes;
  poison(&shared.bytes[offset], bytes);
  memset(&shared.written[offset], 0, bytes * sizeof(stamp));
  memset(&shared.read[offset], 0, bytes * sizeof(stamp));
  return &shared.bytes[offset];
}

[[noreturn]] static void clash(const char *mine, stamp rival, const char *theirs) {
  if (rival == OUTSIDE_ARRAYS) fault(CUDA_ERROR_ILLEGAL_ADDRESS, "it %s out of bounds in shared memory", mine);
  if (rival == BEING_FETCHED)
    fault(CUDA_ERROR_LAUNCH_FAILED, "missing tropc_wait_for_fetches: it %s shared memory that is being fetched", mine);
  fault(CUDA_ERROR_LAUNCH_FAILED, "missing barrier: it %s shared memory that thread %u %s", mine, rival % MOST_THREADS,
        theirs);
}

static void finish_stores(void) {
  if (!shared.contested.bytes) return;
  if (memcmp(shared.contested.before, &shared.bytes[shared.contested.offset], shared.contested.bytes))
    clash("writes", shared.contested.rival, "wrote");
  shared.contested.bytes = 0;
}

/* The latest of these stamps that another thread left in this phase, or 0. It has no branch, so it vectorises. */
[[gnu::always_inline]] static inline stamp rival_among(const stamp *stamps, unsigned bytes) {
  stamp start = phase_start(), own = start + grid.thread, any = 0, rival = 0;
  for (unsigned i = 0; i < bytes; i++) any |= -(stamp)((stamps[i] >= start) & (stamps[i] != own));
  if (__builtin_expect(!any, 1)) return 0;
  for (unsigned i = 0; i < bytes; i++)
    if (stamps[i] != own && stamps[i] > rival) rival = stamps[i];
  return rival;
}

[[gnu::always_inline]] static inline void read_shared(size_t offset, unsigned bytes) {
  stamp start = phase_start(), own = start + grid.thread, *read = &shared.read[offset];
  stamp writer = rival_among(&shared.written[offset], bytes);
  if (writer) clash("reads", writer, "wrote");
  for (unsigned i = 0; i < bytes; i++) read[i] = read[i] < start ? own : read[i];
}

static void write_shared(size_t offset, unsigned bytes, stamp mark) {
  finish_stores();
  stamp writer = rival_among(&shared.written[offset], bytes);
  if (writer == OUTSIDE_ARRAYS) clash("writes", writer, "wrote");
  stamp reader = rival_among(&shared.read[offset], bytes);
  if (reader) clash("writes", reader, "read");
  if (writer) {
    shared.contested = (typeof(shared.contested)){offset, bytes, writer};
    memcpy(shared.contested.before, &shared.bytes[offset], bytes);
  }
  for (unsigned i = 0; i < bytes; i++)
    if (shared.written[offset + i] != BEING_FETCHED) shared.written[offset + i] = mark;
}

static void check_global(uintptr_t address, unsigned bytes, const char *verb) {
  for (unsigned i = 0; i < reachable_count; i++)
    if (holds(reachable[i], address, bytes)) return;
  for (unsigned i = 0; i < reachable_count; i++)
    if (address - reachable[i].start + 4096 < reachable[i].bytes + 2 * 4096)
      fault(CUDA_ERROR_ILLEGAL_ADDRESS, "it %s out of bounds: %u bytes at offset %td of an allocation of %zu", verb, bytes,
            (ptrdiff_t)(address - reachable[i].start), reachable[i].bytes);
  fault(CUDA_ERROR_ILLEGAL_ADDRESS, "it %s out of bounds, or through a host pointer: %p is in none of its GPU memory", verb,
        (void *)address);
}

[[gnu::always_inline]] static inline void check_access(const void *pointer, unsigned bytes, bool writes) {
  uintptr_t address = (uintptr_t)pointer, offset = address - (uintptr_t)shared.bytes;
  const char *verb = writes ? "writes" : "reads";
  if (address - grid.stacks.start < grid.stacks.bytes) return;
  if (address % bytes) fault(CUDA_ERROR_MISALIGNED_ADDRESS, "it %s %u bytes at a misaligned address", verb, bytes);
  if (offset >= SHARED_SPACE) check_global(address, bytes, verb);
  else if (writes) write_shared(offset, bytes, phase_start() + grid.thread);
  else read_shared(offset, bytes);
}

/* The copy is made at once, and until the wait nobody may look at it. So no moment of landing could differ. */
void tropc_start_fetch(void *to, const void *from, unsigned bytes) {
  uintptr_t offset = (uintptr_t)to - (uintptr_t)shared.bytes;
  if (((uintptr_t)to | (uintptr_t)from) % bytes)
    fault(CUDA_ERROR_MISALIGNED_ADDRESS, "it fetches %u bytes at a misaligned address", bytes);
  if (offset >= SHARED_SPACE) fault(CUDA_ERROR_ILLEGAL_ADDRESS, "it fetches to a place outside shared memory");
  check_global((uintptr_t)from, bytes, "fetches");
  for (unsigned word = offset / 4; word < (offset + bytes) / 4; word++)
    if (shared.written[4 * word] != BEING_FETCHED)
      shared.next_fetched[word] = shared.first_fetched[grid.thread], shared.first_fetched[grid.thread] = word;
  write_shared(offset, bytes, BEING_FETCHED);
  memcpy(to, from, bytes);
}

void tropc_wait_for_fetches(void) {
  for (unsigned word = shared.first_fetched[grid.thread]; word; word = shared.next_fetched[word])
    for (unsigned i = 0; i < 4; i++) shared.written[4 * word + i] = phase_start() + grid.thread;
  shared.first_fetched[grid.thread] = 0;
}

#define HOOKS(bytes)                                                                         \
  void __tsan_read##bytes(const void *pointer) { check_access(pointer, bytes, false); }      \
  void __tsan_write##bytes(const void *pointer) { check_access(pointer, bytes, true); }      \
  [[gnu::alias("__tsan_read" #bytes)]] void __tsan_unaligned_read##bytes(const void *);      \
  [[gnu::alias("__tsan_write" #bytes)]] void __tsan_unaligned_write##bytes(const void *);
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_init(void) {}
