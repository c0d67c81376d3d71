/* Windows that slide over channels-last images. The places of all images are the rows of one matrix. */
#pragma once
#include "emit.h"
#include "scalar.h"

/* Tap k of window i lies at i * stride + k * dilation - before. `step` is the elements from one pixel to the next. */
typedef struct {
  i64 size, step, kernel, stride, dilation, before, output;
} Axis;
typedef struct {
  i64 batch, batch_step;
  Axis d, h, w;
} Windows;
typedef struct {
  i64 image, z, y, x;
} Place;

INLINE i64 places_of(const Windows *s) { return s->batch * s->d.output * s->h.output * s->w.output; }
INLINE i64 taps_of(const Windows *s) { return s->d.kernel * s->h.kernel * s->w.kernel; }

INLINE Place place_at(const Windows *s, i64 row) {
  i64 line = row / s->w.output, plane = line / s->h.output;
  return (Place){plane / s->d.output, plane % s->d.output, line % s->h.output, row % s->w.output};
}

INLINE void advance(const Windows *s, Place *at) {
  if (++at->x < s->w.output) return;
  if (at->x = 0, ++at->y < s->h.output) return;
  if (at->y = 0, ++at->z == s->d.output) at->z = 0, at->image++;
}

/* Fills `table`, [tap][width], for the next `count` places. A tap in the padding points at `zeros`. */
INLINE void point_at_windows(const Windows *s, const float *x, const float *zeros, Place *at, i64 count,
                             const float **restrict table, const int width) {
  const Axis d = s->d, h = s->h, w = s->w;
  for (i64 i = 0, run; i < count; i += run) { /* a run is a whole tile inside one line, or else one place */
    i64 left = at->x * w.stride - w.before, reach = (w.kernel - 1) * w.dilation + (count - 1) * w.stride;
    run = !i && at->x + count <= w.output && left >= 0 && left + reach < w.size ? count : 1;
    const float *image = x + at->image * s->batch_step, **entry = table + i;
    for (i64 kz = 0, iz = at->z * d.stride - d.before; kz < d.kernel; kz++, iz += d.dilation)
      for (i64 ky = 0, iy = at->y * h.stride - h.before; ky < h.kernel; ky++, iy += h.dilation) {
        const float *line = image + iz * d.step + iy * h.step;
        u64 size = (u64)iz < d.size && (u64)iy < h.size ? w.size : 0;
        FOR_ROLLED (i64 kx = 0, ix = left; kx < w.kernel; kx++, ix += w.dilation, entry += width) {
          *entry = (u64)ix < size ? line + ix * w.step : zeros;
          if (run > 1)
            FOR_UNROLLED (int j = 1; j < width; j++)
              if (j < run) entry[j] = *entry + j * (size ? w.stride * w.step : 0);
        }
      }
    at->x += run - 1;
    advance(s, at);
  }
}
