/* Softmax and normalisation, along the adjacent elements of each row. */
#include "softmax.h"

typedef struct { i64 rows, n; const float *x; i64 stride, log; Output out; } Softmax;
typedef struct { i64 rows, n; const float *x; i64 stride, center; double epsilon; Output out; } Normalize;

INLINE i64 rows_per_task(i64 n) { return CEIL_DIV(6144, n); }

static void softmax_task(const void *job, i64 index, void *scratch) {
  const Softmax *p = job;
  i64 first = index * rows_per_task(p->n), rows = MIN(rows_per_task(p->n), p->rows - first);
  for (i64 row = first; row < first + rows; row++)
    softmax_row(p->x + row * p->stride, p->out.data + row * p->out.stride, p->n, p->log);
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
    for (i64 end = MIN(n, i + 256 * LANES); i + 4 * LANES <= end; i += 4 * LANES)
      UNROLL for (int v = 0; v < 4; v++) {
        vec d = load(x + i + v * LANES) - shift;
        sums[v] = squared ? sums[v] + d * d : sums[v] + d;
      }
    total += sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
  }
  _Pragma("nounroll") for (; i < n; i++) total += squared ? (x[i] - shift) * (x[i] - shift) : x[i] - shift;
  return total / n;
}

static void normalize_task(const void *job, i64 index, void *scratch) {
  const Normalize *p = job;
  i64 n = p->n, first = index * rows_per_task(n), rows = MIN(rows_per_task(n), p->rows - first);
  for (i64 row = first; row < first + rows; row++) {
    const float *x = p->x + row * p->stride;
    float *y = p->out.data + row * p->out.stride, mean = p->center ? moment(x, n, 0, 0) : 0;
    float scale = 1 / __builtin_sqrtf(moment(x, n, mean, 1) + (float)p->epsilon);
    VECTORIZE for (i64 i = 0; i < n; i++) y[i] = (x[i] - mean) * scale;
  }
  finish(&p->out, first, rows, 0, n);
}

KERNEL(normalize, Normalize) {
  if (a->n) team->parallel(team, normalize_task, a, CEIL_DIV(a->rows, rows_per_task(a->n)));
}
