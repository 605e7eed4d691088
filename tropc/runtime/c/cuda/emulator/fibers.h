/* Switching between stacks. swapcontext would make a system call each time. */

/* Saves the registers that a callee must keep, and the stack pointer in `from`. Then resumes the stack `to`. */
void tropc_switch_stack(void **from, void *to);

#define DEFINE_SWITCH(body) \
  __asm__(".text\n.p2align 4\n.globl tropc_switch_stack\n.hidden tropc_switch_stack\ntropc_switch_stack:\n" body)

#if defined __x86_64__
/* Six registers, the return address, and a gap that aligns the stack as a call would. */
enum { FRAME_WORDS = 8, RETURN_WORD = 6 };
DEFINE_SWITCH("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
              "mov %rsp, (%rdi); mov %rsi, %rsp\n"
              "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret\n");
#elif defined __aarch64__
enum { FRAME_WORDS = 20, RETURN_WORD = 11 };
#define EACH_PAIR(op)                                                                        \
  op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n"               \
  op " x25, x26, [sp, 48]\n" op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n"           \
  op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" op " d12, d13, [sp, 128]\n"           \
  op " d14, d15, [sp, 144]\n"
DEFINE_SWITCH("sub sp, sp, 160\n" EACH_PAIR("stp") "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n"
              EACH_PAIR("ldp") "add sp, sp, 160\nret\n");
#endif

/* A stack that starts in `entry`, which must not return. */
static void *new_stack(char *top, void (*entry)(void)) {
  void **frame = (void **)top - FRAME_WORDS;
  frame[RETURN_WORD] = (void *)entry;
  return frame;
}
