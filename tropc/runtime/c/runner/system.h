/* Linux without a C library: system calls and threads on x86-64, AArch64 and 32-bit ARM. */
#include <stddef.h>
#include <stdint.h>

#if defined __x86_64__
#define NUMBER(x86_64, aarch64, arm) x86_64
#elif defined __aarch64__
#define NUMBER(x86_64, aarch64, arm) aarch64
#else
#define NUMBER(x86_64, aarch64, arm) arm
#endif

enum {
  SYS_read = NUMBER(0, 63, 3),
  SYS_write = NUMBER(1, 64, 4),
  SYS_close = NUMBER(3, 57, 6),
  SYS_mmap = NUMBER(9, 222, 192),
  SYS_mprotect = NUMBER(10, 226, 125),
  SYS_munmap = NUMBER(11, 215, 91),
  SYS_sched_yield = NUMBER(24, 124, 158),
  SYS_getpid = NUMBER(39, 172, 20),
  SYS_clone = NUMBER(56, 220, 120),
  SYS_execve = NUMBER(59, 221, 11),
  SYS_exit = NUMBER(60, 93, 1),
  SYS_wait4 = NUMBER(61, 260, 114),
  SYS_prctl = NUMBER(157, 167, 172),
  SYS_futex = NUMBER(202, 98, 240),
  SYS_sched_setaffinity = NUMBER(203, 122, 241),
  SYS_getdents64 = NUMBER(217, 61, 217),
  SYS_clock_gettime = NUMBER(228, 113, 263),
  SYS_exit_group = NUMBER(231, 94, 248),
  SYS_openat = NUMBER(257, 56, 322),
  SYS_unlinkat = NUMBER(263, 35, 328),
  SYS_ppoll = NUMBER(271, 73, 336),
  SYS_dup3 = NUMBER(292, 24, 358),
  SYS_pipe2 = NUMBER(293, 59, 359),
};

enum { EINTR = 4, EISDIR = 21, SIGKILL = 9, SIGCHLD = 17 };
enum { AT_FDCWD = -100, O_CLOEXEC = 02000000, POLLRDHUP = 0x2000, PR_SET_PDEATHSIG = 1, CLOCK_MONOTONIC = 1 };
enum { PROT_READ = 1, PROT_WRITE = 2, PROT_EXEC = 4, MAP_PRIVATE = 2, MAP_ANONYMOUS = 0x20 };
enum { FUTEX_WAIT = 0, FUTEX_WAKE = 1 };
/* CLONE_VM, _FS, _FILES, _SIGHAND, _THREAD, _SYSVSEM, _PARENT_SETTID and _CHILD_CLEARTID */
enum { CLONE_A_THREAD = 0x100 | 0x200 | 0x400 | 0x800 | 0x10000 | 0x40000 | 0x100000 | 0x200000 };

typedef struct {
  long seconds, nanoseconds;
} timespec;

static long system_call(long number, long a, long b, long c, long d, long e, long f) {
#if defined __x86_64__
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
  return number;
#else
  register long n __asm__(NUMBER(, "x8", "r7")) = number, r0 __asm__(NUMBER(, "x0", "r0")) = a;
  register long r1 __asm__(NUMBER(, "x1", "r1")) = b, r2 __asm__(NUMBER(, "x2", "r2")) = c;
  register long r3 __asm__(NUMBER(, "x3", "r3")) = d, r4 __asm__(NUMBER(, "x4", "r4")) = e;
  register long r5 __asm__(NUMBER(, "x5", "r5")) = f;
  __asm__ volatile("svc 0" : "+r"(r0) : "r"(n), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
  return r0;
#endif
}

/* SYSTEM(close, file) returns the result, or the error's number negated. */
#define SYSTEM(name, ...) SYSTEM_PADDED(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SYSTEM_PADDED(number, a, b, c, d, e, f, ...) \
  system_call(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))

[[noreturn]] static void quit(int status) {
  for (;;) SYSTEM(exit_group, status);
}

/* Zeroed pages, or null. */
static void *allocate(size_t bytes) {
  unsigned long address = SYSTEM(mmap, 0, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return address > -4096ul ? nullptr : (void *)address;
}

enum { STACK_BYTES = 1 << 20 };

/* It lies at the top of its own stack. The kernel clears `id` when the thread has ended. */
typedef struct {
  alignas(16) void (*body)(void *);
  void *argument;
  int id;
} thread;

[[noreturn]] __attribute__((used)) static void thread_main(thread *self) {
  self->body(self->argument);
  for (;;) SYSTEM(exit, 0);
}

/* The child returns from the call on another stack, which C cannot express. */
__attribute__((naked)) static long clone_thread(long flags, thread *stack, int *id) {
#if defined __x86_64__
  __asm__("mov %rdx, %r10; mov $56, %eax; syscall; test %eax, %eax; jz 1f; ret; 1: mov %rsp, %rdi; call thread_main");
#elif defined __aarch64__
  __asm__("mov x4, x2; mov x8, 220; svc 0; cbz x0, 1f; ret; 1: mov x0, sp; bl thread_main");
#else
  __asm__("push {r4, r7}; mov r4, r2; mov r7, 120; svc 0; cmp r0, 0; beq 1f; pop {r4, r7}; bx lr\n"
          "1: mov r0, sp; bl thread_main");
#endif
}

static void free_thread(thread *ended) { SYSTEM(munmap, (char *)(ended + 1) - STACK_BYTES, STACK_BYTES); }

/* Null if the system refuses. */
static thread *start_thread(void (*body)(void *), void *argument) {
  char *stack = allocate(STACK_BYTES);
  if (!stack) return nullptr;
  thread *started = (thread *)(stack + STACK_BYTES) - 1;
  started->body = body;
  started->argument = argument;
  if (clone_thread(CLONE_A_THREAD, started, &started->id) > 0) return started;
  free_thread(started);
  return nullptr;
}

static void join_thread(thread *ending) {
  for (int id; (id = __atomic_load_n(&ending->id, __ATOMIC_ACQUIRE));) SYSTEM(futex, &ending->id, FUTEX_WAIT, id);
  free_thread(ending);
}
