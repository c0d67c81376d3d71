/* Convolution as a matrix product whose rows point into the input. */
#include "gemm.h"

typedef struct { i64 size, step, kernel, stride, dilation, before, output; } Axis;
typedef struct {
  i64 batch, channels, filters;
  Axis axes[3];
  const float *x;
  i64 batch_step;
  const float *zeros;
  const weight *w;
  Output out;
} Conv;
typedef struct { const Conv *p; i64 taps; Grid grid; } ConvJob;

static void conv_task(const void *job, i64 index, void *scratch) {
  const ConvJob *j = job;
  const Conv *p = j->p;
  const Axis *d = p->axes, *h = d + 1, *w = d + 2;
  Block block = block_of(&j->grid, index);
  const float **table = scratch;
  for (i64 tile = 0; tile < tile_count(block.rows); tile++)
    for (i64 first = tile_start(block.rows, tile), i = first; i < tile_start(block.rows, tile + 1); i++) {
      i64 rest = block.row + i, x = rest % w->output, y = (rest /= w->output) % h->output, z = (rest /= h->output) % d->output;
      const float *image = p->x + rest / d->output * p->batch_step, **entry = table + tile * j->taps * MR + i - first;
      for (i64 kz = 0, iz = z * d->stride - d->before; kz < d->kernel; kz++, iz += d->dilation)
        for (i64 ky = 0, iy = y * h->stride - h->before; ky < h->kernel; ky++, iy += h->dilation)
          for (i64 kx = 0, ix = x * w->stride - w->before; kx < w->kernel; kx++, ix += w->dilation, entry += MR)
            *entry = (u64)iz < d->size && (u64)iy < h->size && (u64)ix < w->size
                     ? image + iz * d->step + iy * h->step + ix * w->step : p->zeros;
    }
  multiply(table, block.rows, j->taps, p->channels, p->w + block.column * j->taps * p->channels, block.columns, &p->out,
           block.row, block.column);
  finish(&p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(conv, Conv) {
  i64 m = a->batch * a->axes[0].output * a->axes[1].output * a->axes[2].output;
  if (!m || !a->filters) return;
  ConvJob job = {a, a->axes[0].kernel * a->axes[1].kernel * a->axes[2].kernel};
  job.grid = cut(m, a->filters, job.taps * a->channels, a->channels, team->threads);
  team->parallel(team, conv_task, &job, job.grid.down * job.grid.across);
}
