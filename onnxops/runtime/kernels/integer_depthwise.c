/* An 8-bit convolution with one filter for each channel.

   A lane multiplies TERMS pairs at once: four with DOT, two in 16 bits, or else one. So for a run of windows in one
   line, the pixels under TERMS rows of the kernel are first stacked in one word. Each word then serves all the windows
   that cover it. */
#include "bytes.h"
#include "dot.h"

enum {
  MAX_TAPS = 256,         /* as in lower/integer.py */
  MAX_PARTS = 3,          /* see pack_depthwise */
  MAX_SPAN = 56,          /* pixels from a run's first window to the one after its last */
  WIDE = 4,               /* vectors of channels at a time */
  TILE = 8,               /* vectors of sums at a time */
  EPILOGUE_SUMS = 2048,   /* about 8 KB go to the epilogue at a time, from L1 */
  TASK_PRODUCTS = 131072, /* enough to be worth handing to a thread */
};

typedef struct {
  Image image;
  i64 channels;
  const i32 *weights, *parts;
  Output out;
} Depthwise; /* see pack_depthwise */
typedef struct {
  const Depthwise *p;
  i64 places, longest; /* in a task, and in a run */
} DepthwiseJob;

typedef struct {
  i64 count, left;                         /* its windows, and the pixel at which the first starts */
  i64 pixels, pitch;                       /* in a stack, and from one column of taps to the next */
  i64 rows;                                /* of the kernel, through all its planes */
  const u8 *lines[MAX_TAPS];               /* that these read, or null in the padding */
  i64 taps, offsets[MAX_PARTS * MAX_TAPS]; /* the pixels of the stacks that the first window reads */
} Run;

INLINE ivec multiply_add(ivec sums, ivec x, ivec w) {
#if TERMS == 4
  return step(sums, x, w);
#else
  return TERMS == 2 ? pair_step(sums, x, w) : sums + x * w;
#endif
}

/* A byte in each term of a word. */
INLINE i32 in_each_term(u8 byte) { return byte * (TERMS == 4 ? 0x01010101u : TERMS == 2 ? 0x00010001u : 1); }

/* Stacks the pixels from `first` up to `end` of `rows` lines, in `vectors` vectors of n channels from `column` on. */
INLINE void stack(const Image *image, const u8 *const *lines, i64 first, i64 end, i64 column, ivec *to, const int rows,
                  const int vectors, i64 n) {
  const Axis *w = &image->windows.w;
  const i64 start = MIN(MAX(first, 0), end), stop = MIN(end, w->size);
  const i32 flip = in_each_term(flip_of(image));
  const ivec padding = (ivec){0} + (in_each_term(*image->zero) ^ flip);
  const u8 *from[TERMS];
  i64 steps[TERMS], at = first;
  some_bytes zeros[WIDE];
  memset(zeros, *image->zero, sizeof zeros);
  FOR_UNROLLED (int i = 0; i < rows; i++) {
    steps[i] = lines[i] ? w->step : 0;
    from[i] = lines[i] ? lines[i] + start * w->step + column : (const u8 *)zeros;
  }
  FOR_ROLLED (; at < start; at++)
    FOR_UNROLLED (int j = 0; j < vectors; j++) *to++ = padding;
  FOR_ROLLED (; at < stop; at++) {
    FOR_UNROLLED (int j = 0; j < vectors; j++) {
      ivec word = (ivec){0} + flip;
      FOR_UNROLLED (int i = 0; i < rows; i++) word ^= widen_bytes(load_bytes(from[i] + j * LANES, n)) << 32 / TERMS * i;
      *to++ = word;
    }
    FOR_UNROLLED (int i = 0; i < rows; i++) from[i] += steps[i];
  }
  FOR_ROLLED (; at < end; at++)
    FOR_UNROLLED (int j = 0; j < vectors; j++) *to++ = padding;
}

/* The run's sums in those channels. The last tile may go past its end, in the scratch. */
INLINE void filter(const Depthwise *p, const Run *run, i64 column, ivec *stacks, i32 *sums, i64 stride,
                   const int vectors, i64 n) {
  const Axis *w = &p->image.windows.w;
  const int apart = run->pitch < w->dilation, places = TILE / vectors;
  const i64 length = apart ? run->pitch : run->pixels;
  ivec *to = stacks;
  FOR_ROLLED (i64 row = 0; row < run->rows; row += TERMS)
    FOR_ROLLED (i64 done = 0, first = run->left; done < run->pixels; done += length, first += w->dilation) {
      FOR_UNROLLED (int rows = 1; rows <= TERMS; rows++)
        if (rows == MIN(TERMS, run->rows - row))
          stack(&p->image, run->lines + row, first, first + length, column, to, rows, vectors, n);
      to += length * vectors;
    }

  const i64 padded = CEIL_DIV(p->channels, LANES), step = MIN(w->stride, MAX_SPAN) * vectors, taps = run->taps;
  const ivec *totals = (const ivec *)(p->weights + column);
  const u8 zero = *p->image.zero ^ flip_of(&p->image);
  ivec start[WIDE];
  FOR_UNROLLED (int j = 0; j < vectors; j++) start[j] = -(SIGNED_DOT ? (i8)zero : zero) * totals[j];
  FOR_ROLLED (i64 left = run->count; left > 0; left -= places, stacks += places * step) {
    ivec tile[TILE];
    const ivec *weights = totals;
    FOR_UNROLLED (int i = 0; i < TILE; i++) tile[i] = start[i % vectors];
    FOR_ROLLED (i64 tap = 0; tap < taps; tap++) {
      const ivec *x = stacks + run->offsets[tap] * vectors;
      weights += padded;
      FOR_UNROLLED (int i = 0; i < TILE; i++)
        tile[i] = multiply_add(tile[i], x[i / vectors * step + i % vectors], weights[i % vectors]);
    }
    FOR_UNROLLED (int i = 0; i < places; i++, sums += stride)
      FOR_UNROLLED (int j = 0; j < vectors; j++) ((ivec *)sums)[j] = tile[i * vectors + j];
  }
}

INLINE i64 start_of(const Axis *axis, i64 at) { return at * axis->stride - axis->before; }

/* Columns of taps that lie further apart than the run is long are stacked one by one. */
INLINE void start_run(const Depthwise *p, Place at, i64 count, Run *run) {
  const Windows *s = &p->image.windows;
  const u8 *image = p->image.x + at.image * s->batch_step;
  const i64 span = (count - 1) * s->w.stride + 1;
  run->count = count, run->left = start_of(&s->w, at.x), run->rows = run->taps = 0;
  run->pitch = MIN(s->w.dilation, span), run->pixels = span + (s->w.kernel - 1) * run->pitch;
  FOR_ROLLED (i64 kz = 0, z = start_of(&s->d, at.z); kz < s->d.kernel; kz++, z += s->d.dilation)
    FOR_SCALARS (i64 ky = 0, y = start_of(&s->h, at.y); ky < s->h.kernel; ky++, y += s->h.dilation)
      run->lines[run->rows++] = (u64)z < s->d.size && (u64)y < s->h.size ? image + z * s->d.step + y * s->h.step : 0;
  FOR_ROLLED (i64 part = 0; part < *p->parts; part++)
    FOR_ROLLED (i64 row = 0; row < run->rows; row += TERMS)
      FOR_SCALARS (i64 kx = 0; kx < s->w.kernel; kx++)
        run->offsets[run->taps++] = row / TERMS * run->pixels + kx * run->pitch;
}

static void depthwise_task(const void *job, i64 index, void *scratch) {
  const DepthwiseJob *j = job;
  const Depthwise p = *j->p; /* a copy, which stores cannot change */
  const Windows *s = &p.image.windows;
  const i64 end = MIN((index + 1) * j->places, places_of(s));
  const i64 most = CEIL_DIV(EPILOGUE_SUMS, j->longest * WIDE * LANES) * WIDE * LANES;
  const i64 stride = MIN(most, CEIL_DIV(p.channels, LANES) * LANES);
  i32 *sums = scratch;
  ivec *stacks = (ivec *)(sums + (j->longest + TILE) * stride);
  Place at = place_at(s, index * j->places);
  Run run;
  for (i64 row = index * j->places; row < end; row += run.count, at.x += run.count - 1, advance(s, &at)) {
    start_run(&p, at, MIN(MIN(j->longest, end - row), s->w.output - at.x), &run);
    for (i64 first = 0; first < p.channels; first += most) {
      const i64 columns = MIN(most, p.channels - first);
      i64 c = 0;
#define FILTER(vectors, n) filter(&p, &run, first + c, stacks, sums + c, stride, vectors, n)
      FOR_ROLLED (; c + WIDE * LANES <= columns; c += WIDE * LANES) FILTER(WIDE, LANES);
      FOR_ROLLED (; c + LANES <= columns; c += LANES) FILTER(1, LANES);
      if (c < columns) FILTER(1, (columns - c) % LANES);
      p.out.epilogue(p.out.args, (float *)sums, stride, row, run.count, first, columns);
    }
  }
}

KERNEL(integer_depthwise, Depthwise) {
  const Windows *s = &a->image.windows;
  if (!places_of(s)) return;
  const i64 runs = CEIL_DIV(s->w.output, CEIL_DIV(MAX_SPAN, s->w.stride)), longest = CEIL_DIV(s->w.output, runs);
  DepthwiseJob job = {a, CEIL_DIV(TASK_PRODUCTS, a->channels * taps_of(s) * longest) * longest, longest};
  team->parallel(team, depthwise_task, &job, CEIL_DIV(places_of(s), job.places));
}
