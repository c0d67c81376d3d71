/* Attention's two products in the 16-bit integers of pairs.h, if the unit sets PAIRS. Their panels fit where the floats
   would lie. Values are rounded in parts of `job->keys`. */
#pragma once
#include "attention_rows.h"
#include "pairs.h"

#ifndef PAIRS
#define PAIRS 0
#endif

enum {
  MIN_PAIRED_KEYS = 128, /* with fewer, rounding costs what it saves */
  FULL_WEIGHT = 16383,   /* what a weight of 1 is rounded to */
};

/* It counts queries, not rows, so that the batch has no say. */
INLINE int in_pairs(const Attend *a) {
  return PAIRS && a->queries > FEW && a->keys >= MIN_PAIRED_KEYS && a->depth >= 2 * LANES && a->width % LANES == 0 &&
         !a->weights.epilogue;
}

INLINE PairPanel *paired_keys(const Attend *a, i64 group, i64 key) {
  return (PairPanel *)((float *)a->workspace + group * packed_size(a) + key * a->depth);
}
INLINE PairPanel *paired_values(const ManyJob *job, i64 group, i64 part, i64 column) {
  float *values = (float *)paired_keys(job->a, group, in_panels(job->a->keys));
  return (PairPanel *)(values + column * job->a->keys + part * (1 + job->keys / 2) * NR);
}

static void pair_task(const void *given, i64 index, void *scratch) {
  const ManyJob *job = given;
  const Attend *a = job->a;
  const i64 parts = CEIL_DIV(a->keys, job->keys), group = index / parts, first = index % parts * job->keys;
  const Run seen = seen_by(a, bounds_of(a, group), 0, row_count(a) - 1);
  const i64 low = MAX(seen.low, first), high = MIN(seen.high, first + job->keys);
  if (high <= low) return;
  const weight *k = AT(weight, a->k, group, 0), *v = AT(weight, a->v, group, 0) + low * a->v.row;
  weight *panel = scratch;
  for (i64 key = low / NR * NR; key < high; key += NR) {
    pack_panel(k + key * a->k.row, a->k.column, a->k.row, a->depth, MIN(NR, high - key), panel);
    round_panel(panel, a->depth, FULL_SCALE, paired_keys(a, group, key));
  }
  memset(panel, 0, (low - first) * NR * sizeof(weight));
  for (i64 column = 0; column < a->width; column += NR) {
    PairPanel *to = paired_values(job, group, index % parts, column);
    pack_panel(v + column * a->v.column, a->v.row, a->v.column, high - low, MIN(NR, a->width - column),
               panel + (low - first) * NR);
    round_panel(panel, high - first, LARGEST_SUM / (FULL_WEIGHT * __builtin_sqrtf(job->keys)), to);
    scale_row(to->scales, NR, 1.0f / FULL_WEIGHT);
  }
}

INLINE void score_pairs(const ManyJob *job, RowBlock block, Run chunk, const float *q, const float *scales,
                        float *scores) {
  const i64 depth = job->a->depth;
  for (i64 key = chunk.low; key < chunk.high; key += NR)
    multiply_pairs((PairRows){(const i32 *)q, depth, block.count, depth, scales}, paired_keys(job->a, block.group, key),
                   0, chunk.high - key, scores + key - chunk.low, job->stride);
}

/* Adds the weighted values to `sums`. */
INLINE void blend_pairs(const ManyJob *job, RowBlock block, Run chunk, const float *weights, float *sums) {
  const PairRows rows = {(const i32 *)weights, job->stride, block.count, chunk.high - chunk.low};
  for (i64 column = 0, width = job->a->width; column < width; column += NR)
    multiply_pairs(rows, paired_values(job, block.group, chunk.low / job->keys, column), chunk.low % job->keys,
                   width - column, sums + column, width);
}
