/* An 8-bit convolution with one filter for each of at least LANES channels. With so few taps, floats are exact. */
#include "bytes.h"

#define MAX_TAPS ((1 << 24) / (255 * 255)) /* a float holds a sum of this many products of bytes exactly */
#define WIDE 4                             /* vectors at a time */
#define TASK_PRODUCTS 65536                /* enough to be worth handing to a thread */
#define EPILOGUE_SUMS 2048                 /* 8 KB go to the epilogue at a time, from L1 */

typedef struct {
  Image image;
  i64 channels;
  const float *weights;
  Output out;
} Depthwise; /* see pack_depthwise */
typedef struct {
  const Depthwise *p;
  i64 rows, inside[MAX_TAPS], copied[MAX_TAPS];
} DepthwiseJob;

INLINE vec load_bytes(const u8 *p, const int is_signed) {
  typedef u8 unsigned_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
  typedef i8 signed_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
  return __builtin_convertvector(is_signed ? __builtin_convertvector(*(const signed_bytes *)p, ivec)
                                           : __builtin_convertvector(*(const unsigned_bytes *)p, ivec),
                                 vec);
}

INLINE void filter(const u8 *x, const i64 *offsets, i64 taps, const float *w, i64 channels, float zero, i32 *sums,
                   const int count, const int is_signed) {
  vec acc[WIDE];
  FOR_UNROLLED (int j = 0; j < count; j++) acc[j] = -zero * load(w + j * LANES);
  FOR_ROLLED (i64 tap = 0; tap < taps; tap++) {
    w += channels;
    FOR_UNROLLED (int j = 0; j < count; j++)
      acc[j] += load_bytes(x + offsets[tap] + j * LANES, is_signed) * load(w + j * LANES);
  }
  FOR_UNROLLED (int j = 0; j < count; j++) ((ivec *)sums)[j] = __builtin_convertvector(acc[j], ivec);
}

/* The sums of `count` windows that are `step` bytes apart. */
INLINE void filter_line(const Depthwise *p, const u8 *x, i64 step, const i64 *offsets, i64 count, i32 *sums,
                        const int is_signed) {
  const float zero = is_signed ? (i8)*p->image.zero : *p->image.zero, *w = p->weights;
  const i64 channels = p->channels, taps = taps_of(&p->image.windows);
  for (i64 i = 0; i < count; i++, x += step, sums += channels) {
    i64 c = 0;
    for (; c + WIDE * LANES <= channels; c += WIDE * LANES)
      filter(x + c, offsets, taps, w + c, channels, zero, sums + c, WIDE, is_signed);
    for (; c < channels; c += LANES) {
      c = MIN(c, channels - LANES);
      filter(x + c, offsets, taps, w + c, channels, zero, sums + c, 1, is_signed);
    }
  }
}

INLINE i64 start_of(const Axis *axis, i64 at) { return (at * axis->stride - axis->before) * axis->step; }

static void depthwise_task(const void *job, i64 index, void *scratch) {
  const DepthwiseJob *j = job;
  const Depthwise *p = j->p;
  const Windows *s = &p->image.windows;
  i64 row = index * j->rows, end = MIN(row + j->rows, places_of(s)), most = CEIL_DIV(EPILOGUE_SUMS, p->channels);
  i32 *sums = scratch;
  u8 *copy = (u8 *)(sums + most * p->channels);
  Place at = place_at(s, row);
  for (i64 count; row < end; row += count) {
    i64 inside = unpadded(&s->d, at.z, 1) && unpadded(&s->h, at.y, 1) ? unpadded(&s->w, at.x, MIN(most, end - row)) : 0;
    const u8 *x = p->image.x + at.image * s->batch_step;
    x += start_of(&s->d, at.z) + start_of(&s->h, at.y) + start_of(&s->w, at.x);
    count = MAX(inside, 1);
    if (inside) at.x += count - 1, advance(s, &at);
    else copy_windows(&p->image, &at, 1, 0, p->channels, copy, 0), x = copy;
    const i64 *offsets = inside ? j->inside : j->copied;
    if (p->image.is_signed) filter_line(p, x, s->w.stride * s->w.step, offsets, count, sums, 1);
    else filter_line(p, x, s->w.stride * s->w.step, offsets, count, sums, 0);
    p->out.epilogue(p->out.args, (float *)sums, p->channels, row, count, 0, p->channels);
  }
}

KERNEL(integer_depthwise, Depthwise) {
  const Axis d = a->image.windows.d, h = a->image.windows.h, w = a->image.windows.w;
  DepthwiseJob job;
  job.p = a, job.rows = CEIL_DIV(TASK_PRODUCTS, a->channels * taps_of(&a->image.windows));
  for (i64 z = 0, tap = 0; z < d.kernel; z++)
    for (i64 y = 0; y < h.kernel; y++)
      for (i64 x = 0; x < w.kernel; x++, tap++) {
        job.inside[tap] = z * d.dilation * d.step + y * h.dilation * h.step + x * w.dilation * w.step;
        job.copied[tap] = tap * a->channels;
      }
  team->parallel(team, depthwise_task, &job, CEIL_DIV(places_of(&a->image.windows), job.rows));
}
