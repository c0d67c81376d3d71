#pragma once
#include "scalar.h"

/* e^x for x <= 0; what would be subnormal is 0. */
INLINE vec exp_below_zero(vec x) {
  vec shifted = x * 1.44269504f + ROUNDER, whole = shifted - ROUNDER;
  vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  vec p = 1 + r * (1 + r * (0.5f + r * (0.166665453f + r * (0.04166629f + r * (0.00836636536f + r * 0.0013946033f)))));
  return choose(x < -87, (vec){0}, p * (vec)(((ivec)shifted + 127) << 23));
}

/* One row; `y` may be `x`. A NaN or an infinite peak makes the sum NaN, and so the whole row. */
static void softmax_row(const float *x, float *y, i64 n, int log) {
  i64 whole = n / LANES * LANES;
  vec tail = splat(-INF), sums = {0};
  for (i64 i = whole; i < n; i++) tail[i - whole] = x[i];
  vec peaks = tail;
  for (i64 i = 0; i < whole; i += LANES) peaks = choose(load(x + i) > peaks, load(x + i), peaks);
  float peak = peak_of(peaks);
  for (i64 start = 0; start < whole; start += 256 * LANES) {  /* partial sums keep a long row from drifting */
    vec part = {0};
    for (i64 i = start; i < MIN(start + 256 * LANES, whole); i += LANES) {
      vec e = exp_below_zero(load(x + i) - peak);
      if (!log) store(y + i, e);
      part += e;
    }
    sums += part;
  }
  if (whole < n) sums += tail = exp_below_zero(tail - peak);
  float sum = sum_of(sums);
  if (log) {
    float shift = log_f(sum);
    VECTORIZE for (i64 i = 0; i < n; i++) y[i] = x[i] - peak - shift;
    return;
  }
  float scale = 1 / sum;
  for (i64 i = 0; i < whole; i += LANES) store(y + i, load(y + i) * scale);
  for (i64 i = whole; i < n; i++) y[i] = tail[i - whole] * scale;
}
