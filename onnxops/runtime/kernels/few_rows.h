/* A few rows times packed floats, as the rounds of streams.h. The sums are those that gemm.h's tiles would make. */
#pragma once
#include "streams.h"

typedef struct {
  i64 m, k;
  const real *a;
  i64 a_stride;
  const void *b;
} FewRows;

/* Terms that are taken from one panel before the next has its turn. */
#define TURN_TERMS MAX(256 / NR, 8)
enum { ABREAST_TURN_BYTES = 1024 }; /* with more streams, each has less of the first cache */

/* Where prefetching has got to in each panel. With two cursors, the second is `apart` bytes further on. */
typedef struct {
  i64 at, step, apart;
} Ahead;

INLINE void prefetch_ahead(const void *const *b, Ahead ahead, const int bytes, const int cursors) {
  FOR_UNROLLED (int line = 0; line < bytes; line += CACHE_LINE)
    FOR_UNROLLED (int i = 0; i < cursors; i++) prefetch_streams(b, ahead.at + i * ahead.apart + line, CACHE_LINE);
}

/* Adds the terms from `k` to `end` of `panels` panels to `mr` rows of sums. */
INLINE void add_terms(const real *const *a, const void *const *b, i64 k, i64 end, vec (*sums)[STREAMS][NV], i64 s,
                      Ahead *ahead, const int mr, const int panels, const int format, const int cursors) {
  const int nv = panels * NV;
  vec acc[MR][STREAMS * NV];
  EACH_SUM (i, j) acc[i][j] = sums[i][s + j / NV][j % NV];
#define FEW_TERM(k) \
  { \
    vec w[STREAMS * NV]; \
    FOR_UNROLLED (int j = 0; j < nv; j++) w[j] = load_as(format, b[s + j / NV], (k) * NR + j % NV * LANES); \
    EACH_SUM (i, j) acc[i][j] += splat(a[i][k]) * w[j]; \
    EACH_SUM (i, j) PIN(acc[i][j]); \
  }
  const int together = STREAMS / panels; /* terms in which each stream moves on by one */
  FOR_ROLLED (; k + together <= end; k += together, ahead->at += ahead->step) {
    prefetch_ahead(b, *ahead, NR * size_in(format) / cursors, cursors);
    FOR_UNROLLED (int term = 0; term < together; term++) FEW_TERM(k + term);
  }
  FOR_ROLLED (; together > 1 && k < end; k++) FEW_TERM(k);
  EACH_SUM (i, j) sums[i][s + j / NV][j % NV] = acc[i][j];
}

/* Tiles of `mr` rows cover the product. A row that is missing repeats the last. With `abreast` 2, two blocks of the
   depth are read side by side, which doubles the streams. That changes no bit, as each block has its own sums. */
INLINE void float_round(const FewRows *p, Round round, RoundSums sums, const int mr, const int format,
                        const int abreast) {
  const int panels = mr == 1 ? 4 : mr == 2 ? 2 : 1;
  const i64 term = NR * size_in(format), depth = p->k, block = depth_step(depth);
  const i64 tiles = mr > MR / 2 && abreast == 1 ? CEIL_DIV(p->m, mr) : 1;
  const real *a[FEW_ROWS];
  const void *b[STREAMS];
  for (i64 i = 0; i < tiles * mr; i++) a[i] = p->a + MIN(i, p->m - 1) * p->a_stride;
  for (i64 s = 0; s < STREAMS; s++) b[s] = p->b + panel_of(round, s) * depth * term;
  RoundSums later[2];
  for (i64 start = 0; start < MAX(depth, 1); start += abreast * block) {
    const i64 blocks = start + block < depth ? abreast : 1, end = MIN(start + block, depth);
    const int has_turns = panels < STREAMS || abreast > 1;
    const i64 turn = abreast > 1 ? ABREAST_TURN_BYTES / term : has_turns ? TURN_TERMS : block;
    const i64 lead = has_turns * turn * term + (abreast > 1) * STREAM_AHEAD;
    Ahead ahead = {start * term + lead, CEIL_DIV(term, tiles * blocks), term / 2};
    if (blocks > 1) ahead.at = start * term - STREAM_AHEAD, ahead.apart = (block - turn / 2) * term;
#define SUMS_OF(i) (start + i ? later[i] : sums)
    FOR_ROLLED (i64 i = 0; i < blocks; i++) memset(SUMS_OF(i), 0, tiles * mr * sizeof(*sums));
    for (i64 k = start; k < end; k += turn) {
      /* It lags at the start of two blocks, and after a turn that had too few terms because a panel is missing. */
      FOR_ROLLED (; ahead.at < k * term + lead; ahead.at += CACHE_LINE) prefetch_ahead(b, ahead, CACHE_LINE, abreast);
      FOR_ROLLED (i64 i = 0; i < blocks; i++)
        FOR_ROLLED (i64 s = 0; s < (panels == STREAMS ? 1 : round.live); s += panels)
          FOR_ROLLED (i64 row = 0; row < tiles * mr; row += mr)
            add_terms(a + row, b, k + i * block, MIN(MIN(k + turn, end) + i * block, depth), SUMS_OF(i) + row, s,
                      &ahead, mr, panels, format, abreast);
    }
    FOR_ROLLED (i64 i = !start; i < blocks; i++)
      for (i64 at = 0; at < p->m * STREAMS * NV; at++) ((vec *)sums)[at] += ((vec *)later[i])[at];
  }
}

#define FLOAT_ROUND(name, mr, ...) \
  static void name##_##mr(const void *p, Round round, RoundSums sums) { float_round(p, round, sums, mr, __VA_ARGS__); }

/* Defines `name`, the rounds for each height of a tile. */
#define FLOAT_ROUNDS(name, format, abreast) \
  FLOAT_ROUND(name, 1, format, abreast) \
  FLOAT_ROUND(name, 2, format, abreast) \
  FLOAT_ROUND(name, 3, format, abreast) \
  FLOAT_ROUND(name, 4, format, abreast) \
  FLOAT_ROUND(name, 5, format, abreast) \
  FLOAT_ROUND(name, 6, format, abreast) \
  static MultiplyRound *const name[MR] = {name##_1, name##_2, name##_3, name##_4, name##_5, name##_6}

INLINE i64 tile_height(i64 m) { return m > MR ? CEIL_DIV(m, tile_count(m)) : m; }
