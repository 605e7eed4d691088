/* Which build of the tropical kernels suits the CPU under the engine. Each is right on any. */

enum { TROPC_SIMD128, TROPC_SIMD128_ARM }; /* places among the target's instruction sets */

/* Only the JavaScript loader, which can time the builds, forces one. */
static int tropc_forced_set = -1;

/* The NaN that an x86 makes has its sign bit set, and an ARM's has not. Engines pass it on as it is. */
static inline int tropc_wasm_set(void) {
  if (tropc_forced_set >= 0) return tropc_forced_set;
  volatile float infinity = __builtin_inff();
  return __builtin_signbit(infinity - infinity) ? TROPC_SIMD128 : TROPC_SIMD128_ARM;
}
