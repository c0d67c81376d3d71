/* Weights that are quantized in blocks along the depth, to BITS bits.

   Everything is in gemm.h's panels. A word holds the codes of one column for FIELDS terms, lowest bits first, and each
   block has a row of scales and, if ZERO names their type, one of zero points. Otherwise they are all MIDDLE. */
#pragma once
#include "streams.h"

#define FIELDS (32 / BITS)

#ifdef ZERO
#define WHOLE_ZEROS (sizeof(ZERO) == 1)
INLINE vec zero_points(const void *zeros, i64 at) {
  typedef ZERO stored __attribute__((vector_size(LANES * sizeof(ZERO)), aligned(1), may_alias));
  return __builtin_convertvector(*(const stored *)((const ZERO *)zeros + at), vec);
}
#else
#define WHOLE_ZEROS 1
INLINE vec zero_points(const void *zeros, i64 at) { return splat(MIDDLE); }
#endif

typedef struct {
  i64 m, n, k, blocks, block_size;
  const float *a;
  i64 a_stride;
  const i32 *words;
  const void *scales;
  const i64 *scale_format;
  const void *zeros;
  Output out;
  void *chunks; /* where rounded_blocks.c keeps the rounded rows */
} Blocked;

INLINE i64 panel_words(const Blocked *p) { return p->blocks * p->block_size / FIELDS * NR; }

/* Where each panel of a round starts, among the words and among the scales. */
typedef struct {
  const void *words[STREAMS];
  i64 blocks[STREAMS];
} Streams;

INLINE Streams streams_of(const Blocked *p, Round round) {
  Streams streams;
  FOR_UNROLLED (int s = 0; s < STREAMS; s++) {
    streams.words[s] = p->words + panel_of(round, s) * panel_words(p);
    streams.blocks[s] = panel_of(round, s) * p->blocks * NR;
  }
  return streams;
}

/* A row of words in each stream, some way beyond `word`. */
INLINE void prefetch_codes(const Streams *streams, i64 word) {
  prefetch_streams(streams->words, word * sizeof(i32) + STREAM_AHEAD / 2, NR * sizeof(i32));
}

enum { BLOCKS_AHEAD = 4 };
INLINE void prefetch_block(const Blocked *p, i64 format, i64 at) {
  FOR_UNROLLED (int j = 0; j < NR; j += LINE_FLOATS)
    __builtin_prefetch(p->scales + (at + BLOCKS_AHEAD * NR + j) * size_in(format));
#ifdef ZERO
  __builtin_prefetch((const ZERO *)p->zeros + at + BLOCKS_AHEAD * NR);
#endif
}
