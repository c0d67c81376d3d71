/* Exact products of 8-bit activations and constant weights: convolutions, and matrix products as ones with no window.

   A step takes four bytes of a row, and four weights in each of a panel's NR columns. Most CPUs add their products in
   16 bits. The packer has chosen a way to do that, and has clipped the weights so that it cannot overflow. What it
   clipped off is in `extras`. See lower/integer_weights.py. */
#include "bytes.h"
#include "dot.h"
#include "streams.h"

enum {
  IN_RUNS,  /* sums are widened after `run` steps */
  IN_STEPS, /* after each step, which serves for any run too */
  WIDE,     /* the products themselves have 32 bits, at half the rate. Any bytes fit */
};

typedef struct {
  i32 step, vector, weights[LANES];
} Extra;
typedef struct {
  i32 run, way, starts[];
} Index; /* where each panel's extras start */

typedef struct {
  Image image;
  i64 is_matrix, groups, channels, filters; /* the last two in each group */
  const i32 *weights, *totals;              /* [group][panel][step][NR], and the sum of each column's weights */
  const Index *index;
  const Extra *extras;
  Output out;
} Product;

typedef struct {
  const u8 *a;
  i64 a_stride, steps, run, way;
  const i32 *weights, *totals;
  const Extra *extra, *extras_end;
  i32 zero; /* the activations' zero point */
  i32 *sums;
  const char *ahead; /* where to prefetch from; each step moves it on by `ahead_step` bytes */
  i64 ahead_step;
} Panel;

#define MOST_COLUMNS 1024 /* in a task */
#define SUMS_STRIDE \
  (MOST_COLUMNS + 3 * LINE_FLOATS) /* an odd number of cache lines keeps rows from sharing cache sets */
#define SUM(i, j) ((volatile ivec *)(sums + (i) * SUMS_STRIDE))[j] /* in memory: the registers hold partial sums */

/* The bytes of a row in one step. A wide step has its even terms and then its odd ones, in 16 bits each. */
INLINE i64 step_size(const int way) { return way == WIDE ? 8 : 4; }

static void widen_row(const u8 *from, u32 *to, i64 steps) {
  FOR_VECTORS (i64 k = 0; k < steps; k++) {
    u32 four;
    memcpy(&four, from + 4 * k, 4);
    to[2 * k] = four & 0x00ff00ff, to[2 * k + 1] = four >> 8 & 0x00ff00ff;
  }
}

INLINE void add_step(partial parts[MR][NV], const u8 *a, i64 stride, const i32 *weights, const int mr, const int nv,
                     const int way) {
  /* Weights that the registers cannot hold are loaded again, or the compiler would spill sums. */
  const volatile pairs *stored = (const volatile pairs *)weights;
  const int wide = way == WIDE, held = way == IN_STEPS && mr == MR ? NV - 1 : NV;
  FOR_UNROLLED (int odd = 0; odd <= wide; odd++) {
    pairs w[NV];
    FOR_UNROLLED (int j = 0; j < MIN(nv, held); j++) w[j] = stored[j];
    FOR_UNROLLED (int j = 0; j < nv * wide; j++) w[j] = (odd ? w[j] : w[j] << 8) >> 8;
    EACH_SUM (i, j) {
      i32 word;
      memcpy(&word, a + i * stride + 4 * odd, 4);
      const ivec terms = (ivec){0} + word;
      if (j >= held) w[j] = stored[j];
      if (way == IN_RUNS) parts[i][j] = step(parts[i][j], terms, (ivec)w[j]);
      else {
        ivec products = wide ? pair_products((pairs)terms, w[j]) : widened(step((partial){0}, terms, (ivec)w[j]));
        parts[i][j] = (partial)((ivec)parts[i][j] + products);
      }
      KEEP(parts[i][j]);
    }
  }
}

INLINE ivec total_of(partial part, const int way) { return way == IN_RUNS ? widened(part) : (ivec)part; }

INLINE void add_run(i32 *sums, const u8 *a, i64 stride, const i32 *w, i64 steps, const int mr, const int nv,
                    const int way) {
  partial parts[MR][NV] = {0};
  add_step(parts, a, stride, w, mr, nv, way);
  FOR_ROLLED (i64 k = 1; k < steps; k++) add_step(parts, a + step_size(way) * k, stride, w + k * NR, mr, nv, way);
  EACH_SUM (i, j) SUM(i, j) += total_of(parts[i][j], way);
}

INLINE void panel_body(const Panel *p, const int mr, const int nv, const int way) {
  const u8 *a = p->a;
  const i32 *w = p->weights;
  const i64 stride = p->a_stride;
  i32 *sums = p->sums;
  ivec start[NV];
  FOR_UNROLLED (int j = 0; j < nv; j++) start[j] = -p->zero * ((const ivec *)p->totals)[j];
#if DOT
  partial parts[MR][NV];
  EACH_SUM (i, j) parts[i][j] = start[j];
  const char *ahead = p->ahead;
  FOR_ROLLED (i64 k = 0, steps = p->steps, ahead_step = p->ahead_step; k < steps; k++, ahead += ahead_step) {
    if (nv == NV) __builtin_prefetch(ahead, 0, 2); /* to L2 */
    add_step(parts, a + 4 * k, stride, w + k * NR, mr, nv, way);
  }
  EACH_SUM (i, j) SUM(i, j) = parts[i][j];
#else
  const i64 run = way == IN_RUNS ? p->run : p->steps;
  EACH_SUM (i, j) SUM(i, j) = start[j];
  for (i64 left = p->steps; left > 0; left -= run, a += step_size(way) * run, w += run * NR)
    add_run(sums, a, stride, w, MIN(run, left), mr, nv, way);
#endif
  for (const Extra *extra = p->extra, *end = p->extras_end; extra < end; extra++)
    add_run(sums + extra->vector * LANES, p->a + step_size(way) * extra->step, stride, extra->weights, 1, mr, 1, way);
}

/* Adds a round's steps to a tile's sums. The panels take turns of TURN_STEPS, but one row takes all at once. */
enum { TURN_STEPS = MAX(256 / NR, 8) };
INLINE void add_round(const Panel *p, const i32 *weights, Round round, const int mr, const int way) {
  const int together = mr == 1 ? STREAMS : 1, nv = NV;
  const i64 steps = p->steps, stride = p->a_stride, turn = together > 1 ? steps : TURN_STEPS;
  const u8 *a = p->a;
  const void *b[STREAMS];
  FOR_UNROLLED (int s = 0; s < STREAMS; s++) b[s] = weights + panel_of(round, s) * steps * NR;
  for (i64 start = 0; start < steps; start += turn) {
    const i64 end = MIN(start + turn, steps);
    i64 ahead = (together > 1 ? start : start + turn) * NR * sizeof(i32);
    FOR_ROLLED (i64 first = 0; first < round.live; first += together) {
      partial parts[STREAMS][MR][NV] = {0};
      FOR_ROLLED (i64 k = start; k < end; k++, ahead += NR * sizeof(i32) * together / STREAMS) {
        if (ahead % (NR * sizeof(i32)) == 0) prefetch_streams(b, ahead, NR * sizeof(i32));
        FOR_UNROLLED (int s = 0; s < together; s++)
          add_step(parts[s], a + step_size(way) * k, stride, (const i32 *)b[first + s] + k * NR, mr, nv, way);
      }
      FOR_UNROLLED (int s = 0; s < together; s++) {
        i32 *sums = p->sums + panel_of(round, first + s) * NR;
        if (first + s < round.live)
          EACH_SUM (i, j) SUM(i, j) += total_of(parts[s][i][j], way);
      }
    }
  }
}

/* With DOT all sums have 32 bits, so one run does it all. */
#define HEIGHT(mr) \
  static void panel_##mr(const Panel *p) { \
    if (DOT || p->way == IN_RUNS) panel_body(p, mr, NV, IN_RUNS); \
    else p->way == WIDE ? panel_body(p, mr, NV, WIDE) : panel_body(p, mr, NV, IN_STEPS); \
  } \
  static void round_##mr(const Panel *p, const i32 *weights, Round round) { \
    if (DOT) add_round(p, weights, round, mr, IN_RUNS); \
    else p->way == WIDE ? add_round(p, weights, round, mr, WIDE) : add_round(p, weights, round, mr, IN_STEPS); \
  }
HEIGHT(1);
HEIGHT(2);
HEIGHT(3);
HEIGHT(4);
HEIGHT(5);
HEIGHT(6);
static void (*const panels[MR])(const Panel *) = {panel_1, panel_2, panel_3, panel_4, panel_5, panel_6};
static void (*const rounds[MR])(const Panel *, const i32 *, Round) = {round_1, round_2, round_3,
                                                                      round_4, round_5, round_6};

/* For a whole tile of a layer with few filters, or of a last panel, which has zeros in its other vectors. */
#define NARROW(name, nv) \
  static void name(const Panel *p) { \
    if (DOT || p->way == IN_RUNS) panel_body(p, MR, nv, IN_RUNS); \
    else p->way == WIDE ? panel_body(p, MR, nv, WIDE) : panel_body(p, MR, nv, IN_STEPS); \
  }
NARROW(one_vector, 1);
NARROW(half_panel, NV / 2);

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
    const i64 left = at->x * w.stride - w.before, line = w.kernel * channels;
    i64 start = 0, end = w.kernel; /* the taps of a row that are not in the padding */
    while (start < end && left + start * w.dilation < 0) start++;
    while (start < end && left + (end - 1) * w.dilation >= w.size) end--;
    const i64 joined = w.step * w.dilation == channels ? end - start : 1;
    u8 *to = rows;
    together = MAX(unpadded(&w, at->x, count), 1);
    for (i64 kz = 0, iz = at->z * d.stride - d.before; kz < d.kernel; kz++, iz += d.dilation)
      for (i64 ky = 0, iy = at->y * h.stride - h.before; ky < h.kernel; ky++, iy += h.dilation, to += line) {
        if ((u64)iz >= d.size || (u64)iy >= h.size) {
          for (i64 i = 0; i < together; i++) memset(to + i * stride, *image->zero, line);
          continue;
        }
        if (start) memset(to, *image->zero, start * channels);
        if (end < w.kernel) memset(to + end * channels, *image->zero, line - end * channels);
        const u8 *from = x + iz * d.step + iy * h.step + left * w.step;
        for (i64 kx = start; kx < end; kx += joined)
          copy_runs(to + kx * channels, stride, from + kx * w.dilation * w.step, w.stride * w.step, together,
                    joined * channels);
      }
    at->x += together - 1;
    advance(&image->windows, at);
  }
}

typedef struct {
  const Product *p;
  i64 steps, in_place, threads;
  Grid grid;
} ProductJob;

/* The sums of one tile under `columns` columns, from the panel `first` on. If it `streams`, it fetches their weights.
 */
INLINE void multiply_tile(const Product *p, Panel *t, i64 rows, i64 first, i64 columns, int streams) {
  const i64 steps = t->steps, size = steps * NR, count = CEIL_DIV(columns, NR);
  i32 *sums = t->sums;
  t->steps = streams ? 0 : steps; /* then a panel gets only its start and its extras here */
  for (i64 panel = first; columns > 0; panel++, columns -= NR, t->sums += NR) {
    t->weights = p->weights + panel * size, t->totals = p->totals + panel * NR;
    t->extra = p->extras + p->index->starts[panel], t->extras_end = p->extras + p->index->starts[panel + 1];
    if (rows < MR || columns > NR / 2) panels[rows - 1](t);
    else NV == 2 || columns <= LANES ? one_vector(t) : half_panel(t);
    t->ahead += steps * t->ahead_step;
  }
  t->steps = steps, t->sums = sums;
  for (i64 done = 0; streams && done < round_count(count); done++)
    rounds[rows - 1](t, p->weights + first * size, round_at(0, count, done));
}

/* Narrow tiles go several at a time, as a strip, through the copy of their windows and through the epilogue. */
enum { STRIP_BYTES = 24576, STRIP_TILES = 8 };

static void product_task(const void *job, i64 index, void *scratch) {
  const ProductJob *j = job;
  const Product *p = j->p;
  const i64 tasks = j->grid.down * j->grid.across, group = index / tasks;
  const Block block = block_of(&j->grid, index % tasks);
  const i64 first = group * CEIL_DIV(p->filters, NR) + block.column / NR, tiles = tile_count(block.rows);
  const u8 flip = flip_of(&p->image), zero = *p->image.zero ^ flip;
  const i64 stride = CEIL_DIV(j->steps, CACHE_LINE / 4) * CACHE_LINE;
  const i64 fitting = STRIP_BYTES / (MR * (stride + 4 * block.columns));
  const i64 strip = fitting >= STRIP_TILES ? STRIP_TILES : fitting >= STRIP_TILES / 2 ? STRIP_TILES / 2 : 1;
  i32 *sums = scratch;
  u8 *copy = (u8 *)(sums + strip * MR * SUMS_STRIDE), *wide_copy = copy + strip * MR * stride;
  Panel t = {.steps = j->steps, .run = p->index->run, .way = p->index->way, .zero = SIGNED_DOT ? (i8)zero : zero};
  /* A thread's first tile under some columns fetches their weights, and the rest find them cached. */
  const int starts_thread = ((index + 1) * j->threads - 1) % (tasks * p->groups) < j->threads;
  const int fetches = j->grid.by_columns && (!block.row || starts_thread);
  /* Meanwhile all those tiles share out the prefetching of the next columns. */
  const i64 size = CEIL_DIV(block.columns, NR) * j->steps;
  t.ahead_step = j->grid.by_columns ? MIN(CEIL_DIV(NR * sizeof(i32), tile_count(j->grid.m)), CACHE_LINE) : 0;
  t.ahead = (const char *)(p->weights + (first * j->steps + size) * NR) + block.row / MR * size * t.ahead_step;
  const Windows *s = &p->image.windows;
  Place at = place_at(s, block.row);
  for (i64 tile = 0, start = 0; tile < tiles;) {
    const i64 row = block.row + start, rows = tile_start(block.rows, MIN(tile + strip, tiles)) - start;
    const u8 *a = copy;
    t.a_stride = stride;
    if (j->in_place) t.a_stride = s->w.step, a = p->image.x + row * t.a_stride + group * p->channels;
    else copy_windows(&p->image, &at, rows, group * p->channels, p->channels, copy, stride);
    if (flip)
      for (i64 i = 0; i < rows * stride; i++) copy[i] ^= SIGN_BIT;
    if (t.way == WIDE) {
      for (i64 i = 0; i < rows; i++) widen_row(a + i * t.a_stride, (u32 *)(wide_copy + 2 * i * stride), j->steps);
      a = wide_copy, t.a_stride = 2 * stride;
    }
    for (i64 done = 0, height; done < rows; done += height, start += height, tile++) {
      height = tile_start(block.rows, tile + 1) - start;
      t.a = a + done * t.a_stride, t.sums = sums + done * SUMS_STRIDE;
      multiply_tile(p, &t, height, first, block.columns, !tile && fetches);
    }
    p->out.epilogue(p->out.args, (float *)sums, SUMS_STRIDE, row, rows, group * p->filters + block.column,
                    block.columns);
  }
}

/* As `cut` has them for floats. */
enum {
  TASK_WEIGHT_BYTES = LANES * 24576,        /* that a task reads from L2 for each of its tiles: 384 KB with AVX-512 */
  BYTE_TASK_COST_LOG2 = TASK_COST_LOG2 + 2, /* a lane does four multiply-adds at once */
  BYTE_TASKS_PER_THREAD = 16,
};

KERNEL(integer_product, Product) {
  i64 m = places_of(&a->image.windows), n = a->filters, k = taps_of(&a->image.windows) * a->channels;
  if (!m) return;
  i64 panel_count = CEIL_DIV(n, NR), worth = MAX(m, MIN_COST_ROWS) * n * k >> BYTE_TASK_COST_LOG2;
  i64 tasks = MAX(MIN(worth, team->threads > 1 ? BYTE_TASKS_PER_THREAD * team->threads : 1) / a->groups, 1);
  Grid g = {m, n, .by_columns = n * k > m * a->channels};
  g.across = CEIL_DIV(panel_count, MAX(MIN(TASK_WEIGHT_BYTES / (k * NR), MOST_COLUMNS / NR), 1));
  g.down = MIN(CEIL_DIV(tasks, g.across), CEIL_DIV(m, 2 * MR));
  g.rows = CEIL_DIV(m, g.down * MR) * MR;
  g.down = CEIL_DIV(m, g.rows);
  g.across = MIN(MAX(g.across, tasks / 2 / g.down), panel_count);
  i64 multiple = m <= FEW_ROWS && panel_count >= 2 * STREAMS * team->threads ? STREAMS : 1;
  g.columns = CEIL_DIV(panel_count, g.across * multiple) * multiple * NR;
  g.across = CEIL_DIV(n, g.columns);
  ProductJob job = {a, CEIL_DIV(k, 4), a->is_matrix && k % 4 == 0 && a->image.is_signed == SIGNED_DOT, team->threads,
                    g};
  team->parallel(team, product_task, &job, a->groups * g.down * g.across);
}
