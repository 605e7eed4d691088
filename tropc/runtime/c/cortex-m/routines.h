/* What a core with no FPU, or with 32-bit shifts and multiplies alone, does by a call.
 *
 * Floats are passed as their bits. Results are IEEE 754's, rounded to nearest, denormals included. Nothing here
 * calls another library, and only `fmul` and `lmul` hold a multiply. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(condition, 0)
#define SIGN 0x80000000u
#define INFINITE 0x7f800000u
#define NOT_A_NUMBER 0x7fc00000u

/* An unpacked number is `digits` * 2^(`exponent` - 157). It is normal if bit 30 is the highest that is set. */
typedef struct {
  uint32_t digits;
  int exponent;
} unpacked;

INLINE uint32_t size_of(uint32_t a) { return a & ~SIGN; }

INLINE int either_is_nan(uint32_t a, uint32_t b) { return size_of(a) > INFINITE || size_of(b) > INFINITE; }

INLINE unpacked unpack(uint32_t a) {
  int exponent = a << 1 >> 24;
  uint32_t fraction = a << 9 >> 2;
  return exponent ? (unpacked){fraction | 1u << 30, exponent} : (unpacked){fraction, 1};
}

/* `digits` is neither 0 nor above 31 bits. */
INLINE unpacked normal(unpacked a) {
#ifdef __ARM_FEATURE_CLZ
  int shift = __builtin_clz(a.digits) - 1;
  return (unpacked){a.digits << shift, a.exponent - shift};
#else
  for (; RARELY(!(a.digits >> 25)); a.digits <<= 6) a.exponent -= 6;
  for (; !(a.digits >> 30); a.digits <<= 1) a.exponent--;
  return a;
#endif
}

/* The last bit is set if any that is lost was, which is all that rounding needs to know of them. */
INLINE uint32_t shifted_right(uint32_t digits, unsigned shift) {
  if (shift > 31) return digits != 0;
  return digits >> shift | (digits >> shift << shift != digits);
}

/* `a` is normal. */
INLINE uint32_t round_and_pack(uint32_t sign, unpacked a) {
  if (RARELY((unsigned)a.exponent - 1 >= 254)) {
    if (a.exponent > 0) return sign | INFINITE;
    a = (unpacked){shifted_right(a.digits, 1 - a.exponent), 1};
  }
  /* The leading digit adds one to the exponent, and a carry out of the digits adds another. */
  return sign + ((uint32_t)(a.exponent - 1) << 23) + ((a.digits + 63 + (a.digits >> 7 & 1)) >> 7);
}

INLINE uint32_t pack(uint32_t sign, unpacked a) { return round_and_pack(sign, normal(a)); }

INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#if __ARM_ARCH_ISA_THUMB == 1
  uint32_t low = (a & 0xffff) * (b & 0xffff);
  uint32_t first = (a >> 16) * (b & 0xffff) + (low >> 16);
  uint32_t second = (a & 0xffff) * (b >> 16) + (first & 0xffff);
  return (uint64_t)((a >> 16) * (b >> 16) + (first >> 16) + (second >> 16)) << 32 | second << 16 | (low & 0xffff);
#else
  return (uint64_t)a * b;
#endif
}

INLINE uint32_t fadd(uint32_t a, uint32_t b) {
  if (a << 1 < b << 1) {
    uint32_t smaller = a;
    a = b;
    b = smaller;
  }
  int exponent = a << 1 >> 24, distance = exponent - (b << 1 >> 24);
  uint32_t x = (a << 8 | SIGN) >> 1, y = (b << 8 | SIGN) >> 1;
  if (RARELY(exponent == 255)) return a << 9 || (a ^ b) == SIGN ? NOT_A_NUMBER : a;
  if (RARELY(distance > 25)) return a;
  if (RARELY(distance == exponent)) { /* b is 0 or denormal, and has no leading digit */
    if (!exponent) return (a ^ b) & SIGN ? (a ^ b) == SIGN ? 0 : a - size_of(b) : a + size_of(b);
    y = b << 9 >> 1;
  }
  y = y >> distance | (y << 1 << (31 - distance) != 0);
  if ((a ^ b) & SIGN) return x == y ? 0 : pack(a & SIGN, (unpacked){x - y, exponent});
  x += y;
  if (x >> 31) return round_and_pack(a & SIGN, (unpacked){x >> 1 | (x & 1), exponent + 1});
  return round_and_pack(a & SIGN, (unpacked){x, exponent});
}

INLINE uint32_t fsub(uint32_t a, uint32_t b) { return fadd(a, b ^ SIGN); }

INLINE uint32_t fmul(uint32_t a, uint32_t b) {
  uint32_t sign = (a ^ b) & SIGN;
  unpacked x = {(a << 8 | SIGN) >> 1, a << 1 >> 24}, y = {(b << 8 | SIGN) >> 1, b << 1 >> 24};
  if (RARELY((unsigned)x.exponent - 1 >= 254 || (unsigned)y.exponent - 1 >= 254)) {
    int vanishes = !size_of(a) || !size_of(b);
    if (x.exponent == 255 || y.exponent == 255) return vanishes || either_is_nan(a, b) ? NOT_A_NUMBER : sign | INFINITE;
    if (vanishes) return sign;
    x = normal(unpack(a));
    y = normal(unpack(b));
  }
  uint64_t digits = wide_product(x.digits << 1, y.digits);
  return pack(sign, (unpacked){(uint32_t)(digits >> 32) | ((uint32_t)digits != 0), x.exponent + y.exponent - 126});
}

INLINE uint32_t fdiv(uint32_t a, uint32_t b) {
  uint32_t sign = (a ^ b) & SIGN, quotient = 0;
  int overflows = size_of(a) == INFINITE || !size_of(b), vanishes = size_of(b) == INFINITE || !size_of(a);
  if (either_is_nan(a, b) || (overflows && vanishes)) return NOT_A_NUMBER;
  if (overflows || vanishes) return overflows ? sign | INFINITE : sign;
  unpacked x = normal(unpack(a)), y = normal(unpack(b));
  for (uint32_t bit = 1u << 30; bit >= 1u << 4; bit >>= 1, x.digits <<= 1) {
    if (x.digits >= y.digits) {
      x.digits -= y.digits;
      quotient |= bit;
    }
  }
  return pack(sign, (unpacked){quotient | (x.digits != 0), x.exponent - y.exponent + 127});
}

INLINE uint32_t fsqrt(uint32_t a) {
  if (!size_of(a) || a == INFINITE) return a;
  if (a > INFINITE) return NOT_A_NUMBER;
  unpacked x = normal(unpack(a));
  int power = x.exponent - 127;
  uint32_t unread = x.digits << (power & 1), root = 0, remainder = 0;
  for (; root < 1u << 25; unread <<= 2) {
    uint32_t step = root << 2 | 1;
    remainder = remainder << 2 | unread >> 30;
    root <<= 1;
    if (remainder >= step) {
      remainder -= step;
      root |= 1;
    }
  }
  return pack(0, (unpacked){root << 5 | (remainder != 0), (power >> 1) + 127});
}

INLINE uint32_t with_sign(uint32_t sign, uint32_t whole) {
  int halved = whole >> 31;
  return whole ? pack(sign, (unpacked){shifted_right(whole, halved), 157 + halved}) : 0;
}

INLINE uint32_t ui2f(uint32_t a) { return with_sign(0, a); }
INLINE uint32_t i2f(uint32_t a) { return with_sign(a & SIGN, a & SIGN ? -a : a); }

/* Towards zero. The kernels clamp first, so the integer holds the result. */
INLINE uint32_t f2uiz(uint32_t a) {
  unsigned shift = 158 - (a << 1 >> 24);
  return shift > 31 ? 0 : (a << 8 | SIGN) >> shift;
}

INLINE uint32_t f2iz(uint32_t a) { return a & SIGN ? -f2uiz(a) : f2uiz(a); }

/* Integers in the order of the floats, with both zeros at 0. */
INLINE int32_t rank_of(uint32_t a) { return a & SIGN ? -(int32_t)size_of(a) : (int32_t)a; }

INLINE uint32_t fcmpun(uint32_t a, uint32_t b) { return either_is_nan(a, b); }
INLINE uint32_t fcmpeq(uint32_t a, uint32_t b) { return rank_of(a) == rank_of(b) && !either_is_nan(a, b); }
INLINE uint32_t fcmplt(uint32_t a, uint32_t b) { return rank_of(a) < rank_of(b) && !either_is_nan(a, b); }
INLINE uint32_t fcmple(uint32_t a, uint32_t b) { return rank_of(a) <= rank_of(b) && !either_is_nan(a, b); }
INLINE uint32_t fcmpgt(uint32_t a, uint32_t b) { return fcmplt(b, a); }
INLINE uint32_t fcmpge(uint32_t a, uint32_t b) { return fcmple(b, a); }

INLINE uint64_t joined(uint32_t high, uint32_t low) { return (uint64_t)high << 32 | low; }

INLINE uint64_t lmul(uint64_t a, uint64_t b) {
  return wide_product(a, b) + joined((uint32_t)(a >> 32) * (uint32_t)b + (uint32_t)a * (uint32_t)(b >> 32), 0);
}

INLINE uint64_t llsl(uint64_t a, uint32_t shift) {
  uint32_t high = a >> 32, low = a;
  if (shift > 31) return joined(low << (shift & 31), 0);
  return joined(high << shift | low >> 1 >> (31 - shift), low << shift);
}

INLINE uint64_t llsr(uint64_t a, uint32_t shift) {
  uint32_t high = a >> 32, low = a;
  if (shift > 31) return high >> (shift & 31);
  return joined(high >> shift, low >> shift | high << 1 << (31 - shift));
}

INLINE uint64_t lasr(uint64_t a, uint32_t shift) { return a >> 63 ? ~llsr(~a, shift) : llsr(a, shift); }

INLINE uint32_t clz(uint32_t a) { return a >> 31 ? 0 : a ? 1 - normal((unpacked){a, 0}).exponent : 32; }

/* Each makes one routine into a function that the kernels can call. */
#define UNARY(name, routine) \
  uint32_t name(uint32_t a) { return routine(a); }
#define BINARY(name, routine) \
  uint32_t name(uint32_t a, uint32_t b) { return routine(a, b); }
#define LONG_SHIFT(name, routine) \
  uint64_t name(uint64_t a, uint32_t shift) { return routine(a, shift); }
#define LONG_BINARY(name, routine) \
  uint64_t name(uint64_t a, uint64_t b) { return routine(a, b); }
