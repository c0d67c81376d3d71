/* Products of two run-time operands in 16-bit integers, at up to twice the rate of floats. A word holds two terms,
   which lie LANES apart. Rows and columns are scaled by their L2 norms, since the product of those bounds every sum. */
#pragma once
#include "dot.h"
#include "emit.h"
#include "gemm.h"

enum { FULL_SCALE = 32767 };
#define LARGEST_SUM 0x1.ep30f /* 2^31, less a margin for the rounding of the terms */

/* Their memory must last to the end of a tile. */
typedef struct {
  const i32 *words;
  i64 stride, count, terms;
  const float *scales;
} PairRows;
typedef struct {
  float scales[NR];
  ivec words[][NV];
} PairPanel;

INLINE i64 words_for(i64 terms) { return CEIL_DIV(terms, 2 * LANES) * LANES; }

INLINE ivec pair_of(vec low, vec high, vec factor) {
  return (ivec)(low * factor + ROUNDER) & 0xffff | (ivec)(high * factor + ROUNDER) << 16;
}

/* It is never 0, and it is NaN if a term was not finite. */
INLINE float norm_of(float squares) { return __builtin_sqrtf(squares + 0x1p-120f) + (squares - squares); }

/* In place. */
INLINE void round_row(float *x, i64 terms, float factor) {
  ivec *to = (ivec *)x;
  for (; terms >= 2 * LANES; terms -= 2 * LANES, x += 2 * LANES)
    *to++ = pair_of(load(x), load(x + LANES), splat(factor));
  if (!terms) return;
  const vec high = terms > LANES ? load_first(x + LANES, terms - LANES) : (vec){0};
  *to = pair_of(load_first(x, MIN(terms, LANES)), high, splat(factor));
}

/* Gives the row a norm of FULL_SCALE, and returns the scale that undoes that. */
INLINE float round_by_norm(float *x, i64 terms) {
  vec squares = {0};
  for (i64 at = 0; at < terms; at += LANES) {
    const vec part = load_first(x + at, MIN(terms - at, LANES));
    squares += part * part;
  }
  const float scale = norm_of(sum_of(squares)) * (1.0f / FULL_SCALE);
  round_row(x, terms, 1 / scale);
  return scale;
}

/* Gives each column of gemm.h's panel that `norm`. It writes zeros after the panel's terms. */
static void round_panel(weight *panel, i64 terms, float norm, PairPanel *to) {
  const i64 words = words_for(terms);
  memset(panel + terms * NR, 0, (2 * words - terms) * NR * sizeof(weight));
  vec squares[NV] = {0}, factors[NV];
  for (i64 k = 0; k < terms; k++)
    FOR_UNROLLED (int j = 0; j < NV; j++) {
      const vec part = load_weights(panel + k * NR + j * LANES);
      squares[j] += part * part;
    }
  EACH_SHORT(j, NR, to->scales[j] = norm_of(((float *)squares)[j]) * (1 / norm));
  FOR_UNROLLED (int j = 0; j < NV; j++) factors[j] = 1 / load(to->scales + j * LANES);
  for (i64 word = 0; word < words; word++) {
    const weight *low = panel + (word + word / LANES * LANES) * NR, *high = low + LANES * NR;
    FOR_UNROLLED (int j = 0; j < NV; j++)
      to->words[word][j] = pair_of(load_weights(low + j * LANES), load_weights(high + j * LANES), factors[j]);
  }
}

INLINE void pair_tiles(PairRows a, const PairPanel *b, i64 skipped, float *c, i64 stride, const int nv) {
  const int mr = MR;
  for (i64 row = 0; row < a.count; row += MR, c += MR * stride) {
    ivec acc[MR][NV] = {0};
    const i32 *words = a.words + row * a.stride, *end = words + words_for(a.terms);
    FOR_ROLLED (const ivec(*w)[NV] = b->words + skipped / 2; words < end; words += UNROLLED, w += UNROLLED)
      FOR_UNROLLED (int k = 0; k < UNROLLED; k++)
        EACH_SUM (i, j) {
          acc[i][j] = pair_step(acc[i][j], (ivec){0} + words[i * a.stride + k], w[k][j]);
          KEEP(acc[i][j]);
        }
    vec scales[NV];
    FOR_UNROLLED (int j = 0; j < nv; j++) scales[j] = load(b->scales + j * LANES);
    if (a.scales)
      EACH_SUM (i, j)
        ((vec *)(c + i * stride))[j] = __builtin_convertvector(acc[i][j], vec) * scales[j] * a.scales[row + i];
    else
      EACH_SUM (i, j) ((vec *)(c + i * stride))[j] += __builtin_convertvector(acc[i][j], vec) * scales[j];
  }
}

/* Rows times a panel, without its first `skipped` terms. Rows with no scales add to `c`. It writes whole tiles. */
static void multiply_pairs(PairRows a, const PairPanel *b, i64 skipped, i64 columns, float *c, i64 stride) {
  FOR_UNROLLED (int nv = 1; nv <= NV; nv++)
    if (nv == CEIL_DIV(MIN(columns, NR), LANES)) pair_tiles(a, b, skipped, c, stride, nv);
}
