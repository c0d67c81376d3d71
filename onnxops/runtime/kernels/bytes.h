/* Windows over 8-bit images, whose padding holds the zero point. */
#pragma once
#include "window.h"

typedef struct {
  Windows windows;
  const u8 *x;
  i64 is_signed;
  const u8 *zero;
} Image;

/* How many windows from `at` on, up to `most`, lie in one line and reach past neither of its ends. */
INLINE i64 unpadded(const Axis *w, i64 at, i64 most) {
  i64 left = at * w->stride - w->before, slack = w->size - 1 - left - (w->kernel - 1) * w->dilation;
  most = MIN(most, w->output - at);
  return left < 0 || slack < 0 ? 0 : slack >= (most - 1) * w->stride ? most : slack / w->stride + 1;
}

/* The windows of an early layer are runs of few bytes, too short to be worth a call. */
INLINE void copy_runs(u8 *to, i64 stride, const u8 *from, i64 step, i64 count, i64 size) {
#define EACH_RUN FOR_SCALARS (; count; count--, to += stride, from += step)
#define BOTH_ENDS(n) EACH_RUN memcpy(to, from, n), memcpy(to + size - n, from + size - n, n)
  if (size < 8 || size > 128) EACH_RUN memcpy(to, from, size);
  else if (size <= 16) BOTH_ENDS(8);
  else if (size <= 32) BOTH_ENDS(16);
  else if (size <= 64) BOTH_ENDS(32);
  else BOTH_ENDS(64);
}

/* Copies `channels` channels, from `first` on, of each tap of the next `count` windows, to rows `stride` apart. */
static void copy_windows(const Image *image, Place *at, i64 count, i64 first, i64 channels, u8 *rows, i64 stride) {
  const Axis d = image->windows.d, h = image->windows.h, w = image->windows.w;
  for (i64 together; count; count -= together, rows += together * stride) {
    const u8 *x = image->x + at->image * image->windows.batch_step + first;
    i64 inside = unpadded(&w, at->x, count), joined = inside && w.step * w.dilation == channels;
    i64 runs = joined ? 1 : w.kernel, size = joined ? w.kernel * channels : channels;
    u8 *to = rows;
    together = MAX(inside, 1);
    for (i64 kz = 0, iz = at->z * d.stride - d.before; kz < d.kernel; kz++, iz += d.dilation)
      for (i64 ky = 0, iy = at->y * h.stride - h.before; ky < h.kernel; ky++, iy += h.dilation)
        for (i64 kx = 0, ix = at->x * w.stride - w.before; kx < runs; kx++, ix += w.dilation, to += size) {
          const u8 *from = x + iz * d.step + iy * h.step + ix * w.step;
          if ((u64)iz < d.size && (u64)iy < h.size && (u64)ix < w.size)
            copy_runs(to, stride, from, w.stride * w.step, together, size);
          else
            for (i64 i = 0; i < together; i++) memset(to + i * stride, *image->zero, size);
        }
    at->x += together - 1;
    advance(&image->windows, at);
  }
}
