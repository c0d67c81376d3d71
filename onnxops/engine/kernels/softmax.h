#pragma once
#include "scalar.h"

/* e^x for x <= 0; what would be subnormal is 0. */
INLINE vec exp_below_zero(vec x) {
  vec shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
  vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  vec p = 1 + r * (1 + r * (0.5f + r * (0.166665453f + r * (0.04166629f + r * (0.00836636536f + r * 0.0013946033f)))));
  return choose(x < -87, (vec){0}, p * (vec)(((ivec)shifted + 127) << 23));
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

#define RUN (256 * LANES)  /* partial sums of this many keep a long row from drifting */

/* `y` may be `x`. A NaN or an infinite peak makes the sum NaN, and so the whole row. */
INLINE void softmax_row(const float *x, float *y, i64 n) {
  i64 whole = n / LANES * LANES;
  vec tail = load_tail(x, n), sums = {0};
  float peak = peak_in(x, n, tail);
  if (whole < n) sums = tail = exp_below_zero(tail - peak);
  for (i64 start = 0; start < whole; start += RUN) {
    vec part = {0};
    for (i64 i = start; i < MIN(start + RUN, whole); i += LANES) {
      vec e = exp_below_zero(load(x + i) - peak);
      store(y + i, e);
      part += e;
    }
    sums += part;
  }
  float scale = 1 / sum_of(sums);
  for (i64 i = 0; i < whole; i += LANES) store(y + i, load(y + i) * scale);
  for (i64 i = whole; i < n; i++) y[i] = tail[i - whole] * scale;
}

/* The peak's own 1 is kept out of the sum, where it would round a small rest away. */
INLINE void log_softmax_row(const float *x, float *y, i64 n) {
  vec tail = load_tail(x, n);
  float peak = peak_in(x, n, tail);
  double rest = -1;
  for (i64 start = 0; start < n; start += RUN) {
    vec part = {0}, peaks = {0};
    for (i64 i = start; i < MIN(start + RUN, n); i += LANES) {
      vec gap = (i + LANES <= n ? load(x + i) : tail) - peak;
      part += choose(gap == 0, (vec){0}, exp_below_zero(gap));
      peaks += choose(gap == 0, splat(1), (vec){0});
    }
    rest = rest + sum_of(peaks) + sum_of(part);
  }
  float shift = __builtin_log1p(rest);
  VECTORIZE for (i64 i = 0; i < n; i++) y[i] = x[i] - peak - shift;
}
