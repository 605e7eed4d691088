/* A reader's program around a C block of the docs. It declares what blocks take for granted, and its exit
 * status tells whether the scores are those that Python gets from the same bundle. */
$includes
#if __STDC_HOSTED__
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#endif
#include "net.h"

enum { BATCH = $batch, IN = NET_INPUT0_ELEMENTS, OUT = NET_OUTPUT0_ELEMENTS };
static const float sample[IN] = {$sample}, expected[OUT] = {$expected};
static float image[BATCH * IN], scores[BATCH * OUT];

static int are_right(const float *values) {
  for (int i = 0; i < BATCH * OUT; i++)
    if (!(__builtin_fabsf(values[i] - expected[i % OUT]) < 1e-4f)) return 0;
  return 1;
}

$definitions

#ifdef CUDA
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *);
int cuMemAlloc_v2(void **, size_t), cuStreamCreate(void **, unsigned);
#endif

int main(void) {
  size_t batch = BATCH;
  const void *inputs[] = {image};
  void *outputs[] = {scores};
  for (int i = 0; i < BATCH * IN; i++) image[i] = sample[i % IN];
#ifdef CUDA
  void *primary, *stream, *gpu_image, *gpu_outputs[1];
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&primary, 0) || cuCtxPushCurrent_v2(primary) ||
      cuStreamCreate(&stream, 0) || cuMemAlloc_v2(&gpu_image, sizeof image) ||
      cuMemAlloc_v2(gpu_outputs, sizeof scores))
    return 2;
  /* The stand-in's GPU memory can be reached from here. */
  const void *gpu_inputs[] = {memcpy(gpu_image, image, sizeof image)};
#endif

$statements

#ifdef CUDA
  if (!are_right(gpu_outputs[0])) return 3;
#endif
  return !are_right(scores);
}

#if __ARM_ARCH_PROFILE == 'M'
static void stop(int failed) { /* by semihosting, which gives QEMU its exit status */
  register unsigned operation __asm__("r0") = 0x18, reason __asm__("r1") = failed ? 0x20023 : 0x20026;
  __asm__ volatile("bkpt 0xab" : : "r"(operation), "r"(reason));
}

static void fault(void) { stop(1); }

static void reset(void) {
  *(volatile unsigned *)0xe000ed88 |= 15 << 20; /* turns the FPU on */
  __asm__ volatile("dsb\n isb" ::: "memory");
  stop(main());
}

__attribute__((section(".vectors"))) const void *const vectors[] = {(void *)0x20010000, reset, fault, fault};
#endif
