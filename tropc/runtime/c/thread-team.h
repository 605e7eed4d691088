/* Shares work between threads: the samples of a batch, the slices of a layer, or the loops of a kernel.
 *
 * A job is a run of numbered tasks. Each thread starts on a stretch of its own, so that from one layer to the
 * next it tends to meet the same data, and then helps with the others' stretches. Which thread runs a task never
 * changes what the task computes. */

enum { TROPC_TASKS_PER_THREAD_BITS = 4 };

/* One thread's part in a job, on cache lines of its own. */
typedef union tropc_seat {
  struct {
    size_t next, stop; /* the tasks that nobody has taken yet */
    char *memory;
    int result;
  };
  char lines[128];
} tropc_seat;

typedef struct tropc_team {
  tropc_parallel_for parallel_for;
  void *pool;
  size_t threads;
  tropc_seat *seats;
  char *memory; /* for the threads after the first, which has the arena */
} tropc_team;

typedef struct tropc_job {
  const tropc_call *call;
  enum { TROPC_SAMPLES, TROPC_SLICES, TROPC_LOOPS } kind;
  size_t number; /* of the samples in all, of the first slice, or of the kernel's call */
  size_t bits;   /* a task covers 1 << bits samples, or that much of the loops */
  size_t threads;
} tropc_job;

static tropc_status run_samples(tropc_call *call, size_t count);
static void run_slice(tropc_call *call, size_t number);
static int run_loops(const tropc_call *call, size_t number, int first, int stop);

static inline size_t tropc_min(size_t a, size_t b) { return a < b ? a : b; }

/* By shifts and adds, since the audit allows the entry points no multiply. It saturates. */
__attribute__((noinline)) static size_t tropc_times(size_t a, size_t b) {
  size_t product = 0;
  for (; a; a >>= 1, b <<= 1) {
    if ((a & 1 && __builtin_add_overflow(product, b, &product)) || (a > 1 && b > SIZE_MAX >> 1)) return SIZE_MAX;
    TROPC_HIDE(product);
  }
  return product;
}

typedef struct { size_t quotient, remainder; } tropc_division;

static inline tropc_division tropc_divide(size_t a, size_t b) {
  size_t quotient = 0, bit = 1;
  for (; b <= a >> 1; b <<= 1) bit <<= 1;
  for (; bit; bit >>= 1, b >>= 1) {
    if (a >= b) a -= b, quotient |= bit;
    TROPC_HIDE(a);
  }
  return (tropc_division){quotient, a};
}

/* What `threads` need beyond the arena of one. Samples and slices never run side by side at the same time. */
static size_t tropc_team_bytes(size_t batch, size_t threads) {
  if (threads < 2) return 0;
  size_t abreast = SAMPLES_ARE_APART ? tropc_min(batch >> SAMPLES_PER_THREAD_BITS, threads) : 0;
  size_t samples = abreast ? tropc_times(abreast - 1, SAMPLE_BYTES) : 0;
  size_t slices = tropc_times(threads - 1, SCRATCH_BYTES), most = samples > slices ? samples : slices;
  return most || SHARES_SAMPLE ? __builtin_elementwise_add_sat(most, threads * sizeof(tropc_seat)) : 0;
}

static tropc_status tropc_run_samples_from(const tropc_call *call, size_t first, size_t count) {
  char *tensors[TENSORS];
  for (size_t i = 0; i < TENSORS; i++) tensors[i] = TROPC_OFFSET(call->tensors[i], tropc_times(first, sample_strides[i]));
  return run_samples(&(tropc_call){tensors, call->arena, 0, call->team, call->set}, count);
}

/* Samples are shared in units of 1 << this many. Blocks stay whole, and the last unit takes any samples left over,
 * so that each sample is run as by one thread. */
static inline size_t tropc_unit_bits(size_t samples) { return samples >> BLOCK_BITS ? BLOCK_BITS : 0; }

static int tropc_run_task(const tropc_job *job, tropc_call *call, size_t task) {
  size_t first = task << job->bits, size = (size_t)1 << job->bits;
  if (SAMPLES_ARE_APART && job->kind == TROPC_SAMPLES) {
    size_t left = job->number - first;
    return tropc_run_samples_from(call, first, left < size + ((size_t)1 << tropc_unit_bits(job->number)) ? left : size);
  }
  if (job->kind == TROPC_LOOPS) return run_loops(call, job->number, (int)first, (int)(first + size));
  run_slice(call, job->number + task);
  return 0;
}

static void tropc_work(void *data, size_t index) {
  const tropc_job *job = data;
  const tropc_call *call = job->call;
  tropc_seat *seats = call->team->seats, *own = seats + index, *seat = own;
  tropc_call alone = {call->tensors, job->kind == TROPC_SAMPLES ? own->memory : call->arena,
                      job->kind == TROPC_SLICES ? own->memory : call->scratch, 0, call->set};
  int result = 0;
  do {
    size_t task;
    while (__atomic_load_n(&seat->next, __ATOMIC_RELAXED) < seat->stop &&
           (task = __atomic_fetch_add(&seat->next, 1, __ATOMIC_RELAXED)) < seat->stop)
      result |= tropc_run_task(job, &alone, task);
    if (++seat == seats + job->threads) seat = seats;
  } while (seat != own);
  own->result = result;
}

/* The one place where the library calls code that is not its own. The audit knows this function by name. */
__attribute__((noinline, used, disable_tail_calls)) static void tropc_call_parallel_for(const tropc_team *team, tropc_job *job) {
  team->parallel_for(team->pool, tropc_work, job, job->threads);
}

/* Returns the tasks' results, or-ed. The first thread works in `memory`, and each other in `bytes` of its own. */
__attribute__((noinline)) static int tropc_share(tropc_job *job, size_t tasks, char *memory, size_t bytes) {
  const tropc_team *team = job->call->team;
  tropc_division each = tropc_divide(tasks, job->threads);
  char *spare = team->memory;
  for (size_t i = 0, next = 0; i < job->threads; i++) {
    tropc_seat *seat = team->seats + i;
    seat->next = next;
    seat->stop = next += each.quotient + (i < each.remainder);
    seat->memory = memory;
    memory = spare;
    if (i + 1 < job->threads) spare += bytes;
    TROPC_HIDE(spare);
    TROPC_HIDE(next);
  }
  tropc_call_parallel_for(team, job);
  int result = 0;
  for (size_t i = 0; i < job->threads; i++) result |= team->seats[i].result;
  return result;
}

/* How many of `count` to run side by side. A last round that would leave many threads idle is shared from within. */
__attribute__((noinline)) static size_t tropc_side_by_side(size_t count, size_t threads, int can_share_within) {
  size_t rest = tropc_divide(count, threads).remainder;
  return can_share_within && rest < threads - (threads >> 2) ? count - rest : count;
}

/* Calls a kernel whose loops are worth at most 1 << `bits` tasks, and returns what it reports. */
__attribute__((noinline, unused)) static int share_loops(const tropc_call *call, size_t number, size_t bits) {
  if (!call->team) return run_loops(call, number, 0, 1 << LOOP_BITS);
  size_t threads = tropc_min(call->team->threads, (size_t)1 << (bits - 1));
  while (bits > TROPC_TASKS_PER_THREAD_BITS && (size_t)1 << (bits - 1 - TROPC_TASKS_PER_THREAD_BITS) >= threads) bits--;
  return tropc_share(&(tropc_job){call, TROPC_LOOPS, number, LOOP_BITS - bits, threads}, (size_t)1 << bits, 0, 0);
}

__attribute__((noinline, unused)) static void share_slices(tropc_call *call, size_t first, size_t count, int can_share_within) {
  size_t done = call->team ? tropc_side_by_side(count, call->team->threads, can_share_within) : 0;
  if (done)
    tropc_share(&(tropc_job){call, TROPC_SLICES, first, 0, tropc_min(done, call->team->threads)}, done, call->scratch, SCRATCH_BYTES);
  for (; done < count; done++) run_slice(call, first + done);
}

static inline tropc_status share_samples(tropc_call *call, size_t batch) {
  size_t grain = tropc_unit_bits(batch), units = batch >> grain;
  size_t threads = call->team ? tropc_min(call->team->threads, tropc_min(units, batch >> SAMPLES_PER_THREAD_BITS)) : 1;
  size_t shared = SAMPLES_ARE_APART && threads > 1 ? tropc_side_by_side(units, call->team->threads, SHARES_MOST_OF_SAMPLE) : 0;
  if (!shared) return run_samples(call, batch);
  size_t bits = SAMPLES_PER_THREAD_BITS > grain + 2 ? SAMPLES_PER_THREAD_BITS - 2 : grain;
  size_t count = shared == units ? batch : shared << grain, tasks = ((shared - 1) >> (bits - grain)) + 1;
  /* After a failure they run again in order, so that the status is that of the first bad sample. */
  if (tropc_share(&(tropc_job){call, TROPC_SAMPLES, count, bits, threads}, tasks, call->arena, SAMPLE_BYTES))
    return run_samples(call, batch);
  return tropc_run_samples_from(call, count, batch - count);
}
