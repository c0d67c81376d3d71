/* Softmax and normalisation, mostly along the adjacent elements of each row. */
#include "softmax.h"

typedef struct {
  i64 rows, n;
  const float *x;
  i64 stride, log;
  Output out;
} Softmax;
typedef struct {
  i64 rows, n;
  const float *x;
  i64 stride, center;
  double epsilon;
  Output out;
} Normalize;

enum { TASK_FLOATS = 6144 }; /* 24 KB, so that a task's rows are still in cache for its epilogue */
INLINE i64 rows_per_task(i64 n) { return CEIL_DIV(TASK_FLOATS, n); }

static void softmax_task(const void *job, i64 index, void *scratch) {
  const Softmax *p = job;
  i64 first = index * rows_per_task(p->n), rows = MIN(rows_per_task(p->n), p->rows - first);
  for (i64 row = first; row < first + rows; row++) {
    const float *x = p->x + row * p->stride;
    float *y = p->out.data + row * p->out.stride;
    if (p->log) log_softmax_row(x, y, p->n);
    else scale_row(y, p->n, exponentials(x, y, p->n));
  }
  finish(&p->out, first, rows, 0, p->n);
}

KERNEL(softmax, Softmax) {
  if (a->n) team->parallel(team, softmax_task, a, CEIL_DIV(a->rows, rows_per_task(a->n)));
}

/* The mean of x - shift, or of its square. Partial sums keep a long row from drifting. */
INLINE float moment(const float *x, i64 n, float shift, const int squared) {
  double total = 0;
  i64 i = 0;
  while (i + 4 * LANES <= n) {
    vec sums[4] = {0};
    for (i64 end = MIN(n, i + PARTIAL_SUM); i + 4 * LANES <= end; i += 4 * LANES)
      FOR_UNROLLED (int v = 0; v < 4; v++) {
        vec d = load(x + i + v * LANES) - shift;
        sums[v] = squared ? sums[v] + d * d : sums[v] + d;
      }
    total += sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  FOR_ROLLED (; i < n; i++) total += squared ? (x[i] - shift) * (x[i] - shift) : x[i] - shift;
  return total / n;
}

/* The mean square, for an RMS norm. It adds in onnxruntime's order, eight lanes on any CPU: a 4-bit model rounds the
   norm of its embedding, which is full of ties, so the last bit here can choose a token's expert. */
INLINE float mean_square(const float *x, i64 n) {
  typedef float eight __attribute__((vector_size(32), aligned(4), may_alias));
  enum { MOST_TERMS = 8192 };
  double total = 0;
  i64 i = 0;
  while (i + 8 <= n) {
    eight s = {0};
    for (i64 end = MIN(n, i + MOST_TERMS); i + 8 <= end; i += 8) s += *(const eight *)(x + i) * *(const eight *)(x + i);
    total += ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
  }
  FOR_ROLLED (; i < n; i++) total += x[i] * x[i];
  return total / n;
}

static void normalize_task(const void *job, i64 index, void *scratch) {
  const Normalize *p = job;
  i64 n = p->n, first = index * rows_per_task(n), rows = MIN(rows_per_task(n), p->rows - first);
  for (i64 row = first; row < first + rows; row++) {
    const float *x = p->x + row * p->stride;
    float *y = p->out.data + row * p->out.stride, mean = p->center ? moment(x, n, 0, 0) : 0;
    float scale = 1 / __builtin_sqrtf((p->center ? moment(x, n, mean, 1) : mean_square(x, n)) + (float)p->epsilon);
    FOR_VECTORS (i64 i = 0; i < n; i++) y[i] = (x[i] - mean) * scale;
  }
  finish(&p->out, first, rows, 0, n);
}

KERNEL(normalize, Normalize) {
  if (a->n) team->parallel(team, normalize_task, a, CEIL_DIV(a->rows, rows_per_task(a->n)));
}

/* The mean and 1 / deviation of each column of [outer][n][inner], for a norm across rows. Blocks of rows are
   measured while in cache, each about its own mean, and then merged. So are each `group` adjacent columns. */
enum { BLOCK_ROWS = 64, BLOCK_COLUMNS = 256 }; /* 64 KB */
typedef struct {
  i64 outer, n, inner, group;
  const float *x;
  i64 center;
  double epsilon;
  float *parts, *mean, *scale;
} Moments;

static void block_moments(const void *job, i64 index, void *scratch) {
  const Moments copy = *(const Moments *)job, *p = &copy; /* which stores cannot change */
  i64 blocks = CEIL_DIV(p->n, BLOCK_ROWS), first = index % blocks * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, p->n - first);
  const float *x = p->x + (index / blocks * p->n + first) * p->inner;
  float *mean = p->parts + 2 * index * p->inner, *squares = mean + p->inner;
  memset(mean, 0, 2 * p->inner * sizeof(float));
  for (i64 start = 0; start < p->inner; start += BLOCK_COLUMNS) {
    i64 end = MIN(start + BLOCK_COLUMNS, p->inner);
    for (i64 i = 0; i < rows && p->center; i++)
      FOR_VECTORS (i64 j = start; j < end; j++) mean[j] += x[i * p->inner + j];
    FOR_VECTORS (i64 j = start; j < end; j++) mean[j] /= rows;
    for (i64 i = 0; i < rows; i++)
      FOR_VECTORS (i64 j = start; j < end; j++)
        squares[j] += (x[i * p->inner + j] - mean[j]) * (x[i * p->inner + j] - mean[j]);
  }
}

static void merge_moments(const void *job, i64 index, void *scratch) {
  const Moments copy = *(const Moments *)job, *p = &copy;
  i64 across = CEIL_DIV(p->inner, BLOCK_COLUMNS), outer = index / across, first = index % across * BLOCK_COLUMNS;
  i64 blocks = CEIL_DIV(p->n, BLOCK_ROWS), columns = MIN(BLOCK_COLUMNS, p->inner - first);
  double mean[BLOCK_COLUMNS] = {0}, squares[BLOCK_COLUMNS] = {0};
  for (i64 block = 0; block < blocks; block++) {
    const float *part = p->parts + 2 * (outer * blocks + block) * p->inner + first;
    double before = block * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, p->n - before), share = rows / (before + rows);
    FOR_VECTORS (i64 j = 0; j < columns; j++) {
      double gap = part[j] - mean[j];
      mean[j] += gap * share;
      squares[j] += part[p->inner + j] + gap * gap * before * share;
    }
  }
  for (i64 j = 0, at = outer * p->inner + first; j < columns; j++, at++)
    p->mean[at] = mean[j],
    p->scale[at] = p->group > 1 ? squares[j] / p->n : 1 / __builtin_sqrt(squares[j] / p->n + p->epsilon);
}

/* Until now, `scale` holds each column's variance. */
static void merge_groups(const void *job, i64 outer, void *scratch) {
  const Moments *p = job;
  for (i64 first = outer * p->inner, end; (end = first + p->group) <= (outer + 1) * p->inner; first = end) {
    double mean = 0, variance = 0;
    FOR_SCALARS (i64 j = first; j < end; j++) mean += p->mean[j];
    mean /= p->group;
    FOR_SCALARS (i64 j = first; j < end; j++) variance += p->scale[j] + (p->mean[j] - mean) * (p->mean[j] - mean);
    const float scale = 1 / __builtin_sqrt(variance / p->group + p->epsilon);
    FOR_SCALARS (i64 j = first; j < end; j++) p->mean[j] = mean, p->scale[j] = scale;
  }
}

KERNEL(moments, Moments) {
  team->parallel(team, block_moments, a, a->outer * CEIL_DIV(a->n, BLOCK_ROWS));
  team->parallel(team, merge_moments, a, a->outer * CEIL_DIV(a->inner, BLOCK_COLUMNS));
  if (a->group > 1) team->parallel(team, merge_groups, a, a->outer);
}
