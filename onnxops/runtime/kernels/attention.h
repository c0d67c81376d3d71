/* The one attention kernel. Each query sees a range of the keys, so a causal or windowed mask is never stored, and keys
   that no query of a task sees are skipped. Any other mask is part of the epilogue of the scores. The softmax is
   online: the keys go a chunk at a time, under a running maximum. WEIGHT names how keys and values are stored, and
   PAIRS allows long products in 16-bit integers. */
#pragma once
#include "attention_few.h"
#include "attention_pairs.h"

/* Many rows, as in a prompt: gemm.h's products, on packed copies of the keys and the values. */

INLINE weight *packed_keys(const Attend *a, i64 group) { return (weight *)a->workspace + group * packed_size(a); }
INLINE weight *packed_values(const Attend *a, i64 group) {
  return packed_keys(a, group) + in_panels(a->keys) * a->depth;
}

static void pack_task(const void *job, i64 index, void *scratch) {
  const Attend *a = job;
  const i64 chunks = CEIL_DIV(a->keys, CHUNK), group = index / chunks;
  const Run chunk = chunk_of(seen_by(a, bounds_of(a, group), 0, row_count(a) - 1), index % chunks);
  if (chunk.high <= chunk.low) return;
  const i64 low = chunk.low / NR * NR;
  const weight *k = AT(weight, a->k, group, 0), *v = AT(weight, a->v, group, 0) + chunk.low * a->v.row;
  for (i64 key = low; key < chunk.high; key += NR)
    pack_panel(k + key * a->k.row, a->k.column, a->k.row, a->depth, MIN(NR, chunk.high - key),
               packed_keys(a, group) + key * a->depth);
  for (i64 column = 0; column < a->width; column += NR) {
    weight *panel = packed_values(a, group) + column * a->keys;
    memset(panel + low * NR, 0, (chunk.low - low) * NR * sizeof(weight)); /* a weight of 0 would not hide a NaN */
    pack_panel(v + column * a->v.column, a->v.row, a->v.column, chunk.high - chunk.low, MIN(NR, a->width - column),
               panel + chunk.low * NR);
  }
}

static ManyJob cut_many(const Attend *a) {
  /* An epilogue of the weights needs them final, so it takes all the keys at once. */
  const i64 parts = a->weights.epilogue ? 1 : MAX(CEIL_DIV(a->keys, BLOCK_KEYS), 1), rows = row_count(a);
  ManyJob job = {a, .keys = in_panels(CEIL_DIV(a->keys, parts))};
  job.stride = (CEIL_DIV(job.keys, LINE_FLOATS) | 1) * LINE_FLOATS; /* odd, so that rows do not share cache sets */
  /* Few rows keep their scores in the first cache. With many keys, more rows share each read of them. */
  const i64 most = parts > 1 ? BLOCK_ROWS : MAX(MIN(BLOCK_ROWS / 2, 32768 / job.stride) / MR, 2) * MR;
  job.rows = CEIL_DIV(rows, CEIL_DIV(rows, most) * MR) * MR;
  job.blocks = CEIL_DIV(rows, job.rows);
  return job;
}

/* The last rows of a group see the most keys, and go first, so that the threads end together. */
static void many_task(const void *given, i64 index, void *scratch) {
  const ManyJob *job = given;
  const Attend *a = job->a;
  const i64 group = index / job->blocks, width = a->width, stride = job->stride;
  const i64 first = (job->blocks - 1 - index % job->blocks) * job->rows, rows = MIN(job->rows, row_count(a) - first);
  const RowBlock block = {group, first, rows};
  const Run bounds = bounds_of(a, group), seen = seen_by(a, bounds, first, first + rows - 1);
  const int paired = in_pairs(a);
  float *scores = scratch, *sums = scores + job->rows * stride, *next = sums + job->rows * width;
  float *q = next + job->rows * width, scales[BLOCK_ROWS];
  const float *queries[BLOCK_ROWS], *weights[BLOCK_ROWS];
  Total totals[BLOCK_ROWS];
  for (i64 i = 0; i < rows; i++) totals[i] = first_total(a, group, first + i);
  if (a->batch[3] == 1 && a->scale == 1 && !paired)
    point_at_rows(queries, AT(float, a->q, group, 0) + first * a->q.row, a->q.row, rows);
  else gather_queries(a, block, q), point_at_rows(queries, q, a->depth, rows);
  for (i64 i = 0; paired && i < job->rows; i++) scales[i] = i < rows ? round_by_norm(q + i * a->depth, a->depth) : 0;
  point_at_rows(weights, scores, stride, rows);
  if (seen.low == seen.high || paired) memset(sums, 0, job->rows * width * sizeof(float));
  for (i64 low = seen.low / NR * NR, high; low < seen.high && seen.low < seen.high; low = high) {
    high = MIN(low + job->keys - (paired ? low % job->keys : 0), seen.high);
    const Run chunk = {low, high};
    const i64 count = high - low, has_sums = low > seen.low;
    if (paired) score_pairs(job, block, chunk, q, scales, scores);
    else
      multiply(queries, rows, 1, a->depth, packed_keys(a, group) + low * a->depth, CEIL_DIV(count, LANES) * LANES,
               &(Output){scores, stride}, 0, 0);
    apply(a, &a->scores, block, scores, stride, chunk);
    for (i64 i = 0; i < rows; i++) {
      float factor = weigh(seen_by(a, bounds, first + i, first + i), chunk, scores + i * stride, totals + i);
      if (factor != 1 && has_sums) scale_row(sums + i * width, width, factor);
      if (a->weights.epilogue) scale_row(scores + i * stride, count, 1 / totals[i].sum), totals[i].sum = 1;
      if (paired) round_row(scores + i * stride, count, FULL_WEIGHT);
    }
    if (paired) {
      blend_pairs(job, block, chunk, scores, sums);
      continue;
    }
    apply(a, &a->weights, block, scores, stride, chunk);
    for (i64 column = 0; column < width; column += NR)
      multiply(weights, rows, 1, count, packed_values(a, group) + column * a->keys + low * NR, MIN(NR, width - column),
               &(Output){next, width, .residual = has_sums ? sums : 0, width}, 0, column);
    float *spare = sums;
    sums = next, next = spare;
  }
  write_results(a, block, sums, totals);
}

static void attend_all(const Attend *a, Team *team) {
  const i64 groups = group_count(a), rows = row_count(a), chunks = CEIL_DIV(a->keys, CHUNK);
  if (!groups || !rows || !a->width) return;
  if (rows > FEW || a->always_packs) {
    const ManyJob job = cut_many(a);
    if (in_pairs(a)) team->parallel(team, pair_task, &job, groups * CEIL_DIV(a->keys, job.keys));
    else team->parallel(team, pack_task, a, groups * chunks);
    return team->parallel(team, many_task, &job, groups * job.blocks);
  }
  team->parallel(team, few_task, a, groups * chunks);
  if (groups * chunks * rows * a->width > 1 << 14) team->parallel(team, merge_task, a, groups);
  else
    for (i64 group = 0; group < groups; group++) merge_task(a, group, team->scratch);
}
