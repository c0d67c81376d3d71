/* Stores sums that are still in registers, with the work that was fused after them. */
#pragma once
#include "kernel.h"

/* The first n reals of a vector, for 0 < n <= LANES. Masked moves are quicker to run and to compile than n branches. */
#if defined(__AVX512F__) && VECTOR_BYTES == 64
#define FIRST(n) "Yk"((u16)((1 << (n) * sizeof(real) / 4) - 1))
#define LOAD_FIRST(v, p, n) __asm__("vmovups %1, %0%{%2%}%{z%}" : "=v"(v) : "m"(*(const vec *)p), FIRST(n))
#define STORE_FIRST(p, v, n) __asm__("vmovups %1, %0%{%2%}" : "+m"(*(vec *)p) : "v"(v), FIRST(n))
#elif defined(__AVX2__) && VECTOR_BYTES == 32
typedef i32 words __attribute__((vector_size(32)));
#define FIRST(n) "x"((words){0, 1, 2, 3, 4, 5, 6, 7} < (i32)((n) * sizeof(real) / 4))
#define LOAD_FIRST(v, p, n) __asm__("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const vec *)p), FIRST(n))
#endif /* AVX2's masked store is slow on AMD's cores */

INLINE vec load_first(const real *p, i64 n) {
  if (n == LANES) return load(p);
  vec v = {0};
#ifdef LOAD_FIRST
  LOAD_FIRST(v, p, n);
#else
  FOR_UNROLLED (int i = 0; i < LANES; i++)
    if (i < n) v[i] = p[i];
#endif
  return v;
}

INLINE void store_first(real *p, vec v, i64 n) {
  if (n == LANES) return store(p, v);
#ifdef STORE_FIRST
  STORE_FIRST(p, v, n);
#else
  FOR_UNROLLED (int i = 0; i < LANES; i++)
    if (i < n) p[i] = v[i];
#endif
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
