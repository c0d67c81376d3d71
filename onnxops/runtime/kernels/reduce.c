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

INLINE void reduce_strip(const T *x, i64 n, i64 stride, i64 columns, WIDE *totals) {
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
  i64 whole = n / WAYS * WAYS;
  if (whole) {
    reduce_strip(x, whole / WAYS, WAYS, WAYS, totals);
    FOR_UNROLLED (int width = WAYS / 2; width; width /= 2)
      FOR_UNROLLED (int j = 0; j < width; j++) totals[j] = COMBINE(totals[j], totals[j + width]);
    total = totals[0];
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

/* Reduces the rows that x's epilogue makes, a few at a time. T is float. */
typedef struct {
  i64 outer, n;
  Output x;
  T *y;
} ReduceMap;
enum { MADE_ELEMENTS = 4096 };

static void reduce_map_task(const void *job, i64 index, void *scratch) {
  const ReduceMap *p = job;
  i64 share = TASK_ELEMENTS / p->n, end = MIN((index + 1) * share, p->outer);
  for (i64 row = index * share, rows; (rows = MIN(MADE_ELEMENTS / p->n, end - row)) > 0; row += rows) {
    p->x.epilogue(p->x.args, scratch, p->n, row, rows, 0, p->n);
    for (i64 i = 0; i < rows; i++) p->y[row + i] = reduce_row((const T *)scratch + i * p->n, p->n);
  }
}

KERNEL(reduce_map, ReduceMap) { team->parallel(team, reduce_map_task, a, CEIL_DIV(a->outer, TASK_ELEMENTS / a->n)); }

KERNEL(running, Reduce) {
  if (a->inner) team->parallel(team, running_task, a, CEIL_DIV(strips(a), per_task(a)));
}

/* Where the largest or the smallest element is: the first such place or, with `reverse`, the last. `y` holds i64. */
enum { SEARCHED = 1024 }; /* elements at a time */

/* If there is a NaN, it is the extreme. */
INLINE int is_extreme(T x, T extreme) { return x == extreme | x != x; }

INLINE i64 place_in_row(const T *x, i64 n, i64 reverse) {
  const T extreme = reduce_row(x, n);
  for (i64 done = 0; done < n; done += SEARCHED) {
    const i32 count = MIN(SEARCHED, n - done);
    const T *part = x + (reverse ? n - done - count : done);
    i32 nearest = count;
    for (i32 i = 0; i < count; i++) {
      const i32 distance = !is_extreme(part[i], extreme) ? count : reverse ? count - 1 - i : i;
      nearest = MIN(nearest, distance);
    }
    if (nearest < count) return reverse ? n - 1 - done - nearest : done + nearest;
  }
  return 0;
}

static void row_places_task(const void *job, i64 index, void *scratch) {
  const Reduce p = *(const Reduce *)job;
  for (i64 row = index * per_task(&p), end = MIN(row + per_task(&p), p.outer); row < end; row++)
    ((i64 *)p.y)[row] = place_in_row(p.x + row * p.n, p.n, p.reverse);
}

static void column_places_task(const void *job, i64 index, void *scratch) {
  EACH_STRIP {
    const i64 n = p->n, inner = p->inner;
    const T *x = p->x + outer * n * inner + first;
    i64 places[COLUMNS] = {0};
    reduce_strip(x, n, inner, columns, totals);
    for (i64 step = 0; step < n; step++) { /* the place that is wanted is met last */
      const i64 i = p->reverse ? step : n - 1 - step;
      FOR_VECTORS (i64 j = 0; j < columns; j++) places[j] = is_extreme(x[i * inner + j], totals[j]) ? i : places[j];
    }
    memcpy((i64 *)p->y + outer * inner + first, places, columns * sizeof(i64));
  }
}

KERNEL(arg_extreme, Reduce) {
  if (!a->inner) return;
  team->parallel(team, a->inner == 1 ? row_places_task : column_places_task, a, CEIL_DIV(strips(a), per_task(a)));
}
