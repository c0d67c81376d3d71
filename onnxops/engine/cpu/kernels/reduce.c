/* Reductions and running totals over the middle axis of [outer][n][inner]. The unit defines the element type T,
   a type WIDE that long sums are kept in, COMBINE(a, b) and its NEUTRAL. */
#include "kernel.h"

typedef struct {
  i64 outer, n, inner;
  const T *x;
  T *y;
  i64 exclusive, reverse;
} Reduce;
enum {
  COLUMNS = 256,         /* in a strip, which is reduced down its rows */
  RUN = 128,             /* terms that are combined in T before they join the total, to keep a long sum from drifting */
  WAYS = 2 * LANES,      /* a lone row is folded into a strip of this many columns */
  TASK_ELEMENTS = 16384, /* enough to be worth handing to a thread */
};

INLINE i64 per_task(const Reduce *p) { return CEIL_DIV(TASK_ELEMENTS, MAX(p->n, 1) * MIN(p->inner, COLUMNS)); }
INLINE i64 strips(const Reduce *p) { return p->outer * CEIL_DIV(p->inner, COLUMNS); }

static void reduce_strip(const T *x, i64 n, i64 stride, i64 columns, WIDE *totals) {
  T part[COLUMNS];
  for (i64 j = 0; j < columns; j++) totals[j] = NEUTRAL;
  for (i64 start = 0; start < n; start += RUN) {
    FOR_VECTORS (i64 j = 0; j < columns; j++) part[j] = x[start * stride + j];
    for (i64 i = start + 1; i < MIN(start + RUN, n); i++)
      FOR_VECTORS (i64 j = 0; j < columns; j++) part[j] = COMBINE(part[j], x[i * stride + j]);
    FOR_VECTORS (i64 j = 0; j < columns; j++) totals[j] = COMBINE(totals[j], part[j]);
  }
}

INLINE T reduce_row(const T *x, i64 n) {
  WIDE total = NEUTRAL, totals[WAYS];
  i64 whole = n < 2 * WAYS ? 0 : n / WAYS * WAYS;
  if (whole) {
    reduce_strip(x, whole / WAYS, WAYS, WAYS, totals);
    for (int j = 0; j < WAYS; j++) total = COMBINE(total, totals[j]);
  }
  FOR_ROLLED (i64 i = whole; i < n; i++) total = COMBINE(total, x[i]);
  return total;
}

/* For each strip of a task: `columns` columns from `first` on, in the matrix `outer`. */
#define EACH_STRIP \
  const Reduce *p = job; \
  WIDE totals[COLUMNS]; \
  for (i64 strip = index * per_task(p), across = CEIL_DIV(p->inner, COLUMNS), outer, first, columns; \
       outer = strip / across, first = strip % across * COLUMNS, columns = MIN(COLUMNS, p->inner - first), \
           strip < MIN((index + 1) * per_task(p), strips(p)); \
       strip++)

/* Apart from the strips, whose divisions cost more than a short row does. */
static void rows_task(const void *job, i64 index, void *scratch) {
  const Reduce p = *(const Reduce *)job;
  for (i64 row = index * per_task(&p), end = MIN(row + per_task(&p), p.outer); row < end; row++)
    p.y[row] = reduce_row(p.x + row * p.n, p.n);
}

static void reduce_task(const void *job, i64 index, void *scratch) {
  EACH_STRIP {
    reduce_strip(p->x + outer * p->n * p->inner + first, p->n, p->inner, columns, totals);
    FOR_VECTORS (i64 j = 0; j < columns; j++) p->y[outer * p->inner + first + j] = totals[j];
  }
}

static void running_task(const void *job, i64 index, void *scratch) {
  EACH_STRIP {
    for (i64 j = 0; j < columns; j++) totals[j] = NEUTRAL;
    for (i64 i = 0; i < p->n; i++) {
      i64 at = (outer * p->n + (p->reverse ? p->n - 1 - i : i)) * p->inner + first;
      FOR_VECTORS (i64 j = 0; j < columns; j++) {
        WIDE before = totals[j];
        totals[j] = COMBINE(before, p->x[at + j]);
        p->y[at + j] = p->exclusive ? before : totals[j];
      }
    }
  }
}

KERNEL(reduce, Reduce) {
  if (a->inner) team->parallel(team, a->inner == 1 ? rows_task : reduce_task, a, CEIL_DIV(strips(a), per_task(a)));
}

KERNEL(running, Reduce) {
  if (a->inner) team->parallel(team, running_task, a, CEIL_DIV(strips(a), per_task(a)));
}
