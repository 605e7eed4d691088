// Register-only add+max, in assembly so that no compiler can hoist the adds or spill a chain.
// Build with -DCHAINS=n and one of -DISA_avx512, -DISA_avx2, -DISA_sse2 and -DISA_neon. For integers, add
// -DBITS=16 or -DBITS=8.
//
// One round does `t = x + w; chain = max(chain, t)` on each of the registers 0 to CHAINS - 1.
// One temporary serves all chains on x86, whose cores rename registers.

#define TEXT(x) #x
#define EXPANDED_TEXT(x) TEXT(x)

// Repeats `body` with \r set to each register number below `count`.
#define EACH_REGISTER(count, body)                                                                  \
  ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
  ".if \\r < " EXPANDED_TEXT(count) "\n" body "\n.endif\n.endr\n"

#if BITS == 16
#define X86_ADD "paddw "
#define X86_MAX "pmaxsw "
#define LANES ".8h"
#elif BITS == 8
#define X86_ADD "paddb "
#define X86_MAX "pmaxub "  // SSE2 has no signed one
#define LANES ".16b"
#else
#define X86_ADD "addps "
#define X86_MAX "maxps "
#define LANES ".4s"
#endif

#define X86_CLOBBERS                                                                                \
  "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", \
      "xmm12", "xmm13", "xmm14", "xmm15"
#define X86_REPEAT "dec %0\njnz 1b\n"

#if defined(ISA_avx512) || defined(ISA_avx2)
#ifdef ISA_avx512
#define V "%%zmm"
#else
#define V "%%ymm"
#endif
#define FILL EACH_REGISTER(16, "vmovups (%1)," V "\\r")
#define ROUND EACH_REGISTER(CHAINS, "v" X86_ADD V "14," V "15," V "13\nv" X86_MAX V "13," V "\\r," V "\\r")
#define REPEAT X86_REPEAT "vzeroupper"
#define CLOBBERS X86_CLOBBERS

#elif defined(ISA_sse2)
// The two-operand add needs a copy, as it does in any real kernel.
#define FILL EACH_REGISTER(16, "movups (%1),%%xmm\\r")
#define ROUND EACH_REGISTER(CHAINS, "movaps %%xmm14,%%xmm13\n" X86_ADD "%%xmm15,%%xmm13\n" X86_MAX "%%xmm13,%%xmm\\r")
#define REPEAT X86_REPEAT
#define CLOBBERS X86_CLOBBERS

#elif defined(ISA_neon)
// In-order cores stall on a max right behind its add, so all adds go first, each to its own temporary.
#if CHAINS != 12
#error "the NEON round is written for 12 chains"
#endif
#define FILL EACH_REGISTER(26, "ldr q\\r,[%1]")
#ifdef BITS
#define NEON_ADD "add"
#define NEON_MAX "smax"
#else
#define NEON_ADD "fadd"
#define NEON_MAX "fmax"
#endif
#define MAX(chain, sum) NEON_MAX " v" #chain LANES ",v" #chain LANES ",v" #sum LANES "\n"
#define ROUND                                                                       \
  ".irp t,12,13,14,15,16,17,18,19,20,21,22,23\n"                                   \
  NEON_ADD " v\\t\\()" LANES ",v24" LANES ",v25" LANES "\n.endr\n"                 \
  MAX(0, 12) MAX(1, 13) MAX(2, 14) MAX(3, 15) MAX(4, 16) MAX(5, 17)                 \
  MAX(6, 18) MAX(7, 19) MAX(8, 20) MAX(9, 21) MAX(10, 22) MAX(11, 23)
#define REPEAT "subs %0,%0,1\nb.ne 1b"
#define CLOBBERS                                                                                   \
  "v0", "v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", \
      "v15", "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25"
#endif

static const float ones[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

// `rounds` must be positive.
void add_max(unsigned long long rounds) {
  __asm__ volatile(FILL ".p2align 6\n1:\n" ROUND REPEAT : "+r"(rounds) : "r"(ones) : "cc", "memory", CLOBBERS);
}
