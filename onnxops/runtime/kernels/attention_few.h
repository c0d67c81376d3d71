/* Attention for few rows, as when a decoder generates a token. That is bound by memory, so each key and value is read
   once, in place. */
#pragma once
#include "attention_rows.h"

#ifdef WEIGHT
#define CONVERTER(way, kind) PASTE(way, kind)
#define from_weight CONVERTER(from_, WEIGHT)
#define to_weight CONVERTER(to_, WEIGHT)
#else
#define from_weight
#define to_weight
#endif

INLINE vec paired(vec a, vec b, const int width) {
  ivec odd;
  FOR_UNROLLED (int i = 0; i < LANES; i++) odd[i] = i & width ? -1 : 0;
  return choose(odd, b, a) + swapped(choose(odd, a, b), width);
}

/* The sum of each of four vectors, in the first four lanes. */
INLINE vec four_sums(const vec *v) {
  vec sums = paired(paired(v[0], v[1], 1), paired(v[2], v[3], 1), 2);
  FOR_UNROLLED (int width = 4; width < LANES; width *= 2) sums += swapped(sums, width);
  return sums;
}

/* What is read next: the values while keys are scored, and then the next task's keys. It is cut into RUNS parts that
   are prefetched side by side, since a core draws more from memory that way. */
typedef struct {
  const char *at;
  i64 apart;
} Upcoming;

INLINE Upcoming upcoming(const weight *rows, i64 count, i64 stride) {
  return (Upcoming){(const char *)rows, CEIL_DIV(count * stride * sizeof(weight), RUNS * CACHE_LINE) * CACHE_LINE};
}

INLINE void fetch(Upcoming *next, i64 bytes) {
  FOR_ROLLED (; bytes > 0; bytes -= RUNS * CACHE_LINE, next->at += CACHE_LINE)
    FOR_UNROLLED (int run = 0; run < RUNS; run++) __builtin_prefetch(next->at + run * next->apart);
}

/* Scores for `count` keys. Up to three more are written. */
INLINE void score_rows(const float *q, const weight *k, i64 stride, i64 depth, i64 count, float *scores, Upcoming *next,
                       const int mr) {
  const int nv = 4;
  for (i64 key = 0, whole = depth / LANES * LANES; key < count; key += 4) {
    const weight *rows[4];
    FOR_UNROLLED (int j = 0; j < 4; j++) rows[j] = k + MIN(key + j, count - 1) * stride;
    if (next) fetch(next, 4 * depth * sizeof(weight));
    vec sums[AT_ONCE][4] = {0};
    FOR_ROLLED (i64 at = 0; at < whole; at += LANES)
      FOR_UNROLLED (int j = 0; j < 4; j++) {
        vec part = load_weights(rows[j] + at);
        FOR_UNROLLED (int i = 0; i < mr; i++) sums[i][j] += load(q + i * depth + at) * part;
      }
    FOR_UNROLLED (int i = 0; i < mr; i++) {
      vec four = four_sums(sums[i]);
      memcpy(scores + i * CHUNK + key, &four, 4 * sizeof(float));
    }
    FOR_SCALARS (i64 at = whole; at < depth; at++)
      EACH_SUM (i, j) scores[i * CHUNK + key + j] += q[i * depth + at] * from_weight(rows[j][at]);
  }
}

INLINE void blend_columns(const float *weights, const weight *v, i64 stride, i64 count, float *sums, i64 width,
                          Upcoming *next, const int mr, const int nv) {
  vec acc[AT_ONCE][4];
  EACH_SUM (i, j) acc[i][j] = load(sums + i * width + j * LANES);
  FOR_ROLLED (i64 key = 0; key < count; key++, v += stride) {
    const int bytes = nv * LANES * sizeof(weight), every = CEIL_DIV(RUNS * CACHE_LINE, bytes);
    if (next && key % every == 0) fetch(next, bytes);
    FOR_UNROLLED (int j = 0; j < nv; j++) {
      vec part = load_weights(v + j * LANES);
      FOR_UNROLLED (int i = 0; i < mr; i++) acc[i][j] += weights[i * CHUNK + key] * part;
    }
  }
  EACH_SUM (i, j) store(sums + i * width + j * LANES, acc[i][j]);
}

/* Adds `count` weighted values to each row of `sums`. */
INLINE void blend_rows(const float *weights, const weight *v, i64 stride, i64 count, float *sums, i64 width,
                       Upcoming *next, const int mr) {
  i64 at = 0;
  for (; at + 4 * LANES <= width; at += 4 * LANES)
    blend_columns(weights, v + at, stride, count, sums + at, width, next, mr, 4);
  for (; at + LANES <= width; at += LANES) blend_columns(weights, v + at, stride, count, sums + at, width, next, mr, 1);
  FOR_SCALARS (; at < width; at++)
    FOR_SCALARS (i64 key = 0; key < count; key++)
      FOR_UNROLLED (int i = 0; i < mr; i++)
        sums[i * width + at] += weights[i * CHUNK + key] * from_weight(v[key * stride + at]);
}

/* Calls `function` for all the rows, with `mr` a constant. */
#define EACH_FEW(rows, function, ...) \
  for (i64 row = 0, taken; row < rows; row += taken) { \
    taken = rows - row >= AT_ONCE ? AT_ONCE : rows - row >= 3 ? 3 : rows - row; \
    if (taken == AT_ONCE) function(__VA_ARGS__, AT_ONCE); \
    else if (taken == 3) function(__VA_ARGS__, 3); \
    else if (taken == 2) function(__VA_ARGS__, 2); \
    else function(__VA_ARGS__, 1); \
  }

/* Keys and values are taken so many at a time, which stay in the first cache for the other rows and columns. */
INLINE i64 keys_at_once(i64 size) { return MAX(1024 / MAX(size, 1), 4) / 4 * 4; }

/* A chunk's results: a `Total` for each row, and then their sums. */
INLINE float *results_of(const Attend *a, i64 group, i64 chunk) {
  return (float *)a->workspace + (group * CEIL_DIV(a->keys, CHUNK) + chunk) * row_count(a) * (2 + a->width);
}

static void few_task(const void *job, i64 index, void *scratch) {
  const Attend *a = job;
  const i64 chunks = CEIL_DIV(a->keys, CHUNK), group = index / chunks, rows = row_count(a), depth = a->depth;
  const RowBlock block = {group, 0, rows};
  const Run bounds = bounds_of(a, group), seen = seen_by(a, bounds, 0, rows - 1),
            chunk = chunk_of(seen, index % chunks);
  const i64 count = chunk.high - chunk.low, width = a->width;
  if (count <= 0) return;
  float *scores = scratch, *q = scores + FEW * CHUNK, *sums = results_of(a, group, index % chunks) + 2 * rows;
  Total *totals = (Total *)sums - rows;
  const weight *k = AT(weight, a->k, group, 0) + chunk.low * a->k.row;
  const weight *v = AT(weight, a->v, group, 0) + chunk.low * a->v.row;
  gather_queries(a, block, q);
  Upcoming next = upcoming(v, count, a->v.row);
  for (i64 key = 0, step = keys_at_once(depth); key < count; key += step)
    EACH_FEW(rows, score_rows, q + row * depth, k + key * a->k.row, a->k.row, depth, MIN(step, count - key),
             scores + row * CHUNK + key, row ? 0 : &next);
  const int is_last = chunk.high == seen.high; /* then the next group is taken to see the same keys */
  const Run later = chunk_of(seen, is_last ? seen.low / CHUNK : index % chunks + 1);
  const weight *later_keys = AT(weight, a->k, MIN(group + is_last, group_count(a) - 1), 0) + later.low * a->k.row;
  next = upcoming(later_keys, later.high - later.low, a->k.row);
  apply(a, &a->scores, block, scores, CHUNK, chunk);
  for (i64 row = 0; row < rows; row++) {
    totals[row] = (Total){-INF, 0};
    weigh(seen_by(a, bounds, row, row), chunk, scores + row * CHUNK, totals + row);
  }
  memset(sums, 0, rows * width * sizeof(float));
  for (i64 key = 0, step = keys_at_once(width); key < count; key += step)
    EACH_FEW(rows, blend_rows, scores + row * CHUNK + key, v + key * a->v.row, a->v.row, MIN(step, count - key),
             sums + row * width, width, row ? 0 : &next);
}

static void merge_task(const void *job, i64 group, void *scratch) {
  const Attend *a = job;
  const i64 rows = row_count(a), width = a->width;
  const RowBlock block = {group, 0, rows};
  const Run seen = seen_by(a, bounds_of(a, group), 0, rows - 1);
  const i64 first = seen.low / CHUNK, end = seen.high > seen.low ? CEIL_DIV(seen.high, CHUNK) : first;
  if (end == first + 1 && !a->sinks.data)
    return write_results(a, block, results_of(a, group, first) + 2 * rows, (Total *)results_of(a, group, first));
  Total totals[FEW];
  float *sums = memset(scratch, 0, rows * width * sizeof(float));
  for (i64 row = 0; row < rows; row++, sums += width) {
    Total total = first_total(a, group, row);
    float peak = total.peak;
    for (i64 chunk = first; chunk < end; chunk++)
      peak = at_least(((Total *)results_of(a, group, chunk))[row].peak, peak);
    total.sum *= exp_f(total.peak - finite(peak));
    for (i64 chunk = first; chunk < end; chunk++) {
      const Total *own = (Total *)results_of(a, group, chunk) + row;
      const float factor = exp_f(own->peak - finite(peak)),
                  *part = results_of(a, group, chunk) + 2 * rows + row * width;
      total.sum += own->sum * factor;
      EACH_SHORT(i, width, sums[i] += part[i] * factor);
    }
    totals[row] = total;
  }
  write_results(a, block, scratch, totals);
}
