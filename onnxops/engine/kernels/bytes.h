/* Windows over 8-bit images, whose padding holds the zero point. */
#pragma once
#include "window.h"

typedef struct { Windows windows; const u8 *x; i64 is_signed; const u8 *zero; } Image;

/* The windows of a first layer are runs of a few bytes, too short to be worth a call. */
INLINE void copy_run(u8 *to, const u8 *from, i64 size) {
  if (size < 8 || size > 32) memcpy(to, from, size);
  else if (size < 16) memcpy(to, from, 8), memcpy(to + size - 8, from + size - 8, 8);
  else memcpy(to, from, 16), memcpy(to + size - 16, from + size - 16, 16);
}

/* Copies `channels` channels, from `first` on, of each tap of the window at `at`. */
static void copy_window(const Image *image, const Place *at, i64 first, i64 channels, u8 *to) {
  const Axis d = image->windows.d, h = image->windows.h, w = image->windows.w;
  const u8 *x = image->x + at->image * image->windows.batch_step + first;
  i64 left = at->x * w.stride - w.before;
  int joined = w.step * w.dilation == channels && left >= 0 && left + (w.kernel - 1) * w.dilation < w.size;
  i64 runs = joined ? 1 : w.kernel, size = joined ? w.kernel * channels : channels;
  for (i64 kz = 0, iz = at->z * d.stride - d.before; kz < d.kernel; kz++, iz += d.dilation)
    for (i64 ky = 0, iy = at->y * h.stride - h.before; ky < h.kernel; ky++, iy += h.dilation)
      for (i64 kx = 0, ix = left; kx < runs; kx++, ix += w.dilation, to += size)
        if ((u64)iz < d.size && (u64)iy < h.size && (u64)ix < w.size)
          copy_run(to, x + iz * d.step + iy * h.step + ix * w.step, size);
        else memset(to, *image->zero, size);
}
