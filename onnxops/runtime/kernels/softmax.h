/* Softmax along one row, for norm.c and attention.h. */
#pragma once
#include "scalar.h"

#define LOG2_E 1.44269504f
enum { EXPONENT_BIAS = 127, MANTISSA_BITS = 23 }; /* of a float */

/* e^x in place, for up to four vectors with x <= 0; what would be subnormal is 0. It is 2^whole * 2^rest: the first is
   written into a float's exponent, and the second is a polynomial on [-0.5, 0.5]. Each step is taken for all the
   vectors before the next, so that their chains of arithmetic overlap. */
INLINE void exp_below_zero(vec *x, const int count) {
  static const float terms[] = {0.00967554168f, 0.0555071329f, 0.240221197f, 0.693146967f, 1};
  vec whole[4], p[4];
  FOR_UNROLLED (int v = 0; v < count; v++) {
    x[v] = larger(splat(-EXPONENT_BIAS), x[v] * LOG2_E);
    whole[v] = x[v] + (ROUNDER + EXPONENT_BIAS);
  }
  FOR_UNROLLED (int v = 0; v < count; v++) x[v] -= whole[v] - (ROUNDER + EXPONENT_BIAS), p[v] = splat(0.00132764672f);
  FOR_UNROLLED (int i = 0; i < 5; i++)
    FOR_UNROLLED (int v = 0; v < count; v++) p[v] = p[v] * x[v] + terms[i];
  FOR_UNROLLED (int v = 0; v < count; v++) x[v] = p[v] * (vec)((ivec)whole[v] << MANTISSA_BITS);
}

INLINE vec load_tail(const float *x, i64 n) {
  vec tail = splat(-INF);
  for (i64 i = 0; i < n % LANES; i++) tail[i] = x[n / LANES * LANES + i];
  return tail;
}

INLINE float peak_in(const float *x, i64 n, vec tail) {
  vec even = tail, odd = tail;
  i64 i = 0;
  for (; i + 2 * LANES <= n; i += 2 * LANES) even = larger(load(x + i), even), odd = larger(load(x + i + LANES), odd);
  return peak_of(larger(even, i + LANES <= n ? larger(load(x + i), odd) : odd));
}

#define PARTIAL_SUM (256 * LANES) /* summing this many terms at a time keeps a long row from drifting */

/* y = e^(x - peak), where `y` may be `x`. Returns their sum. */
INLINE float exponentials_below(const float *x, float *y, i64 n, vec tail, float peak) {
  vec sums = {0};
  i64 i = 0;
#define STEPS(count) \
  while (i + count * LANES <= n) { \
    vec part = {0}, e[count]; \
    for (i64 end = MIN(n, i + PARTIAL_SUM); i + count * LANES <= end; i += count * LANES) { \
      FOR_UNROLLED (int v = 0; v < count; v++) e[v] = load(x + i + v * LANES) - peak; \
      exp_below_zero(e, count); \
      FOR_UNROLLED (int v = 0; v < count; v++) store(y + i + v * LANES, e[v]), part += e[v]; \
    } \
    sums += part; \
  }
  STEPS(4);
  STEPS(1);
  if (i < n) {
    tail -= peak;
    exp_below_zero(&tail, 1);
    sums += tail;
    for (i64 j = 0; j < n - i; j++) y[i + j] = tail[j];
  }
  return sum_of(sums);
}

/* Softmax, but for the factor that it returns. A NaN or an infinite peak makes the factor NaN. */
INLINE float exponentials(const float *x, float *y, i64 n) {
  vec tail = load_tail(x, n);
  return 1 / exponentials_below(x, y, n, tail, peak_in(x, n, tail));
}

INLINE void scale_row(float *y, i64 n, float factor) { EACH_SHORT(i, n, y[i] *= factor); }

/* The peak's own 1 is kept out of the sum, where it would round a small rest away. */
INLINE void log_softmax_row(const float *x, float *y, i64 n) {
  vec tail = load_tail(x, n);
  float peak = peak_in(x, n, tail);
  double rest = -1;
  for (i64 start = 0; start < n; start += PARTIAL_SUM) {
    vec part = {0}, peaks = {0};
    for (i64 i = start; i < MIN(start + PARTIAL_SUM, n); i += LANES) {
      vec gap = (i + LANES <= n ? load(x + i) : tail) - peak, e = gap;
      exp_below_zero(&e, 1);
      part += choose(gap == 0, (vec){0}, e);
      peaks += choose(gap == 0, splat(1), (vec){0});
    }
    rest = rest + sum_of(peaks) + sum_of(part);
  }
  float shift = __builtin_log1p(rest);
  FOR_VECTORS (i64 i = 0; i < n; i++) y[i] = x[i] - peak - shift;
}
