/* Attention in which each query sees a run of the keys. What lies outside the run is never read, and no mask is
   stored. The keys go a chunk at a time, under a running peak. WEIGHT names how keys and values are stored. */
#pragma once
#include "gemm.h"
#include "softmax.h"

/* Matrices whose columns are adjacent. The last batch axis counts the query heads that share their keys: a group. */
typedef struct {
  void *data;
  i64 batch[BATCH_RANK], row;
} Rows;

enum { KEEP_NAN, BLIND_IS_ZERO, NAN_IS_ZERO };
typedef struct {
  i64 batch[BATCH_RANK], queries, keys, depth, width;
  Rows q, k, v;
  Rows starts, ends; /* i64: where the first query stands among the keys, and how many keys count */
  Rows sinks;        /* float: the score of one more key, whose value is zero */
  i64 left, right;   /* how far a query sees each way; negative for no bound */
  i64 zeroed;        /* what a query with no key, or with a NaN among its scores, gives */
  double scale;
  Output scores, out; /* of the first, only the epilogue is used */
  void *room;         /* for the chunks' results if the rows are few, and else for packed keys and values */
} Attend;

enum {
  CHUNK = 256,             /* keys */
  FEW = 16,                /* rows of a group, up to which packing the keys would cost more than it saves */
  BLOCK_ROWS = 16 * MR,    /* of a task, when they are many */
  AT_ONCE = REGISTERS / 5, /* rows that share a read of four keys, or of four vectors of a value */
  AHEAD = 3072,            /* bytes that keys and values are prefetched by */
};

INLINE i64 offset_in(const i64 *strides, const Attend *a, i64 group, i64 head) {
  i64 outer = group / a->batch[2];
  return outer / a->batch[1] * strides[0] + outer % a->batch[1] * strides[1] + group % a->batch[2] * strides[2] +
         head * strides[3];
}
#define AT(type, rows, group, head) ((type *)(rows).data + offset_in((rows).batch, a, group, head))

/* A group's rows count its heads first, so that neighbours see nearly the same keys. */
INLINE i64 row_count(const Attend *a) { return a->queries * a->batch[3]; }
INLINE i64 group_count(const Attend *a) { return a->batch[0] * a->batch[1] * a->batch[2]; }

typedef struct {
  i64 low, high;
} Run;

static Run seen_by(const Attend *a, i64 group, i64 first_row, i64 last_row) {
  i64 start = a->starts.data ? *AT(i64, a->starts, group, 0) : 0;
  i64 end = a->ends.data ? MIN(*AT(i64, a->ends, group, 0), a->keys) : a->keys;
  start = MAX(MIN(start, 1ll << 61), -(1ll << 61));
  i64 low = a->left < 0 ? 0 : MAX(start + first_row / a->batch[3] - a->left, 0);
  return (Run){low, MAX(a->right < 0 ? end : MIN(end, start + last_row / a->batch[3] + a->right + 1), low)};
}

/* Of the scores so far: the largest, and the sum of their exponentials below it. */
typedef struct {
  float peak, sum;
} Total;

INLINE float finite(float peak) { return peak == -INF ? 0 : peak; }

static Total first_total(const Attend *a, i64 group, i64 row) {
  return a->sinks.data ? (Total){*AT(float, a->sinks, group, row % a->batch[3]), 1} : (Total){-INF, 0};
}

INLINE i64 epilogue_row(const Attend *a, i64 group, i64 row) {
  return (group * a->batch[3] + row % a->batch[3]) * a->queries + row / a->batch[3];
}

/* Turns one row's scores for the keys in `chunk` into weights. Returns the factor that earlier weights now need. */
static float weigh(const Attend *a, i64 group, i64 row, Run seen, Run chunk, float *scores, Total *total) {
  i64 size = chunk.high - chunk.low, low = MIN(MAX(seen.low - chunk.low, 0), size);
  i64 count = MAX(MIN(seen.high - chunk.low, size) - low, 0);
  if (low) memset(scores, 0, low * sizeof(float));
  if (low + count < size) memset(scores + low + count, 0, (size - low - count) * sizeof(float));
  if (!count) return 1;
  scores += low;
  if (a->scores.epilogue)
    a->scores.epilogue(a->scores.args, scores, 0, epilogue_row(a, group, row), 1, chunk.low + low, count);
  vec tail = load_tail(scores, count);
  float peak = at_least(peak_in(scores, count, tail), total->peak);
  float factor = peak == total->peak ? 1 : exp_f(total->peak - finite(peak));
  *total = (Total){peak, total->sum * factor + exponentials_below(scores, scores, count, tail, finite(peak))};
  return factor;
}

static void write_result(const Attend *a, i64 group, i64 row, const float *sums, Total total) {
  float *out = a->out.data + offset_in(a->out.batch, a, group, row % a->batch[3]) + row / a->batch[3] * a->out.stride;
  float factor = 1 / total.sum;
  if (a->zeroed && !total.sum || a->zeroed == NAN_IS_ZERO && factor != factor) memset(out, 0, a->width * sizeof(float));
  else EACH_SHORT(i, a->width, out[i] = sums[i] * factor);
  if (a->out.epilogue) a->out.epilogue(a->out.args, out, 0, epilogue_row(a, group, row), 1, 0, a->width);
}

static void gather_queries(const Attend *a, i64 group, i64 first, i64 rows, float *to) {
  const float scale = a->scale;
  for (i64 row = first; row < first + rows; row++, to += a->depth) {
    const float *q = AT(float, a->q, group, row % a->batch[3]) + row / a->batch[3] * a->q.row;
    EACH_SHORT(i, a->depth, to[i] = q[i] * scale);
  }
}

/* Few rows, as in a step of a decoder. It waits for memory, so it reads each key and value once, where they lie. */

#ifdef WEIGHT
#define CONVERTER(way, kind) PASTE(way, kind)
#define widened CONVERTER(from_, WEIGHT)
#define narrowed CONVERTER(to_, WEIGHT)
#else
#define widened
#define narrowed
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

INLINE void prefetch_row(const weight *row, i64 size) {
  FOR_ROLLED (i64 at = 0; at < size * sizeof(weight); at += CACHE_LINE) __builtin_prefetch((char *)row + AHEAD + at);
}

/* Scores for `count` keys. Up to three more are written. */
INLINE void score_rows(const float *q, const weight *k, i64 stride, i64 depth, i64 count, float *scores, const int mr) {
  const int nv = 4;
  for (i64 key = 0, whole = depth / LANES * LANES; key < count; key += 4) {
    const weight *rows[4];
    FOR_UNROLLED (int j = 0; j < 4; j++) prefetch_row(rows[j] = k + MIN(key + j, count - 1) * stride, depth);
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
      EACH_SUM (i, j) scores[i * CHUNK + key + j] += q[i * depth + at] * widened(rows[j][at]);
  }
}

INLINE void blend_columns(const float *weights, const weight *v, i64 stride, i64 count, float *sums, i64 width,
                          const int mr, const int nv) {
  vec acc[AT_ONCE][4];
  EACH_SUM (i, j) acc[i][j] = load(sums + i * width + j * LANES);
  FOR_ROLLED (i64 key = 0; key < count; key++, v += stride) {
    FOR_UNROLLED (int at = 0; at < nv * LANES * sizeof(weight); at += CACHE_LINE)
      __builtin_prefetch((char *)v + AHEAD + at);
    FOR_UNROLLED (int j = 0; j < nv; j++) {
      vec part = load_weights(v + j * LANES);
      FOR_UNROLLED (int i = 0; i < mr; i++) acc[i][j] += weights[i * CHUNK + key] * part;
    }
  }
  EACH_SUM (i, j) store(sums + i * width + j * LANES, acc[i][j]);
}

/* Adds `count` weighted values to each row of `sums`. */
INLINE void blend_rows(const float *weights, const weight *v, i64 stride, i64 count, float *sums, i64 width,
                       const int mr) {
  i64 at = 0;
  for (; at + 4 * LANES <= width; at += 4 * LANES)
    blend_columns(weights, v + at, stride, count, sums + at, width, mr, 4);
  for (; at + LANES <= width; at += LANES) blend_columns(weights, v + at, stride, count, sums + at, width, mr, 1);
  FOR_SCALARS (; at < width; at++)
    FOR_SCALARS (i64 key = 0; key < count; key++)
      FOR_UNROLLED (int i = 0; i < mr; i++)
        sums[i * width + at] += weights[i * CHUNK + key] * widened(v[key * stride + at]);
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
  return (float *)a->room + (group * CEIL_DIV(a->keys, CHUNK) + chunk) * row_count(a) * (2 + a->width);
}

INLINE Run chunk_of(Run seen, i64 chunk) {
  return (Run){MAX(seen.low, chunk * CHUNK), MIN(seen.high, (chunk + 1) * CHUNK)};
}

static void few_task(const void *job, i64 index, void *scratch) {
  const Attend *a = job;
  const i64 chunks = CEIL_DIV(a->keys, CHUNK), group = index / chunks, rows = row_count(a), depth = a->depth;
  const Run chunk = chunk_of(seen_by(a, group, 0, rows - 1), index % chunks);
  const i64 count = chunk.high - chunk.low, width = a->width;
  if (count <= 0) return;
  float *scores = scratch, *q = scores + FEW * CHUNK, *sums = results_of(a, group, index % chunks) + 2 * rows;
  Total *totals = (Total *)sums - rows;
  const weight *k = AT(weight, a->k, group, 0) + chunk.low * a->k.row;
  const weight *v = AT(weight, a->v, group, 0) + chunk.low * a->v.row;
  gather_queries(a, group, 0, rows, q);
  for (i64 key = 0, step = keys_at_once(depth); key < count; key += step)
    EACH_FEW(rows, score_rows, q + row * depth, k + key * a->k.row, a->k.row, depth, MIN(step, count - key),
             scores + row * CHUNK + key);
  for (i64 at = 0; at < AHEAD; at += CACHE_LINE) __builtin_prefetch((char *)v + at);
  for (i64 row = 0; row < rows; row++) {
    totals[row] = (Total){-INF, 0};
    weigh(a, group, row, seen_by(a, group, row, row), chunk, scores + row * CHUNK, totals + row);
  }
  memset(sums, 0, rows * width * sizeof(float));
  for (i64 key = 0, step = keys_at_once(width); key < count; key += step)
    EACH_FEW(rows, blend_rows, scores + row * CHUNK + key, v + key * a->v.row, a->v.row, MIN(step, count - key),
             sums + row * width, width);
}

static void merge_task(const void *job, i64 group, void *scratch) {
  const Attend *a = job;
  const i64 rows = row_count(a), width = a->width;
  const Run seen = seen_by(a, group, 0, rows - 1);
  const i64 first = seen.low / CHUNK, end = seen.high > seen.low ? CEIL_DIV(seen.high, CHUNK) : first;
  for (i64 row = 0; row < rows; row++) {
    Total total = first_total(a, group, row);
    float *sums = memset(scratch, 0, width * sizeof(float)), peak = total.peak;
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
    write_result(a, group, row, sums, total);
  }
}

/* Many rows, as in a prompt: gemm.h's products, on packed copies of the keys and the values. */

INLINE i64 in_panels(i64 size) { return CEIL_DIV(size, NR) * NR; }

INLINE weight *packed_keys(const Attend *a, i64 group) {
  return (weight *)a->room + group * (in_panels(a->keys) * a->depth + a->keys * in_panels(a->width));
}
INLINE weight *packed_values(const Attend *a, i64 group) {
  return packed_keys(a, group) + in_panels(a->keys) * a->depth;
}

static void pack_task(const void *job, i64 index, void *scratch) {
  const Attend *a = job;
  const i64 chunks = CEIL_DIV(a->keys, CHUNK), group = index / chunks;
  const Run chunk = chunk_of(seen_by(a, group, 0, row_count(a) - 1), index % chunks);
  if (chunk.high <= chunk.low) return;
  const weight *k = AT(weight, a->k, group, 0), *v = AT(weight, a->v, group, 0);
  weight *keys = packed_keys(a, group), *values = packed_values(a, group);
  for (i64 key = chunk.low / NR * NR; key < in_panels(chunk.high); key++) {
    weight *to = keys + key / NR * NR * a->depth + key % NR;
    int seen = chunk.low <= key && key < chunk.high;
    FOR_SCALARS (i64 i = 0; i < a->depth; i++) to[i * NR] = seen ? k[key * a->k.row + i] : 0;
    for (i64 column = 0; column < a->width && key < chunk.high; column += NR) {
      to = values + column * a->keys + key * NR;
      if (seen && column + NR <= a->width) memcpy(to, v + key * a->v.row + column, NR * sizeof(weight));
      else
        FOR_SCALARS (i64 i = 0; i < NR; i++) to[i] = seen && column + i < a->width ? v[key * a->v.row + column + i] : 0;
    }
  }
}

/* The last rows of a group see the most keys, and go first, so that the threads end together. */
static void many_task(const void *job, i64 index, void *scratch) {
  enum { STRIDE = CHUNK + LINE_FLOATS };
  const Attend *a = job;
  const i64 blocks = CEIL_DIV(row_count(a), BLOCK_ROWS), group = index / blocks, width = a->width;
  const i64 first = (blocks - 1 - index % blocks) * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, row_count(a) - first);
  float *scores = scratch, *sums = scores + rows * STRIDE, *next = sums + rows * width, *q = next + rows * width;
  const float *queries[BLOCK_ROWS], *weights[BLOCK_ROWS];
  Total totals[BLOCK_ROWS];
  Run runs[BLOCK_ROWS], seen = seen_by(a, group, first, first + rows - 1);
  for (i64 i = 0; i < rows; i++)
    totals[i] = first_total(a, group, first + i), runs[i] = seen_by(a, group, first + i, first + i);
  gather_queries(a, group, first, rows, q);
  point_at_rows(queries, q, a->depth, rows);
  point_at_rows(weights, scores, STRIDE, rows);
  memset(sums, 0, rows * width * sizeof(float));
  for (i64 low = seen.low / NR * NR; low < seen.high && seen.low < seen.high; low += CHUNK) {
    const Run chunk = {low, MIN(low + CHUNK, seen.high)};
    const i64 count = chunk.high - low;
    multiply(queries, rows, 1, a->depth, packed_keys(a, group) + low * a->depth, in_panels(count),
             &(Output){scores, STRIDE}, 0, 0);
    for (i64 i = 0; i < rows; i++) {
      float factor = weigh(a, group, first + i, runs[i], chunk, scores + i * STRIDE, totals + i);
      if (factor != 1) scale_row(sums + i * width, width, factor);
    }
    for (i64 column = 0; column < width; column += NR)
      multiply(weights, rows, 1, count, packed_values(a, group) + column * a->keys + low * NR, MIN(NR, width - column),
               &(Output){next, width, .residual = sums, width}, 0, column);
    float *spare = sums;
    sums = next, next = spare;
  }
  for (i64 i = 0; i < rows; i++) write_result(a, group, first + i, sums + i * width, totals[i]);
}

static void attend_all(const Attend *a, Team *team) {
  const i64 groups = group_count(a), rows = row_count(a), chunks = CEIL_DIV(a->keys, CHUNK);
  if (!groups || !rows || !a->width) return;
  team->parallel(team, rows > FEW ? pack_task : few_task, a, groups * chunks);
  if (rows > FEW) team->parallel(team, many_task, a, groups * CEIL_DIV(rows, BLOCK_ROWS));
  else if (groups * chunks * rows * a->width > 1 << 14) team->parallel(team, merge_task, a, groups);
  else
    for (i64 group = 0; group < groups; group++) merge_task(a, group, team->scratch);
}
