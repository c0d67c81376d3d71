/* The one attention kernel. Each query sees a range of the keys, so a causal or windowed mask is never stored, and keys
   that no query of a task sees are skipped. Any other mask is part of the epilogue of the scores. The softmax is
   online: the keys go a chunk at a time, under a running maximum. WEIGHT names how keys and values are stored, and
   PAIRS allows long products in 16-bit integers. */
#pragma once
#include "pairs.h"
#include "softmax.h"

#ifndef PAIRS
#define PAIRS 0
#endif

/* A batch of matrices. The last batch axis counts the query heads that share their keys: a group. */
typedef struct {
  void *data;
  i64 batch[BATCH_RANK], row, column; /* strides; `column` is 1, except in keys and values with `always_packs` */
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
  Output scores, weights; /* only their epilogues are used: before the softmax, and after it */
  Output out;
  i64 always_packs; /* few rows are treated like many, as strided columns and an epilogue of the weights need */
  void *workspace;  /* for the chunks' results if the rows are few, and else for packed keys and values */
} Attend;

enum {
  CHUNK = 256,             /* keys */
  FEW = 16,                /* rows of a group, up to which packing the keys would cost more than it saves */
  BLOCK_ROWS = 16 * MR,    /* of a task at most, when they are many */
  BLOCK_KEYS = 512,        /* and the keys that it takes at a time, at most */
  AT_ONCE = REGISTERS / 5, /* rows that share a read of four keys, or of four vectors of a value */
  RUNS = 4,                /* streams that keys and values are prefetched in */
};

INLINE i64 offset_in(const i64 *strides, const Attend *a, i64 group, i64 head) {
  i64 outer = group / a->batch[2];
  return outer / a->batch[1] * strides[0] + outer % a->batch[1] * strides[1] + group % a->batch[2] * strides[2] +
         head * strides[3];
}
#define AT(type, rows, group, head) ((type *)(rows).data + offset_in((rows).batch, a, group, head))

/* A group has a row for each query and head. Heads vary fastest, so that adjacent rows see nearly the same keys. */
INLINE i64 row_count(const Attend *a) { return a->queries * a->batch[3]; }
INLINE i64 group_count(const Attend *a) { return a->batch[0] * a->batch[1] * a->batch[2]; }

typedef struct {
  i64 low, high;
} Run;

/* A group's `starts` and `ends`. */
static Run bounds_of(const Attend *a, i64 group) {
  i64 start = a->starts.data ? *AT(i64, a->starts, group, 0) : 0;
  i64 end = a->ends.data ? MIN(*AT(i64, a->ends, group, 0), a->keys) : a->keys;
  return (Run){MAX(MIN(start, 1ll << 61), -(1ll << 61)), end};
}

INLINE Run seen_by(const Attend *a, Run bounds, i64 first_row, i64 last_row) {
  i64 low = a->left < 0 ? 0 : MAX(bounds.low + first_row / a->batch[3] - a->left, 0);
  i64 high = a->right < 0 ? bounds.high : MIN(bounds.high, bounds.low + last_row / a->batch[3] + a->right + 1);
  return (Run){low, MAX(high, low)};
}

/* Consecutive rows of one group. Rows `i`, `i + heads`, ... are consecutive queries of one head. */
typedef struct {
  i64 group, first, count;
} RowBlock;

#define EACH_HEAD(block) \
  for (i64 heads = a->batch[3], i = 0, head, query; \
       head = (block.first + i) % heads, query = (block.first + i) / heads, i < MIN(heads, block.count); i++)

/* Of the scores so far: the largest, and the sum of their exponentials below it. */
typedef struct {
  float peak, sum;
} Total;

INLINE float finite(float peak) { return peak == -INF ? 0 : peak; }

static Total first_total(const Attend *a, i64 group, i64 row) {
  return a->sinks.data ? (Total){*AT(float, a->sinks, group, row % a->batch[3]), 1} : (Total){-INF, 0};
}

/* Applies an epilogue to `columns` of each row, which are `stride` apart from `data` on. */
static void apply(const Attend *a, const Output *out, RowBlock block, float *data, i64 stride, Run columns) {
  if (!out->epilogue) return;
  EACH_HEAD (block)
    out->epilogue(out->args, data + i * stride, heads * stride, (block.group * heads + head) * a->queries + query,
                  CEIL_DIV(block.count - i, heads), columns.low, columns.high - columns.low);
}

/* Turns one row's scores for the keys in `chunk` into weights. Returns the factor that earlier weights now need. */
INLINE float weigh(Run seen, Run chunk, float *scores, Total *total) {
  i64 size = chunk.high - chunk.low, low = MIN(MAX(seen.low - chunk.low, 0), size);
  i64 count = MAX(MIN(seen.high - chunk.low, size) - low, 0);
  if (low) memset(scores, 0, low * sizeof(float));
  if (low + count < size) memset(scores + low + count, 0, (size - low - count) * sizeof(float));
  if (!count) return 1;
  scores += low;
  vec tail = load_tail(scores, count);
  float peak = at_least(peak_in(scores, count, tail), total->peak);
  float factor = !total->sum || peak == total->peak ? 1 : exp_f(total->peak - finite(peak));
  *total = (Total){peak, total->sum * factor + exponentials_below(scores, scores, count, tail, finite(peak))};
  return factor;
}

static void write_results(const Attend *a, RowBlock block, const float *sums, const Total *totals) {
  const i64 width = a->width, stride = a->out.stride;
  EACH_HEAD (block) {
    float *start = a->out.data + offset_in(a->out.batch, a, block.group, head) + query * stride, *out = start;
    for (i64 row = i; row < block.count; row += heads, out += stride) {
      const float sum = totals[row].sum, factor = 1 / sum, *from = sums + row * width;
      if (!sum && (a->zeroed || !a->keys) || a->zeroed == NAN_IS_ZERO && sum != sum)
        memset(out, 0, width * sizeof(float));
      else EACH_SHORT(c, width, out[c] = from[c] * factor);
    }
    if (a->out.epilogue)
      a->out.epilogue(a->out.args, start, stride, (block.group * heads + head) * a->queries + query,
                      CEIL_DIV(block.count - i, heads), 0, width);
  }
}

static void gather_queries(const Attend *a, RowBlock block, float *to) {
  const float scale = a->scale;
  const i64 depth = a->depth;
  EACH_HEAD (block) {
    const float *q = AT(float, a->q, block.group, head) + query * a->q.row;
    for (i64 row = i; row < block.count; row += heads, q += a->q.row)
      EACH_SHORT(c, depth, to[row * depth + c] = q[c] * scale);
  }
}

/* Few rows, as when a decoder generates a token. That is bound by memory, so each key and value is read once, in place.
 */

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
      EACH_SUM (i, j) scores[i * CHUNK + key + j] += q[i * depth + at] * widened(rows[j][at]);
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
  return (float *)a->workspace + (group * CEIL_DIV(a->keys, CHUNK) + chunk) * row_count(a) * (2 + a->width);
}

INLINE Run chunk_of(Run seen, i64 chunk) {
  return (Run){MAX(seen.low, chunk * CHUNK), MIN(seen.high, (chunk + 1) * CHUNK)};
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

/* Many rows, as in a prompt: gemm.h's products, on packed copies of the keys and the values. */

INLINE i64 in_panels(i64 size) { return CEIL_DIV(size, NR) * NR; }

INLINE i64 packed_size(const Attend *a) { return in_panels(a->keys) * a->depth + a->keys * in_panels(a->width); }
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

/* How the rows of a group and their keys are cut. */
typedef struct {
  const Attend *a;
  i64 rows, blocks, keys, stride;
} ManyJob;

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

/* Or the products of pairs.h, whose panels fit where the floats would lie. Values are rounded in parts of `job->keys`.
 */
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
