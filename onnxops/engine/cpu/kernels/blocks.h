/* Weights that are quantized in blocks along the depth, to BITS bits.

   Everything is in gemm.h's panels. A word holds the codes of one column for FIELDS terms, lowest bits first, and each
   block has a row of scales and, if ZERO names their type, one of zero points. */
#pragma once
#include "gemm.h"

#define FIELDS (32 / BITS)
#define WORDS_AHEAD 512 /* how far ahead the codes are prefetched: 2 KB */
#define BLOCKS_AHEAD 16 /* and the scales */

#ifdef ZERO
#define WHOLE_ZEROS (sizeof(ZERO) == 1)
INLINE vec zero_points(const void *zeros, i64 at) {
  typedef ZERO stored __attribute__((vector_size(LANES * sizeof(ZERO)), aligned(1), may_alias));
  return __builtin_convertvector(*(const stored *)((const ZERO *)zeros + at), vec);
}
#else
#define WHOLE_ZEROS 1
INLINE vec zero_points(const void *zeros, i64 at) { return splat(1 << (BITS - 1)); }
#endif

typedef struct {
  i64 m, n, k, blocks, block_size;
  const float *a;
  i64 a_stride;
  const i32 *words;
  const float *scales;
  const void *zeros;
  Output out;
} Blocked;
