/* An 8-bit convolution with one filter for each of at least LANES channels. */
#include "bytes.h"
#include "dot.h"

enum {
  MAX_TAPS = (1 << 24) / (255 * 255), /* EXACT_DEPTH in lower/integer.py */
  WIDE = 4,                           /* vectors at a time */
  TASK_PRODUCTS = 65536,              /* enough to be worth handing to a thread */
  EPILOGUE_SUMS = 2048,               /* 8 KB go to the epilogue at a time, from L1 */
};

typedef struct {
  Image image;
  i64 channels;
  const i32 *weights;
  Output out;
} Depthwise; /* see pack_depthwise */
typedef struct {
  const Depthwise *p;
  i64 rows, inside[MAX_TAPS];
} DepthwiseJob;

/* Adds bytes times weights. Signed bytes have 128 added, so that the upper half of each lane is 0. */
INLINE ivec add_tap(ivec sums, const u8 *x, const i32 *w, const int is_signed) {
  typedef u8 some_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
  const ivec terms = __builtin_convertvector(*(const some_bytes *)x ^ (u8)(is_signed * 128), ivec);
#ifdef X86
  return pair_step(sums, terms, *(const ivec *)w);
#else
  return sums + terms * *(const ivec *)w;
#endif
}

INLINE void filter(const u8 *x, const i64 *offsets, i64 taps, const i32 *w, i64 channels, i32 zero, i32 *sums,
                   const int count, const int is_signed) {
  ivec acc[WIDE] = {0};
  const i32 *totals = w;
  FOR_ROLLED (i64 tap = 0; tap < taps; tap++) {
    w += channels;
    FOR_UNROLLED (int j = 0; j < count; j++)
      acc[j] = add_tap(acc[j], x + offsets[tap] + j * LANES, w + j * LANES, is_signed);
  }
  FOR_UNROLLED (int j = 0; j < count; j++) ((ivec *)sums)[j] = acc[j] - zero * ((const ivec *)totals)[j];
}

/* The sums of `count` windows that are `step` bytes apart. */
INLINE void filter_line(const Depthwise *p, const u8 *x, i64 step, const i64 *offsets, i64 count, i32 *sums,
                        const int is_signed) {
  const i32 zero = *p->image.zero ^ is_signed * 128, *w = p->weights;
  const i64 channels = p->channels, taps = taps_of(&p->image.windows);
  for (i64 i = 0; i < count; i++, x += step, sums += channels) {
    i64 c = 0;
#define FILTER(vectors) filter(x + c, offsets, taps, w + c, channels, zero, sums + c, vectors, is_signed)
    for (; c + WIDE * LANES <= channels; c += WIDE * LANES) FILTER(WIDE);
    if (c + 2 * LANES <= channels) FILTER(2), c += 2 * LANES;
    for (; c < channels; c += LANES) c = MIN(c, channels - LANES), FILTER(1);
  }
}

INLINE i64 start_of(const Axis *axis, i64 at) { return at * axis->stride - axis->before; }

/* For a window at an edge: as `inside`, but with `outside` for each tap that lies in the padding. */
INLINE void offsets_at_edge(const Windows *s, Place at, const i64 *inside, i64 outside, i64 *offsets) {
  FOR_ROLLED (i64 kz = 0, z = start_of(&s->d, at.z); kz < s->d.kernel; kz++, z += s->d.dilation)
    FOR_ROLLED (i64 ky = 0, y = start_of(&s->h, at.y); ky < s->h.kernel; ky++, y += s->h.dilation) {
      const u64 size = (u64)z < s->d.size && (u64)y < s->h.size ? s->w.size : 0;
      FOR_SCALARS (i64 kx = 0, x = start_of(&s->w, at.x); kx < s->w.kernel; kx++, x += s->w.dilation, inside++)
        *offsets++ = (u64)x < size ? *inside : outside;
    }
}

static void depthwise_task(const void *job, i64 index, void *scratch) {
  const DepthwiseJob *j = job;
  const Depthwise *p = j->p;
  const Windows windows = p->image.windows, *s = &windows;
  const i64 channels = p->channels, most = CEIL_DIV(EPILOGUE_SUMS, channels);
  const i64 end = MIN((index + 1) * j->rows, places_of(s));
  i32 *sums = scratch;
  const u8 *padding = memset(sums + most * channels, *p->image.zero, channels);
  Place at = place_at(s, index * j->rows);
  for (i64 row = index * j->rows, rows; (rows = MIN(most, end - row)) > 0; row += rows) {
    for (i64 done = 0, count; done < rows; done += count, at.x += count - 1, advance(s, &at)) {
      const i64 inside = unpadded(&s->w, at.x, rows - done), step = s->w.stride * s->w.step;
      const u8 *x = p->image.x + at.image * s->batch_step + start_of(&s->d, at.z) * s->d.step +
                    start_of(&s->h, at.y) * s->h.step + start_of(&s->w, at.x) * s->w.step;
      const int is_inside = inside && unpadded(&s->d, at.z, 1) && unpadded(&s->h, at.y, 1);
      i64 at_edge[MAX_TAPS];
      if (!is_inside) offsets_at_edge(s, at, j->inside, (i64)padding - (i64)x, at_edge);
      const i64 *offsets = is_inside ? j->inside : at_edge;
      count = is_inside ? inside : 1;
      if (p->image.is_signed) filter_line(p, x, step, offsets, count, sums + done * channels, 1);
      else filter_line(p, x, step, offsets, count, sums + done * channels, 0);
    }
    p->out.epilogue(p->out.args, (float *)sums, channels, row, rows, 0, channels);
  }
}

KERNEL(integer_depthwise, Depthwise) {
  const Axis d = a->image.windows.d, h = a->image.windows.h, w = a->image.windows.w;
  DepthwiseJob job;
  job.p = a, job.rows = CEIL_DIV(TASK_PRODUCTS, a->channels * taps_of(&a->image.windows));
  for (i64 z = 0, tap = 0; z < d.kernel; z++)
    for (i64 y = 0; y < h.kernel; y++)
      for (i64 x = 0; x < w.kernel; x++, tap++)
        job.inside[tap] = z * d.dilation * d.step + y * h.dilation * h.step + x * w.dilation * w.step;
  team->parallel(team, depthwise_task, &job, CEIL_DIV(places_of(&a->image.windows), job.rows));
}
