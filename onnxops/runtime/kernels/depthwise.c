/* Convolution in which each channel has its own filter, so a vector is neighbouring channels of one pixel.
   With GROUP, a power of two below LANES, each filter reads the channels of its group instead. */
#include "depthwise.h"

enum { PLACES = 6 }; /* a tile is so many windows by SPAN channels, whose sums take 12 registers */

typedef struct {
  const Depthwise *p;
  i64 rows;
} DepthwiseJob;

#ifdef GROUP
enum { VECTORS = 1, TURNS = 2 };

/* The weights are [tap][turn][SPAN]: in a turn, channel c meets filter c ^ turn. So lanes are swapped only at the end.
 */
INLINE void add_taps(vec sums[][PLACES], const float *w, const float *const *table, i64 taps, i64 column,
                     const int vectors, i64 n) {
  FOR_UNROLLED (int turn = 0; turn < GROUP; turn += TURNS) {
    vec parts[TURNS][PLACES] = {0};
    FOR_ROLLED (i64 tap = 0; tap < taps; tap++)
      FOR_UNROLLED (int i = 0; i < PLACES; i++) {
        vec pixel = load_first(table[tap * PLACES + i] + column, n);
        FOR_UNROLLED (int k = 0; k < TURNS; k++) parts[k][i] += pixel * load(w + (tap * GROUP + turn + k) * SPAN);
      }
    FOR_UNROLLED (int k = 0; k < TURNS; k++)
      FOR_UNROLLED (int i = 0; i < PLACES; i++) sums[0][i] += swapped(parts[k][i], turn + k);
  }
}
#else
enum { VECTORS = 2, GROUP = 1 };

INLINE void add_taps(vec sums[][PLACES], const float *w, const float *const *table, i64 taps, i64 column,
                     const int vectors, i64 n) {
  FOR_ROLLED (const float *end = w + taps * SPAN; w < end; w += SPAN, table += PLACES)
    FOR_UNROLLED (int i = 0; i < PLACES; i++)
      FOR_UNROLLED (int v = 0; v < vectors; v++)
        sums[v][i] += load_first(table[i] + column + v * LANES, n) * load(w + v * LANES);
}
#endif

/* `vectors` vectors of n channels each, from `column` on. */
INLINE void tile(const Depthwise *p, const float *const *table, i64 taps, i64 row, i64 count, i64 column,
                 const int vectors, i64 n) {
  vec sums[VECTORS][PLACES] = {0};
  add_taps(sums, p->w + column / SPAN * SPAN * taps * GROUP + column % SPAN, table, taps, column, vectors, n);
  FOR_UNROLLED (int i = 0; i < PLACES; i++) { /* the next tile's new pixels, and its results */
    __builtin_prefetch(table[(taps - 1) * PLACES + i] + column + PLACES * p->windows.w.stride * p->windows.w.step);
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
    for (; column + VECTORS * LANES <= channels; column += VECTORS * LANES)
      tile(p, table, taps, row, count, column, VECTORS, LANES);
    if (column + LANES <= channels) tile(p, table, taps, row, count, column, 1, LANES), column += LANES;
    if (column < channels) tile(p, table, taps, row, count, column, 1, channels - column);
  }
  finish(&p->out, first, end - first, 0, channels);
}

KERNEL(depthwise, Depthwise) {
  DepthwiseJob job = {a, CEIL_DIV(TASK_FLOATS, a->channels * PLACES) * PLACES};
  team->parallel(team, depthwise_task, &job, CEIL_DIV(places_of(&a->windows), job.rows));
}
