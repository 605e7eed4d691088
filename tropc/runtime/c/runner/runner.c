/* The program that tropc pushes to a device. It lends its memory, and calls and times what is put there.
 *
 * It knows nothing of bundles, and needs only the kernel, so one build serves every Linux and Android of an
 * architecture. devices/runner.py is the other end: requests come on stdin, and replies go to stdout.
 */
#include "runner/system.h"

enum { AT_PAGESZ = 6, AT_SYSINFO_EHDR = 33, HEARTBEAT_SECONDS = 2, MOST_ARGUMENTS = 8 };
static const int64_t SEAL = 0x0763706f72740601;

static int clock_by_system_call(int clock, timespec *time) { return SYSTEM(clock_gettime, clock, time); }

static int (*read_clock)(int, timespec *) = clock_by_system_call;

static int64_t now(void) {
  timespec time;
  read_clock(CLOCK_MONOTONIC, &time);
  return time.seconds * 1000000000ll + time.nanoseconds;
}

#include "runner/posix.h"
#include "runner/sources.h"
#include "tropc_pool.h"

/* Only in the build for CUDA bundles, which NVIDIA's driver needs to be linked with the device's C library. */
__attribute__((weak, visibility("default"))) void *dlsym(void *, const char *);

typedef enum { ALLOCATE, FREE, WRITE, READ, EXECUTABLE, CALL, REPEAT, PIN, NOW, USE_CLOCK, FETCH, WATCH, UNWATCH } operation;

typedef struct {
  uint64_t operation, a, b, c, d, e;
} request;

typedef struct {
  uint64_t function, arguments[MOST_ARGUMENTS];
} call;

static void transfer(long direction, int file, const void *start, size_t bytes) {
  for (const char *at = start; bytes;) {
    long moved = system_call(direction, file, (long)at, bytes, 0, 0, 0);
    if (moved == -EINTR) continue;
    if (moved <= 0) quit(moved < 0);
    at += moved, bytes -= moved;
  }
}

static void receive(void *start, size_t bytes) { transfer(SYS_read, 0, start, bytes); }

/* The seals show the host if another program, such as a login's background job, writes to the same stream. */
static void reply(int64_t result, const void *start, size_t bytes) {
  int64_t head[] = {result, bytes, SEAL};
  transfer(SYS_write, 1, head, sizeof head);
  transfer(SYS_write, 1, start, bytes);
  transfer(SYS_write, 1, head + 2, bytes ? sizeof *head : 0);
}

/* Ends the program when the host hangs up, even in the middle of a call. Until then, a zero byte on stderr
 * tells the host that a long call is no dead link, and makes TCP notice a host that has vanished. */
static void mind_connection(void *) {
  struct { int file; short wanted, happened; } input = {0, POLLRDHUP, 0};
  for (;;) {
    timespec pause = {HEARTBEAT_SECONDS, 0};
    if (SYSTEM(ppoll, &input, 1, &pause) > 0) quit(0);
    transfer(SYS_write, 2, "", 1);
  }
}

/* In all three calling conventions, a function that takes fewer words ignores the rest. */
static size_t perform(const call *it) {
  typedef size_t function(size_t, size_t, size_t, size_t, size_t, size_t, size_t, size_t);
  const uint64_t *a = it->arguments;
  return ((function *)(size_t)it->function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
}

/* Makes the calls in turn, round after round, and returns the rounds. `times` gets each call's nanoseconds,
 * unless it is null. A call without a function measures the clock itself. */
static int64_t repeat(const call *calls, size_t count, int64_t nanoseconds, uint64_t most, int64_t *times) {
  for (size_t i = 0; times && i < count * most; i++) ((volatile int64_t *)times)[i] = 0; /* no page fault later */
  int64_t before = now(), end = before + nanoseconds;
  uint64_t rounds = 0;
  do {
    for (const call *it = calls; it < calls + count; it++) {
      if (it->function) perform(it);
      int64_t after = now();
      if (times) *times++ = after - before;
      before = after;
    }
  } while (++rounds < most && before < end);
  return rounds;
}

static void serve(const request *it) {
  static char text[READING_BYTES];
  void *address = (void *)(size_t)it->a;
  switch ((operation)it->operation) {
  case ALLOCATE: return reply(it->a == (size_t)it->a ? (size_t)allocate(it->a) : 0, nullptr, 0);
  case FREE: return (void)SYSTEM(munmap, address, it->b);
  case WRITE: return receive(address, it->b);
  case READ: return reply(0, address, it->b);
  case EXECUTABLE: return reply(SYSTEM(mprotect, address, it->b, PROT_READ | PROT_EXEC), nullptr, 0);
  case CALL: {
    call one;
    receive(&one, sizeof one);
    return reply(perform(&one), nullptr, 0);
  }
  case REPEAT: return reply(repeat(address, it->b, it->c, it->d, (int64_t *)(size_t)it->e), nullptr, 0);
  case PIN:
    receive(text, it->b);
    return reply(SYSTEM(sched_setaffinity, it->a, it->b, text), nullptr, 0);
  case NOW: return reply(now(), nullptr, 0);
  case USE_CLOCK: return (void)(read_clock = address);
  case FETCH: {
    char source[it->b];
    receive(source, sizeof source);
    long length = read_source(source, text);
    return reply(length, text, length < 0 ? 0 : length);
  }
  case WATCH:
    watch.sources = address, watch.pause = (timespec){it->b, it->c}, watch.logged = watch.stopping = 0;
    watch.thread = (watch.log = allocate(LOG_BYTES)) ? start_thread(keep_watch, nullptr) : nullptr;
    return reply(watch.thread ? watch.thread->id : 0, nullptr, 0);
  case UNWATCH:
    __atomic_store_n(&watch.stopping, 1, __ATOMIC_RELAXED);
    SYSTEM(futex, &watch.stopping, FUTEX_WAKE, 1);
    join_thread(watch.thread);
    reply(0, watch.log, watch.logged);
    return (void)SYSTEM(munmap, watch.log, LOG_BYTES);
  }
}

/* From the list that the kernel puts after the environment. */
static size_t auxiliary_value(size_t kind) {
  char **end = environment;
  while (*end++) {}
  for (size_t *entry = (size_t *)end; entry[0]; entry += 2)
    if (entry[0] == kind) return entry[1];
  return 0;
}

/* Its argument is the path of a shell. Without one it only shows that it can start. */
[[noreturn]] __attribute__((used)) static void start(size_t *stack) {
  size_t count = stack[0];
  char **arguments = (char **)stack + 1;
  if (count < 2) quit(0);
  SYSTEM(unlinkat, AT_FDCWD, arguments[0]); /* however this ends, nothing is left behind */
  shell = arguments[1], environment = arguments + count + 1;
  if (!start_thread(mind_connection, nullptr)) quit(1);
  int64_t greeting[] = {auxiliary_value(AT_PAGESZ), auxiliary_value(AT_SYSINFO_EHDR), (size_t)dlsym,
                        sizeof(tropc_pool), (size_t)tropc_pool_init, (size_t)tropc_pool_run, (size_t)tropc_pool_destroy};
  reply(0, greeting, sizeof greeting);
  for (request next;;) {
    receive(&next, sizeof next);
    serve(&next);
  }
}

__attribute__((naked)) void _start(void) {
  __asm__(NUMBER("mov %rsp, %rdi; call start", "mov x0, sp; bl start", "mov r0, sp; bl start"));
}
