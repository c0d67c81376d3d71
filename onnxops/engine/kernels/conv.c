/* Convolution as a matrix product for each group, whose rows point into the input. */
#include "gemm.h"
#include "window.h"

/* `channels` and `filters` are those of one group. */
typedef struct { Windows windows; i64 groups, channels, filters; const float *x, *zeros; const weight *w; Output out; } Conv;
typedef struct { const Conv *p; Grid grid; } ConvJob;

static void conv_task(const void *job, i64 index, void *scratch) {
  const Conv *p = ((const ConvJob *)job)->p;
  Block block = block_of(&((const ConvJob *)job)->grid, index / p->groups);
  i64 group = index % p->groups, taps = taps_of(&p->windows), column = group * p->filters + block.column;
  const weight *w = p->w + (group * CEIL_DIV(p->filters, NR) * NR + block.column) * taps * p->channels;
  const float **table = scratch;
  Place at = place_at(&p->windows, block.row);
  i64 most = SCRATCH_BYTES / (taps * MR * sizeof *table) * MR;
  for (i64 done = 0; done < block.rows; done += most) {
    i64 rows = MIN(most, block.rows - done);
    for (i64 tile = 0; tile < tile_count(rows); tile++)
      point_at_windows(&p->windows, p->x + group * p->channels, p->zeros, &at,
                       tile_start(rows, tile + 1) - tile_start(rows, tile), table + tile * taps * MR, MR);
    multiply(table, rows, taps, p->channels, w, block.columns, &p->out, block.row + done, column);
  }
  finish(&p->out, block.row, block.rows, column, block.columns);
}

KERNEL(conv, Conv) {
  i64 m = places_of(&a->windows);
  if (!m) return;
  ConvJob job = {a, cut(m, a->filters, taps_of(&a->windows) * a->channels, a->channels, CEIL_DIV(team->threads, a->groups))};
  team->parallel(team, conv_task, &job, job.grid.down * job.grid.across * a->groups);
}
