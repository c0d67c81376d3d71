/* The largest element of each window, or with SUMS their sum. ELEMENT is their type, and START the result of none. */
#include "window.h"

#if FLOATS
typedef Output Result;
#else
typedef struct {
  ELEMENT *data;
  i64 stride;
} Result; /* an epilogue is only for floats */
#define finish(...)
#endif

typedef struct {
  Windows windows;
  i64 channels;
  const ELEMENT *x;
  Result out;
} Pool;
enum { WIDTH = LANES * 4 / sizeof(ELEMENT) };

/* The taps of a window that are not in the padding: how many, the first one's offset, and the step between them. */
typedef struct {
  i64 count, offset, step;
} Taps;

INLINE Taps taps_inside(const Axis *a, i64 window) {
  i64 first = window * a->stride - a->before, over = first + (a->kernel - 1) * a->dilation - a->size;
  i64 early = first < 0 ? CEIL_DIV(-first, a->dilation) : 0, late = over < 0 ? 0 : over / a->dilation + 1;
  return (Taps){a->kernel - early - late, (first + early * a->dilation) * a->step, a->dilation * a->step};
}

#define EACH(i, taps) FOR_ROLLED (i64 i = 0; i < taps.count; i++)

/* Defines a function that pools n channels of one window. */
#define POOL(name, n) \
  INLINE void name(const ELEMENT *x, Taps d, Taps h, Taps w, ELEMENT *y) { \
    typedef ELEMENT channels __attribute__((vector_size(n * sizeof(ELEMENT)), aligned(1))); \
    channels result = (channels){0} + (ELEMENT)START; \
    typedef __typeof__(result > result) bits; \
    bits nans = {0}; \
    EACH (kz, d) \
      EACH (ky, h) \
        EACH (kx, w) { \
          channels v = *(const channels *)(x + kz * d.step + ky * h.step + kx * w.step); \
          bits more = v > result; \
          result = SUMS ? result + v : (channels)((bits)v & more | (bits)result & ~more); \
          nans |= v != v; \
        } \
    *(channels *)y = SUMS ? result : (channels)((bits)result | nans); \
  }
POOL(four_vectors, 4 * WIDTH);
POOL(one_vector, WIDTH);
POOL(one_channel, 1);

#define TASK_TAPS \
  16384.0 /* enough to be worth handing to a thread; a double, so that the divisions do not round down */

INLINE i64 rows_per_task(const Pool *p) {
  return 1 + TASK_TAPS / p->channels / p->windows.d.kernel / p->windows.h.kernel / p->windows.w.kernel;
}

static void pool_task(const void *job, i64 index, void *scratch) {
  const Pool *p = job;
  const Windows *s = &p->windows;
  i64 first = index * rows_per_task(p), end = MIN(first + rows_per_task(p), places_of(s)), n = p->channels;
  Place at = place_at(s, first);
  for (i64 row = first; row < end; row++, advance(s, &at)) {
    Taps d = taps_inside(&s->d, at.z), h = taps_inside(&s->h, at.y), w = taps_inside(&s->w, at.x);
    const ELEMENT *x = p->x + at.image * s->batch_step + d.offset + h.offset + w.offset;
    ELEMENT *y = p->out.data + row * p->out.stride;
    i64 c = 0;
    for (; c + 4 * WIDTH <= n; c += 4 * WIDTH) four_vectors(x + c, d, h, w, y + c);
    for (; c < n && n >= WIDTH; c += WIDTH) one_vector(x + MIN(c, n - WIDTH), d, h, w, y + MIN(c, n - WIDTH));
    for (; c < n; c++) one_channel(x + c, d, h, w, y + c);
  }
  finish(&p->out, first, end - first, 0, n);
}

KERNEL(pool, Pool) {
  if (a->channels) team->parallel(team, pool_task, a, CEIL_DIV(places_of(&a->windows), rows_per_task(a)));
}
