/* The most that one core can do: multiply-adds that never leave its registers, and reads that never hit its caches. */
#include "kernel.h"

#define CHAINS (REGISTERS * 3 / 4)  /* enough independent sums to hide the latency of each */
#define STREAMS 4
#define LINE 16  /* floats in a cache line */

/* Returns the operations done. `cell` holds a vector that the compiler cannot know, then the result. */
EXPORT i64 multiply_add(float *cell, i64 steps) {
  vec factor = load(cell), term = factor + 1.0f, sums[CHAINS];
  FOR_UNROLLED (int i = 0; i < CHAINS; i++) sums[i] = term + (float)i;
  for (i64 step = 0; step < steps; step++)
    FOR_UNROLLED (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + term;
  FOR_UNROLLED (int i = 0; i < CHAINS; i++) term += sums[i];
  store(cell + LANES, term);
  return steps * CHAINS * LANES * 2;
}

/* Returns the bytes read. `count` is a multiple of STREAMS * LINE. */
EXPORT i64 stream(float *data, i64 count) {
  vec sums[STREAMS] = {0};
  i64 part = count / STREAMS;
  for (i64 at = 0; at < part; at += LINE)
    FOR_UNROLLED (int s = 0; s < STREAMS; s++) {
      __builtin_prefetch(data + s * part + at + 16 * LINE);
      FOR_UNROLLED (int i = 0; i < LINE; i += LANES) sums[s] += load(data + s * part + at + i);
    }
  FOR_UNROLLED (int s = 1; s < STREAMS; s++) sums[0] += sums[s];
  store(data, sums[0]);
  return count * 4;
}
