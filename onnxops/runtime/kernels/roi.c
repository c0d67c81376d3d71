/* RoiAlign over a channels-last image. A task is one row of bins of one region. */
#include "scalar.h"

enum { BAD_IMAGE = 1, BAD_REGION, MAX_SAMPLES = 1 << 24 }; /* in one bin */

typedef struct {
  i64 size, step, bins;
} Axis;
typedef struct {
  i64 batch, batch_step, channels, regions, samples, peaks, half_pixel;
  double scale;
  Axis axes[2]; /* across, then down, as a region's corners are given */
  const float *x, *corners;
  const i64 *images;
  float *y;
} RoiAlign;

typedef struct {
  float start, bin, samples;
} Side;
typedef struct {
  i64 offsets[2];
  float weights[2];
} Pair;

INLINE Side side_of(const RoiAlign *p, i64 region, int axis) {
  float shift = p->half_pixel ? 0.5f : 0, low = p->corners[4 * region + axis] * (float)p->scale;
  float high = p->corners[4 * region + axis + 2] * (float)p->scale, extent = (high - shift) - (low - shift);
  float bin = (p->half_pixel ? extent : at_least(extent, 1)) / p->axes[axis].bins;
  return (Side){low - shift, bin, p->samples > 0 ? p->samples : at_least(__builtin_ceilf(bin), 0)};
}

/* The pixels on either side of a sample. One that lies over a pixel outside the image has no weight. */
INLINE Pair pair_of(const Axis *a, Side side, i64 bin, i64 sample) {
  float place = side.start + bin * side.bin + (sample + 0.5f) * side.bin / side.samples;
  float inside = at_most(relu(place), a->size - 1), counts = place >= -1 && place <= a->size;
  i64 low = inside > 0 ? MIN((i64)inside, a->size - 1) : 0;
  return (Pair){{low * a->step, MIN(low + 1, a->size - 1) * a->step},
                {(1 - (inside - low)) * counts, (inside - low) * counts}};
}

INLINE float peak(float a, float b) { return b > a | b != b ? b : a; }

static void roi_task(const void *job, i64 index, void *scratch) {
  const RoiAlign *p = job;
  const Axis *w = p->axes, *h = w + 1;
  const i64 region = index / h->bins, n = p->channels;
  const Side across = side_of(p, region, 0), down = side_of(p, region, 1);
  const float *x = p->x + p->images[region] * p->batch_step, samples = across.samples * down.samples;
  float *y = p->y + index * w->bins * n;
  for (i64 bin = 0; bin < w->bins; bin++, y += n) {
    for (i64 c = 0; c < n; c++) y[c] = p->peaks && samples ? -INF : 0;
    for (i64 i = 0; i < down.samples && samples; i++)
      for (i64 j = 0; j < across.samples; j++) {
        Pair rows = pair_of(h, down, index % h->bins, i), columns = pair_of(w, across, bin, j);
#define TERM(r, k) (x[rows.offsets[r] + columns.offsets[k] + c] * (rows.weights[r] * columns.weights[k]))
        if (p->peaks)
          FOR_VECTORS (i64 c = 0; c < n; c++)
            y[c] = peak(y[c], peak(peak(TERM(0, 0), TERM(0, 1)), peak(TERM(1, 0), TERM(1, 1))));
        else
          FOR_VECTORS (i64 c = 0; c < n; c++) y[c] += TERM(0, 0) + TERM(0, 1) + TERM(1, 0) + TERM(1, 1);
      }
    if (!p->peaks && samples)
      for (i64 c = 0; c < n; c++) y[c] /= samples;
  }
}

KERNEL(roi_align, RoiAlign) {
  for (i64 region = 0; region < a->regions; region++)
    if ((u64)a->images[region] >= a->batch) team->fault = BAD_IMAGE;
    else if (!(side_of(a, region, 0).samples * side_of(a, region, 1).samples <= MAX_SAMPLES)) team->fault = BAD_REGION;
  if (!team->fault) team->parallel(team, roi_task, a, a->regions * a->axes[1].bins);
}
