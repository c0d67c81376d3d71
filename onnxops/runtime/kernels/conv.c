/* Convolution as a matrix product for each group, whose rows point into the input. */
#include "gemm.h"
#include "window.h"

/* `channels` and `filters` are those of one group. `zeros` is as long as a whole pixel. */
typedef struct {
  Windows windows;
  i64 groups, channels, filters;
  const float *x, *zeros;
  const weight *w;
  Output out;
} Conv;
typedef struct {
  const Conv *p;
  i64 bundle;
  Grid grid;
} ConvJob; /* a task takes a block of `bundle` groups */

/* Marks the taps at which all `count` windows of a tile lie in the padding. With a long dilation most do. */
INLINE void mark_padding(const float **table, i64 taps, i64 count, const float *zeros) {
  for (const float **end = table + taps * MR; table < end; table += MR) {
    i64 i = 0;
    while (i < count && table[i] == zeros) i++;
    if (i == count) table[0] = 0;
  }
}

static void conv_task(const void *job, i64 index, void *scratch) {
  const ConvJob *j = job;
  const Conv *p = j->p;
  i64 bundles = CEIL_DIV(p->groups, j->bundle), first = index % bundles * j->bundle;
  i64 end = MIN(first + j->bundle, p->groups), padded = CEIL_DIV(p->filters, NR) * NR;
  i64 taps = taps_of(&p->windows), channels = p->channels, most = SCRATCH_BYTES / (taps * MR * sizeof(float *)) * MR;
  Block block = block_of(&j->grid, index / bundles);
  Place at = place_at(&p->windows, block.row);
  const float **table = scratch;
  for (i64 done = 0; done < block.rows; done += most) {
    i64 rows = MIN(most, block.rows - done), entries = tile_count(rows) * taps * MR;
    for (i64 tile = 0; tile < tile_count(rows); tile++) {
      i64 count = tile_start(rows, tile + 1) - tile_start(rows, tile);
      point_at_windows(&p->windows, p->x + first * channels, p->zeros, &at, count, table + tile * taps * MR, MR);
      if (j->bundle == 1) mark_padding(table + tile * taps * MR, taps, count, p->zeros);
    }
    for (i64 group = first; group < end; group++) {
      if (group > first)
        for (i64 i = 0; i < entries; i++) table[i] += channels;
      multiply(table, rows, taps, channels, p->w + (group * padded + block.column) * taps * channels, block.columns,
               &p->out, block.row + done, group * p->filters + block.column);
    }
  }
  finish(&p->out, block.row, block.rows, first * p->filters + block.column, (end - first) * block.columns);
}

enum { BUNDLE_FILTERS = 64 }; /* small groups share a task and its table, up to this many filters in all */

KERNEL(conv, Conv) {
  i64 m = places_of(&a->windows), bundle = MIN(MAX(BUNDLE_FILTERS / a->filters, 1), a->groups);
  if (!m) return;
  i64 bundles = CEIL_DIV(a->groups, bundle);
  ConvJob job = {a, bundle,
                 cut(m, a->filters, taps_of(&a->windows) * a->channels * bundle, a->channels * bundle,
                     CEIL_DIV(team->threads, bundles))};
  if (bundle > 1) job.grid.columns = a->filters, job.grid.across = 1;
  team->parallel(team, conv_task, &job, job.grid.down * job.grid.across * bundles);
}
