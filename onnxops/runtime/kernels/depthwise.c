/* Convolution in which each channel has its own filter, so a vector is neighbouring channels of one pixel. */
#include "depthwise.h"

enum { PLACES = 6 }; /* a tile is so many windows by SPAN channels, whose sums take 12 registers */

typedef struct {
  const Depthwise *p;
  i64 rows;
} DepthwiseJob;

/* `vectors` vectors of n channels each, from `column` on. */
INLINE void tile(const Depthwise *p, const float *const *table, i64 taps, i64 row, i64 count, i64 column,
                 const int vectors, i64 n) {
  const float *w = p->w + column / SPAN * SPAN * taps + column % SPAN;
  vec sums[2][PLACES] = {0};
  FOR_ROLLED (const float *end = w + taps * SPAN; w < end; w += SPAN, table += PLACES)
    FOR_UNROLLED (int i = 0; i < PLACES; i++)
      FOR_UNROLLED (int v = 0; v < vectors; v++)
        sums[v][i] += load_first(table[i] + column + v * LANES, n) * load(w + v * LANES);
  FOR_UNROLLED (int i = 0; i < PLACES; i++) { /* the next tile's new pixels, and its results */
    __builtin_prefetch(table[i - PLACES] + column + PLACES * p->windows.w.stride * p->windows.w.step);
    __builtin_prefetch(p->out.data + (row + PLACES + i) * p->out.stride + column, 1);
  }
  FOR_UNROLLED (int v = 0; v < vectors; v++) emit(&p->out, sums[v], PLACES, count, row, 1, column + v * LANES, n);
}

static void depthwise_task(const void *job, i64 index, void *scratch) {
  const Depthwise *p = ((const DepthwiseJob *)job)->p;
  i64 most = ((const DepthwiseJob *)job)->rows, first = index * most, end = MIN(first + most, places_of(&p->windows));
  i64 taps = taps_of(&p->windows), channels = p->channels;
  const float **table = scratch;
  Place at = place_at(&p->windows, first);
  for (i64 row = first; row < end; row += PLACES) {
    i64 count = MIN(PLACES, end - row), column = 0;
    for (i64 i = 0; count < PLACES && i < taps * PLACES; i++) table[i] = p->zeros;
    point_at_windows(&p->windows, p->x, p->zeros, &at, count, table, PLACES);
    for (; column + SPAN <= channels; column += SPAN) tile(p, table, taps, row, count, column, 2, LANES);
    if (column + LANES <= channels) tile(p, table, taps, row, count, column, 1, LANES), column += LANES;
    if (column < channels) tile(p, table, taps, row, count, column, 1, channels - column);
  }
  finish(&p->out, first, end - first, 0, channels);
}

KERNEL(depthwise, Depthwise) {
  DepthwiseJob job = {a, CEIL_DIV(TASK_FLOATS, a->channels * PLACES) * PLACES};
  team->parallel(team, depthwise_task, &job, CEIL_DIV(places_of(&a->windows), job.rows));
}
