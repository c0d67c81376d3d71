/* Stores sums that are still in registers, with the work that was fused after them. */
#pragma once
#include "kernel.h"

/* The first n floats of a vector, for 0 < n <= LANES. */
INLINE vec load_first(const real *p, i64 n) {
  if (n == LANES) return load(p);
  vec v = {0};
  FOR_UNROLLED (int i = 0; i < LANES; i++)
    if (i < n) v[i] = p[i];
  return v;
}

INLINE void store_first(real *p, vec v, i64 n) {
  if (n == LANES) return store(p, v);
  FOR_UNROLLED (int i = 0; i < LANES; i++)
    if (i < n) p[i] = v[i];
}

/* Applies the bias, the residual and the clamp to n columns of `live` rows that lie `step` apart, and stores them. */
INLINE void emit(const Output *out, vec *sums, const int rows, i64 live, i64 row, i64 step, i64 column, i64 n) {
  if (out->bias)
    FOR_UNROLLED (int i = 0; i < rows; i++) sums[i] += load_first(out->bias + column, n);
  if (out->residual)
    FOR_UNROLLED (int i = 0; i < rows; i++)
      if (i < live) sums[i] += load_first(out->residual + (row + i * step) * out->residual_stride + column, n);
  clamp(&out->clamp, sums, rows);
  real *y = out->data + row * out->stride + column;
  const i64 stride = step * out->stride;
  FOR_UNROLLED (int i = 0; i < rows; i++, y += stride) {
    if (i == live) return;
    store_first(y, sums[i], n);
  }
}
