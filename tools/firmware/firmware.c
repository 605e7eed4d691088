/* Firmware for QEMU's boards, which runs a bundle named `net` on the host's files, through semihosting.
 *
 * `in` holds the batch size and the inputs. `out` gets a `report`, then the outputs. */
#include "net.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CCR REGISTER(0xe000ed14)
#define CPACR REGISTER(0xe000ed88)
#define SYSTICK_CONTROL REGISTER(0xe000e010)
#define SYSTICK_RELOAD REGISTER(0xe000e014)
#define SYSTICK_VALUE REGISTER(0xe000e018)

enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, FOR_READING = 1, FOR_WRITING = 5 };
enum { SUCCESS = 0x20026, FAILURE = 0x20023 };
enum { TRAP_UNALIGNED = 8, MOST_TICKS = 0xffffff, WATCHED_WORDS = 4096, YARDSTICK_ROUNDS = 500000 };
#define UNTOUCHED 0xa5c3e187u

extern char free_memory[], stack_top[];

static uintptr_t ask_host(uintptr_t operation, const void *arguments) {
  register uintptr_t r0 __asm__("r0") = operation;
  register const void *r1 __asm__("r1") = arguments;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
  return r0;
}

static uintptr_t host(uintptr_t operation, uintptr_t a, uintptr_t b, uintptr_t c) {
  uintptr_t arguments[] = {a, b, c};
  return ask_host(operation, arguments);
}

static void fault(void) { ask_host(EXIT, (void *)FAILURE); }

static size_t bytes_of(const tropc_tensor_info *tensor, size_t batch) {
  return tensor->bytes * (tensor->batched ? batch : 1);
}

/* Aligned for its elements, and no further. */
static void *allocate(char **next, const tropc_tensor_info *tensor, size_t batch) {
  size_t element = tensor->elements ? tensor->bytes / tensor->elements : 0;
  char *start = *next + (-(uintptr_t)*next & 15) + element;
  *next = start + bytes_of(tensor, batch);
  return start;
}

static uint32_t ticks_since(uint32_t start) { return (start - SYSTICK_VALUE) & MOST_TICKS; }

__attribute__((noinline)) static void run(void) {
  struct {
    uint32_t status, stack_bytes, ticks, yardstick_ticks, yardstick_instructions;
  } report;
  void *inputs[NET_INPUT_COUNT + 1], *outputs[NET_OUTPUT_COUNT];
  size_t batch;
  char *arena = free_memory + 1, *next = arena + NET_ARENA_BYTES;
  tropc_tensor_info tensor;
  net_context context;

  uintptr_t file = host(OPEN, (uintptr_t)"in", FOR_READING, 2);
  host(READ, file, (uintptr_t)&batch, sizeof batch);
  for (size_t i = 0; net_describe_input(i, &tensor) == TROPC_OK; i++) {
    inputs[i] = allocate(&next, &tensor, batch);
    if (host(READ, file, (uintptr_t)inputs[i], bytes_of(&tensor, batch))) fault();
  }
  for (size_t i = 0; net_describe_output(i, &tensor) == TROPC_OK; i++) outputs[i] = allocate(&next, &tensor, batch);

  SYSTICK_RELOAD = MOST_TICKS;
  SYSTICK_CONTROL = 5; /* on, and driven by the core's clock */
  uint32_t start = SYSTICK_VALUE, rounds = YARDSTICK_ROUNDS;
  __asm__ volatile(".syntax unified\n1: subs %0, #1\n bne 1b" : "+l"(rounds) : : "cc");
  report.yardstick_ticks = ticks_since(start);
  report.yardstick_instructions = 2 * YARDSTICK_ROUNDS;

  volatile uint32_t *top, *word;
  __asm__ volatile("mov %0, sp" : "=r"(top));
  for (word = top; word > top - WATCHED_WORDS;) *--word = UNTOUCHED;
  report.status = net_init(&context, arena, NET_ARENA_BYTES, batch, 1);
  start = SYSTICK_VALUE;
  if (!report.status) report.status = net_invoke(&context, batch, (const void *const *)inputs, outputs);
  report.ticks = ticks_since(start);
  while (word < top && *word == UNTOUCHED) word++;
  report.stack_bytes = (top - word) * sizeof *word;

  file = host(OPEN, (uintptr_t)"out", FOR_WRITING, 3);
  host(WRITE, file, (uintptr_t)&report, sizeof report);
  for (size_t i = 0; net_describe_output(i, &tensor) == TROPC_OK; i++)
    host(WRITE, file, (uintptr_t)outputs[i], bytes_of(&tensor, batch));
}

void reset(void) {
#if __ARM_ARCH_ISA_THUMB > 1
  CCR |= TRAP_UNALIGNED;
#ifndef LEAVE_FPU_OFF
  CPACR |= 15 << 20;
  __asm__ volatile("dsb\n isb" ::: "memory");
#endif
#endif
  run();
  ask_host(EXIT, (void *)SUCCESS);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, reset, fault, fault};
