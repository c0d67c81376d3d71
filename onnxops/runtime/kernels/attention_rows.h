/* What the paths of attention.h share: its arguments, the keys that a row sees, and the online softmax. */
#pragma once
#include "gemm.h"
#include "softmax.h"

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

INLINE Run chunk_of(Run seen, i64 chunk) {
  return (Run){MAX(seen.low, chunk * CHUNK), MIN(seen.high, (chunk + 1) * CHUNK)};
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

/* If the rows are many, the workspace has each group's keys and then its values, in gemm.h's panels. */
INLINE i64 in_panels(i64 size) { return CEIL_DIV(size, NR) * NR; }
INLINE i64 packed_size(const Attend *a) { return in_panels(a->keys) * a->depth + a->keys * in_panels(a->width); }

/* How the rows of a group and their keys are then cut. */
typedef struct {
  const Attend *a;
  i64 rows, blocks, keys, stride;
} ManyJob;
