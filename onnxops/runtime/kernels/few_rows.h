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

/* Adds the terms from `k` to `end` of `panels` panels to `mr` rows of sums. Returns where prefetching got to. */
INLINE i64 add_terms(const real *const *a, const void *const *b, i64 k, i64 end, vec (*sums)[STREAMS][NV], i64 s,
                     i64 ahead, i64 step, const int mr, const int panels, const int format) {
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
  FOR_ROLLED (; k + together <= end; k += together, ahead += step) {
    prefetch_streams(b, ahead, NR * size_in(format));
    FOR_UNROLLED (int term = 0; term < together; term++) FEW_TERM(k + term);
  }
  FOR_ROLLED (; together > 1 && k < end; k++) FEW_TERM(k);
  EACH_SUM (i, j) sums[i][s + j / NV][j % NV] = acc[i][j];
  return ahead;
}

/* Tiles of `mr` rows cover the product. A row that is missing repeats the last. */
INLINE void float_round(const FewRows *p, Round round, RoundSums sums, const int mr, const int format) {
  const int panels = mr == 1 ? 4 : mr == 2 ? 2 : 1;
  const i64 term = NR * size_in(format), depth = p->k;
  const i64 tiles = mr > MR / 2 ? CEIL_DIV(p->m, mr) : 1, step = CEIL_DIV(term, tiles), block = depth_step(depth);
  const i64 turn = panels == STREAMS ? block : TURN_TERMS, lead = panels == STREAMS ? 0 : turn * term;
  const real *a[FEW_ROWS];
  const void *b[STREAMS];
  for (i64 i = 0; i < tiles * mr; i++) a[i] = p->a + MIN(i, p->m - 1) * p->a_stride;
  for (i64 s = 0; s < STREAMS; s++) b[s] = p->b + panel_of(round, s) * depth * term;
  RoundSums later;
  for (i64 start = 0; start < MAX(depth, 1); start += block) {
    vec(*part)[STREAMS][NV] = start ? later : sums;
    memset(part, 0, tiles * mr * sizeof(*part));
    for (i64 k = start, end = MIN(start + block, depth); k < end; k += turn) {
      i64 ahead = k * term + lead;
      FOR_ROLLED (i64 s = 0; s < (panels == STREAMS ? 1 : round.live); s += panels)
        FOR_ROLLED (i64 row = 0; row < tiles * mr; row += mr)
          ahead = add_terms(a + row, b, k, MIN(k + turn, end), part + row, s, ahead, step, mr, panels, format);
      /* With a panel missing, the turn had too few terms to prefetch all of the next. */
      FOR_ROLLED (; round.live < STREAMS && ahead < MIN(k + turn, end) * term + lead; ahead += CACHE_LINE)
        FOR_ROLLED (i64 s = 0; s < round.live; s++) __builtin_prefetch(b[s] + ahead + STREAM_AHEAD);
    }
    for (i64 i = 0; start && i < p->m * STREAMS * NV; i++) ((vec *)sums)[i] += ((vec *)later)[i];
  }
}

#define FLOAT_ROUND(name, mr, format) \
  static void name##_##mr(const void *p, Round round, RoundSums sums) { float_round(p, round, sums, mr, format); }

/* Defines `name`, the rounds for each height of a tile. */
#define FLOAT_ROUNDS(name, format) \
  FLOAT_ROUND(name, 1, format) \
  FLOAT_ROUND(name, 2, format) \
  FLOAT_ROUND(name, 3, format) \
  FLOAT_ROUND(name, 4, format) \
  FLOAT_ROUND(name, 5, format) \
  FLOAT_ROUND(name, 6, format) \
  static MultiplyRound *const name[MR] = {name##_1, name##_2, name##_3, name##_4, name##_5, name##_6}

INLINE i64 tile_height(i64 m) { return m > MR ? CEIL_DIV(m, tile_count(m)) : m; }
