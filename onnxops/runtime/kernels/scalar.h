/* Functions of one float with no branches, so that loops over them become vector code. The polynomials are minimax
   fits; results are within a few units in the last place, and NaN goes through. */
#pragma once
#include "kernel.h"

#define ROUNDER 12582912.0f /* adding it leaves a small float's nearest integer in the low bits */

INLINE u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
INLINE float from_bits(u32 x) { return __builtin_bit_cast(float, x); }
INLINE float magnitude(float x) { return __builtin_fabsf(x); }
INLINE float at_least(float x, float low) { return x < low ? low : x; }
INLINE float at_most(float x, float high) { return x > high ? high : x; }
INLINE float relu(float x) { return at_least(x, 0); }

INLINE float from_bfloat(u16 x) { return from_bits((u32)x << 16); }
INLINE u16 to_bfloat(float x) { return x != x ? 0x7fc0 : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16; }

#if defined(__F16C__) || defined(__aarch64__)
INLINE float from_half(u16 x) { return __builtin_bit_cast(_Float16, x); }
INLINE u16 to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
#else
INLINE float from_half(u16 x) {
  u32 rest = (u32)(x & 0x7fff) << 13;
  return from_bits((rest >= 0x0f800000 ? rest | 0x7f800000 : bits_of(from_bits(rest) * 0x1p112f)) | (x & 0x8000u)
                                                                                                        << 16);
}
INLINE u16 to_half(float x) {
  u32 size = bits_of(magnitude(x)), normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  u32 rest = size > 0x7f800000    ? 0x7e00
             : size >= 0x47800000 ? 0x7c00
             : size < 0x38800000  ? bits_of(magnitude(x) + 0.5f) - 0x3f000000
                                  : normal;
  return rest | (bits_of(x) >> 16 & 0x8000);
}
#endif

/* e^x = 2^n (1 + the result). */
INLINE float exp_parts(float x, i32 *n) {
  float shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
  float r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  *n = bits_of(shifted) - bits_of(ROUNDER);
  float s = r * r;
  return r + s * ((0.5f + r * 0.166665453f) + s * ((0.04166629f + r * 0.00836636536f) + s * 0.0013946033f));
}

INLINE float two_to(i32 n) { return from_bits((u32)(n + 127) << 23); }

INLINE float exp_f(float x) {
  i32 n;
  float rest = exp_parts(at_most(at_least(x, -105), 89), &n);
  return (1 + rest) * two_to(n >> 1) * two_to(n - (n >> 1)); /* two steps reach infinity and the subnormals */
}

INLINE float expm1_f(float x) {
  i32 n;
  float rest = exp_parts(at_most(at_least(x, -80), 89), &n), half = two_to(n - 1); /* two_to(128) is infinite */
  return 2 * (half * rest + (half - 0.5f));
}

/* For x in [-126, 127]. */
INLINE float exp2_f(float x) {
  float shifted = x + (ROUNDER + 127), r = x - (shifted - (ROUNDER + 127));
  float s = r * r, high = (0.240221197f + r * 0.0555071329f) + s * (0.00967554168f + r * 0.00132764672f);
  return ((1 + r * 0.693146967f) + s * high) * from_bits(bits_of(shifted) << 23);
}

INLINE float sigmoid_f(float x) {
  i32 n;
  float rest = exp_parts(at_most(at_least(-x, -80), 88.7f), &n); /* n of 128 gives infinity, and so 0 */
  return 1 / (1 + (1 + rest) * two_to(n));
}

INLINE float tanh_f(float x) {
  float grown = expm1_f(2 * at_most(magnitude(x), 10));
  return __builtin_copysignf(grown / (grown + 2), x);
}

INLINE float log_f(float x) {
  u32 moved = bits_of(x < 0x1p-126f ? x * 0x1p23f : x) - 0x3f3504f3; /* the mantissa goes to [sqrt(1/2), sqrt(2)) */
  float n = ((i32)moved >> 23) - (x < 0x1p-126f ? 23 : 0), m = from_bits((moved & 0x7fffff) + 0x3f3504f3);
  float s = (m - 1) / (m + 1), z = s * s;
  float result = n * 0.693359375f +
                 (2 * s + (s * z * (0.666666854f + z * (0.399886686f + z * 0.295842985f)) - n * 2.12194440e-4f));
  return x == 0 ? -INF : x < 0 ? __builtin_nanf("") : x < INF ? result : x;
}

INLINE float softplus_f(float x) {
  float small = exp_f(-magnitude(x)), sum = 1 + small;
  return relu(x) + (log_f(sum) - (sum - 1 - small) / sum); /* the last term undoes the rounding of the sum */
}

INLINE float erf_f(float x) {
  float a = at_most(magnitude(x), 4), s = a * a;
  float near =
      a * (1.12837917f +
           s * (-0.376126271f +
                s * (0.112836002f +
                     s * (-0.0268544447f + s * (0.00518953541f + s * (-0.00080208416f + s * 7.88911979e-05f))))));
  float log2_rest =
      a *
      (-1.62791098f +
       a * (-0.918375551f +
            a * (-0.148705782f +
                 a * (0.0288085235f +
                      a * (-0.00147527858f + a * (-0.00102451581f + a * (0.000292362094f + a * -2.57653237e-05f)))))));
  return __builtin_copysignf(a < 1 ? near : 1 - exp2_f(log2_rest), x);
}

INLINE float gelu_f(float x) {
  float a = at_most(magnitude(x), 8);
  float s = a * a, low = (-0.999999791f + a * -1.1511152f) + s * (-0.459126953f + a * -0.0527434668f);
  float high =
      (0.00742310368f + a * -0.000412371271f) + s * (-7.30708691e-05f + a * (1.59803507e-05f + a * -9.33578211e-07f));
  float log2_tail = low + s * s * high; /* split in two, to shorten the chain of dependent operations */
  return 0.5f * x + 0.5f * magnitude(x) - a * exp2_f(log2_tail); /* relu(x), but NaN for -Inf, as -Inf * 0 is */
}

/* sin(x + shift pi). x / pi is found to 106 bits; a huge x is a multiple of 2^52, so it needs only (2^52 / pi) mod 2.
 */
INLINE float sine(float x, double shift) {
  int huge = magnitude(x) >= 0x1p76f;
  double wide = huge ? x * 0x1p-52f : x, high = huge ? 0x1.529fc2757d1f5p-1 : 0x1.45f306dc9c883p-2;
  double low = huge ? 0x1.a6ee06db14acdp-56 : -0x1.6b01ec5417056p-56, first = wide * high;
  double turns = (first - 2 * __builtin_rint(0.5 * first)) + (__builtin_fma(wide, high, -first) + wide * low) + shift;
  double whole = __builtin_rint(turns);
  float r = turns - whole, s = r * r;
  float result = r * (3.14159264f + s * (-5.16771009f + s * (2.55007766f + s * (-0.59829216f + s * 0.0776594075f))));
  return from_bits(bits_of(result) ^ (u32)(i32)(whole == whole ? whole : 0) << 31);
}

INLINE float sin_f(float x) { return sine(x, 0); }
INLINE float cos_f(float x) { return sine(x, 0.5); }

/* The same functions for doubles. Those of activations become vector code too; the C library has the rest. */
#define ROUNDER_D 0x1.8p52

/* Taylor's series, as far as it reaches the last bit. */
INLINE double exp_parts_d(double x, i64 *n) {
  double shifted = x * 0x1.71547652b82fep0 + ROUNDER_D, whole = shifted - ROUNDER_D;
  double r = x - whole * 0x1.62e42feep-1 - whole * 0x1.a39ef35793c76p-33, s = r * r;
  *n = __builtin_bit_cast(i64, shifted) - __builtin_bit_cast(i64, ROUNDER_D);
  double low = (1. / 2 + r * (1. / 6)) + s * (1. / 24 + r * (1. / 120));
  double middle = (1. / 720 + r * (1. / 5040)) + s * (1. / 40320 + r * (1. / 362880));
  double high = (1. / 3628800 + r * (1. / 39916800)) + s * (1. / 479001600 + r * (1. / 6227020800));
  return r + s * (low + s * s * (middle + s * s * high));
}

INLINE double two_to_d(i64 n) { return __builtin_bit_cast(double, (u64)(n + 1023) << 52); }
INLINE double within(double x, double low, double high) { return x < low ? low : x > high ? high : x; }

INLINE double exp_d(double x) {
  i64 n;
  double rest = exp_parts_d(within(x, -746, 710), &n);
  i64 half = ((u64)(n + 2048) >> 1) - 1024; /* AVX2 has no signed shift of 64 bits */
  return (1 + rest) * two_to_d(half) * two_to_d(n - half);
}

INLINE double expm1_d(double x) {
  i64 n;
  double rest = exp_parts_d(within(x, -700, 710), &n), half = two_to_d(n - 1);
  return 2 * (half * rest + (half - 0.5));
}

INLINE double tanh_d(double x) {
  double grown = expm1_d(2 * within(__builtin_fabs(x), 0, 20));
  return __builtin_copysign(grown / (grown + 2), x);
}

#define FROM_LIBM(name) \
  INLINE double name##_d(double x) { return __builtin_##name(x); }
FROM_LIBM(log);
FROM_LIBM(erf);
FROM_LIBM(sin);
FROM_LIBM(cos);
INLINE double sigmoid_d(double x) { return 1 / (1 + exp_d(-x)); }
INLINE double softplus_d(double x) { return (x < 0 ? 0 : x) + __builtin_log1p(exp_d(-__builtin_fabs(x))); }
INLINE double gelu_d(double x) { return x * __builtin_erfc(x * -0.7071067811865476) / 2; }

/* A remainder with the sign of the divisor. */
#define MODULO(a, b) (a % b && (a % b < 0) != (b < 0) ? a % b + b : a % b)
INLINE double modulo(double a, double b) {
  double rest = __builtin_fmod(a, b);
  return rest == 0 ? __builtin_copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

/* C leaves these undefined out of range. Here they wrap as numpy's casts do, and further out give the lowest value. */
INLINE i32 to_i32(double x) { return __builtin_fabs(x) < 0x1p31 ? (i32)x : (i32)(1u << 31); }
INLINE i64 to_i64(double x) { return __builtin_fabs(x) < 0x1p63 ? (i64)x : LOWEST; }
INLINE u64 to_u64(double x) { return x >= 0x1p63 & x < 0x1p64 ? (u64)x : to_i64(x); }

/* A float from which a half is rounded as it would be from x itself: what is cut off leaves the last bit set. */
INLINE float rounded_to_odd(double x) {
  float near = x;
  return near == x | x != x ? near : from_bits(bits_of(near) - (magnitude(near) > __builtin_fabs(x)) | 1);
}

/* An integer that orders floats: both zeros are equal, and NaN is above all. */
INLINE i64 rank_of(double x) {
  i64 size = __builtin_bit_cast(i64, __builtin_fabs(x));
  return x != x ? (i64)(~0ull >> 1) : x < 0 ? -size : size;
}

/* x / step, for a result that is to be rounded to an integer, and a step that the loop does not change. AVX-512 divides
   slowly, but a product by the reciprocal that is corrected once has the same bits.
   A power of two first brings the step near 1, so that only a result far from every tie can overflow or underflow. */
INLINE float steps_of(float x, float step) {
#ifdef __AVX512F__
  const float unit = from_bits((254u << 23) - MIN(bits_of(step) & 0x7f800000, 253u << 23));
  const float divisor = step * unit, inverse = 1 / divisor;
  const float scaled = x * unit, rough = scaled * inverse;
  const float exact = __builtin_fmaf(__builtin_fmaf(-rough, divisor, scaled), inverse, rough);
  return exact == exact ? exact : rough;
#else
  return x / step;
#endif
}

/* x rounded to even, plus `zero`, clamped; NaN gives `low`. The integers are all within 2^20. */
INLINE i32 quantized(float x, i32 zero, i32 low, i32 high) {
  const float least = low - zero, most = high - zero;
  return bits_of(at_most(x > least ? x : least, most) + ROUNDER) - (bits_of(ROUNDER) - zero);
}
