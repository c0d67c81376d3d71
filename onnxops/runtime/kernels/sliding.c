/* A depthwise convolution whose rows have ACROSS adjacent taps, and a stride of STRIDE. A tile is PLACES windows of one
   line, so each pixel is loaded once for all the windows that cover it. The sums are those of depthwise.c. */
#include "depthwise.h"

enum { PIXELS = (PLACES - 1) * STRIDE + ACROSS };

typedef struct {
  const Depthwise *p;
  i64 tiles, across;
} SlidingJob; /* `tiles` for a task, `across` in a line */
typedef struct {
  i64 weights;
  const float *pixels[PIXELS];
} Line; /* one row of the kernel */

INLINE void tile(const Depthwise *p, const Line *line, const Line *end, const float *w, i64 row, i64 count, i64 column,
                 i64 n) {
  vec sums[PLACES] = {0};
  FOR_ROLLED (; line < end; line++) {
    vec taps[ACROSS];
    FOR_UNROLLED (int k = 0; k < ACROSS; k++) taps[k] = load(w + line->weights + k * SPAN);
    FOR_UNROLLED (int i = 0; i < PIXELS; i++) {
      vec pixel = load_first(line->pixels[i] + column, n);
      FOR_UNROLLED (int k = 0; k < ACROSS; k++)
        if (i >= k && (i - k) % STRIDE == 0 && (i - k) / STRIDE < PLACES) sums[(i - k) / STRIDE] += pixel * taps[k];
    }
  }
  if (column % 16 == 0)
    FOR_UNROLLED (int i = 0; i < PLACES; i++) /* the next tile's results, once for each cache line */
      __builtin_prefetch(p->out.data + (row + PLACES + i) * p->out.stride + column, 1);
  emit(&p->out, sums, PLACES, count, row, 1, column, n);
}

/* Lists the kernel's rows that are not in the padding, and returns the end of the list. */
INLINE Line *point_at_lines(const Depthwise *p, Place at, Line *line) {
  const Axis *d = &p->windows.d, *h = &p->windows.h, *w = &p->windows.w;
  const float *image = p->x + at.image * p->windows.batch_step;
  const i64 left = at.x * STRIDE - w->before;
  for (i64 kz = 0, iz = at.z * d->stride - d->before; kz < d->kernel; kz++, iz += d->dilation)
    for (i64 ky = 0, iy = at.y * h->stride - h->before; ky < h->kernel; ky++, iy += h->dilation) {
      if ((u64)iz >= d->size || (u64)iy >= h->size) continue;
      const float *first = image + iz * d->step + iy * h->step + left * w->step;
      line->weights = (kz * h->kernel + ky) * ACROSS * SPAN;
      FOR_UNROLLED (int i = 0; i < PIXELS; i++)
        line->pixels[i] = (u64)(left + i) < w->size ? first + i * w->step : p->zeros;
      line++;
    }
  return line;
}

static void sliding_task(const void *job, i64 index, void *scratch) {
  const SlidingJob *j = job;
  const Depthwise p = *j->p; /* a copy, which stores cannot change */
  const i64 width = p.windows.w.output, taps = taps_of(&p.windows), places = places_of(&p.windows);
  i64 start = index * j->tiles, first = start / j->across * width + start % j->across * PLACES, row = first;
  Place at = place_at(&p.windows, first);
  for (i64 done = 0; done < j->tiles && row < places; done++) {
    i64 count = MIN(PLACES, width - at.x), column = 0;
    const Line *end = point_at_lines(&p, at, scratch);
#define TILE(n) tile(&p, scratch, end, p.w + (column & -SPAN) * taps + (column & SPAN - 1), row, count, column, n)
    for (; column + LANES <= p.channels; column += LANES) TILE(LANES);
    if (column < p.channels) TILE(p.channels - column);
    row += count, at.x += count - 1;
    advance(&p.windows, &at);
  }
  finish(&p.out, first, row - first, 0, p.channels);
}

KERNEL(depthwise, Depthwise) {
  i64 places = places_of(&a->windows), width = a->windows.w.output;
  if (!places) return;
  SlidingJob job = {a, CEIL_DIV(TASK_FLOATS, a->channels * PLACES), CEIL_DIV(width, PLACES)};
  team->parallel(team, sliding_task, &job, CEIL_DIV(places / width * job.across, job.tiles));
}
