/* C99, on POSIX threads with GCC or Clang, or on x86-64 Windows with any compiler. See tropc_pool.h. */
#if !defined _WIN32 && !defined __APPLE__ && !defined _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif

#ifdef __ELF__ /* even under -fvisibility=hidden */
#pragma GCC visibility push(default)
#endif
#include "tropc_pool.h"

#ifdef _WIN32
#if !defined _M_X64 && !defined __x86_64__
#error "On Windows, this pool is for x86-64, as bundles are."
#endif
#include <windows.h>
#include <intrin.h>

typedef HANDLE thread, semaphore;
#define THREAD_FUNCTION(name) DWORD WINAPI name(void *argument)
#define LOAD(word) load(&(word))
#define ADD(word, amount) ((size_t)InterlockedAdd64((LONG64 *)&(word), amount))
#define EXCHANGE(word, value) ((size_t)InterlockedExchange64((LONG64 *)&(word), (LONG64)(value)))
#define REPLACE(word, old, new) (InterlockedCompareExchange64((LONG64 *)&(word), (LONG64)(new), (LONG64)(old)) == (LONG64)(old))
#define RELAX() YieldProcessor()

/* On x86-64 every load acquires, so only the compiler needs holding back. */
static size_t load(volatile size_t *word) {
  size_t value = *word;
  _ReadWriteBarrier();
  return value;
}

static int start(thread *t, LPTHREAD_START_ROUTINE body, void *argument) {
  return (*t = CreateThread(NULL, 0, body, argument, 0, NULL)) != NULL;
}
static void join(thread t) {
  WaitForSingleObject(t, INFINITE);
  CloseHandle(t);
}
static void give_way(void) { SwitchToThread(); }
static long process(void) { return (long)GetCurrentProcessId(); }
static uint32_t microseconds(void) {
  LARGE_INTEGER now, rate;
  QueryPerformanceCounter(&now);
  QueryPerformanceFrequency(&rate);
  return (uint32_t)(now.QuadPart / rate.QuadPart * 1000000 + now.QuadPart % rate.QuadPart * 1000000 / rate.QuadPart);
}
static int open_semaphore(semaphore *s) { return (*s = CreateSemaphoreW(NULL, 0, MAXLONG, NULL)) != NULL; }
static void close_semaphore(semaphore *s) { CloseHandle(*s); }
static void post(semaphore *s) { ReleaseSemaphore(*s, 1, NULL); }
static void take(semaphore *s) { WaitForSingleObject(*s, INFINITE); }
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

typedef pthread_t thread;
#define THREAD_FUNCTION(name) void *name(void *argument)
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define ADD(word, amount) __atomic_add_fetch(&(word), (size_t)(amount), __ATOMIC_SEQ_CST)
#define EXCHANGE(word, value) __atomic_exchange_n(&(word), value, __ATOMIC_SEQ_CST)
#define REPLACE(word, old, new) __sync_bool_compare_and_swap(&(word), old, new)
#if defined __x86_64__ || defined __i386__
#define RELAX() __asm__ volatile("pause")
#elif defined __aarch64__ || defined __ARM_ARCH_7A__
#define RELAX() __asm__ volatile("isb")
#else
#define RELAX()
#endif

/* The thread inherits a full mask, so that the program's signals go to its own threads. */
static int start(thread *t, void *(*body)(void *), void *argument) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  sigdelset(&all, SIGBUS);
  sigdelset(&all, SIGILL);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(t, NULL, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return !error;
}
static void join(thread t) { pthread_join(t, NULL); }
static void give_way(void) { sched_yield(); }
static long process(void) { return (long)getpid(); }
static uint32_t microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  /* Shifts are near enough, and keep multiplies out of this library too. The jump each second only ends a wait early. */
  return ((uint32_t)now.tv_sec << 20) + (uint32_t)(now.tv_nsec >> 10);
}

#ifdef __APPLE__ /* which has no unnamed POSIX semaphores */
#include <dispatch/dispatch.h>

typedef dispatch_semaphore_t semaphore;
static int open_semaphore(semaphore *s) { return (*s = dispatch_semaphore_create(0)) != NULL; }
static void close_semaphore(semaphore *s) { dispatch_release(*s); }
static void post(semaphore *s) { dispatch_semaphore_signal(*s); }
static void take(semaphore *s) { dispatch_semaphore_wait(*s, DISPATCH_TIME_FOREVER); }
#else
#include <semaphore.h>

typedef sem_t semaphore;
static int open_semaphore(semaphore *s) { return !sem_init(s, 0, 0); }
static void close_semaphore(semaphore *s) { sem_destroy(s); }
static void post(semaphore *s) { sem_post(s); }
static void take(semaphore *s) {
  while (sem_wait(s)) continue; /* interrupted */
}
#endif
#endif

#define STORE(word, value) ((void)EXCHANGE(word, value))

/* Waking a thread takes tens of microseconds, so one stays awake across the gaps between a model's layers. */
enum { WATCH_MICROSECONDS = 200, EAGER_MICROSECONDS = 10, LOOKS_PER_ROUND = 32 };

typedef struct state {
  void (*task)(void *, size_t);
  void *data;
  size_t untaken;    /* tasks are taken from the last down to 1; the caller runs 0 */
  size_t unfinished; /* of those, plus 1 while the caller is awake */
  size_t sleepers;
  size_t busy, ending, helpers;
  long process;
  semaphore work, done;
  thread threads[TROPC_POOL_MOST_THREADS - 1];
} state;

typedef char state_fits_in_a_pool[sizeof(state) <= sizeof(tropc_pool) ? 1 : -1];

/* Lowers a count unless it is 0, and returns what it was. */
static size_t take_one(size_t *count) {
  size_t seen;
  while ((seen = LOAD(*count)) && !REPLACE(*count, seen, seen - 1)) continue;
  return seen;
}

/* Waits a short while for `*word` to differ from `value`, and says whether it did. An idle helper is `polite`, since
 * the caller may need its core. The caller is not: on a busy machine, each yield would cost it a time slice. */
static int changes_soon(size_t *word, size_t value, int polite) {
  uint32_t since = microseconds();
  for (uint32_t waited = 0; waited < WATCH_MICROSECONDS; waited = microseconds() - since) {
    if (polite && waited > EAGER_MICROSECONDS) give_way();
    for (int look = 0; look < LOOKS_PER_ROUND; look++) {
      if (LOAD(*word) != value) return 1;
      RELAX();
    }
  }
  return 0;
}

static void run_untaken(state *s) {
  for (size_t index; (index = take_one(&s->untaken));) {
    s->task(s->data, index);
    if (!ADD(s->unfinished, -1)) post(&s->done);
  }
}

static THREAD_FUNCTION(help) {
  state *s = (state *)argument;
  for (int awake = 0; !LOAD(s->ending); awake = changes_soon(&s->untaken, 0, 1)) {
    if (!awake) {
      ADD(s->sleepers, 1);
      /* If work came meanwhile, stay up, unless its caller has already counted this thread and will post. */
      if (!(LOAD(s->untaken) && take_one(&s->sleepers))) take(&s->work);
    }
    run_untaken(s);
  }
  return 0;
}

size_t tropc_pool_init(tropc_pool *pool, size_t threads) {
  state *s = (state *)pool;
  s->untaken = s->unfinished = s->sleepers = s->helpers = 0;
  s->busy = s->ending = 0;
  s->process = 0;
  if (!open_semaphore(&s->work)) return 1;
  if (!open_semaphore(&s->done)) {
    close_semaphore(&s->work);
    return 1;
  }
  s->process = process();
  while (s->helpers + 1 < threads && s->helpers + 1 < TROPC_POOL_MOST_THREADS && start(&s->threads[s->helpers], help, s))
    s->helpers++;
  return s->helpers + 1;
}

static void wait_for_helpers(state *s) {
  for (size_t left; (left = LOAD(s->unfinished)) > 1;)
    if (!changes_soon(&s->unfinished, left, 0)) {
      if (ADD(s->unfinished, -1)) take(&s->done);
      return;
    }
}

void tropc_pool_run(void *pool, void (*task)(void *data, size_t index), void *data, size_t count) {
  state *s = (state *)pool;
  if (count < 2 || !s->helpers || EXCHANGE(s->busy, 1)) {
    for (size_t index = 0; index < count; index++) task(data, index);
    return;
  }
  s->task = task;
  s->data = data;
  STORE(s->unfinished, count);
  STORE(s->untaken, count - 1);
  if (LOAD(s->sleepers) && s->process == process())
    for (size_t awake = s->helpers - LOAD(s->sleepers); awake + 1 < count && take_one(&s->sleepers); awake++) post(&s->work);
  task(data, 0);
  /* The caller never waits for a thread to wake up: it takes whatever is left. */
  run_untaken(s);
  wait_for_helpers(s);
  STORE(s->busy, 0);
}

void tropc_pool_destroy(tropc_pool *pool) {
  state *s = (state *)pool;
  if (s->process == process()) {
    STORE(s->ending, 1);
    for (size_t i = 0; i < s->helpers; i++) post(&s->work);
    for (size_t i = 0; i < s->helpers; i++) join(s->threads[i]);
    close_semaphore(&s->work);
    close_semaphore(&s->done);
  }
  s->helpers = 0;
  s->process = 0;
}
