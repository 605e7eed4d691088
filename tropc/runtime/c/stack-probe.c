/* Windows grows a stack one page at a time, so a function with a larger frame first calls this, with the
 * frame's size in rax. MinGW's library has it, but Microsoft's does not. It changes no register. */
__attribute__((naked)) void ___chkstk_ms(void) {
  __asm__("push %rax\n push %rcx\n"
          "lea 24(%rsp), %rcx\n"
          "1: cmp $4096, %rax\n jb 2f\n"
          "sub $4096, %rcx\n sub $4096, %rax\n test %rax, (%rcx)\n jmp 1b\n"
          "2: sub %rax, %rcx\n test %rax, (%rcx)\n"
          "pop %rcx\n pop %rax\n ret");
}
