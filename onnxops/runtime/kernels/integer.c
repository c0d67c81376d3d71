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
  FOR_ROLLED (i64 k = 0, steps = p->steps; k < steps; k++) add_step(parts, a + 4 * k, stride, w + k * NR, mr, nv, way);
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

enum { SIGN_BIT = 0x80 }; /* flipping it in the bytes and their zero point gives the signedness that `step` takes */

typedef struct {
  const Product *p;
  i64 steps, in_place, threads;
  Grid grid;
} ProductJob;

static void product_task(const void *job, i64 index, void *scratch) {
  const ProductJob *j = job;
  const Product *p = j->p;
  i64 tasks = j->grid.down * j->grid.across, group = index / tasks, size = j->steps * NR;
  Block block = block_of(&j->grid, index % tasks);
  i64 first = group * CEIL_DIV(p->filters, NR) + block.column / NR, count = CEIL_DIV(block.columns, NR);
  i64 tiles = tile_count(block.rows);
  u8 flip = p->image.is_signed != SIGNED_DOT ? SIGN_BIT : 0, zero = *p->image.zero ^ flip;
  i32 *sums = scratch;
  const i64 stride = CEIL_DIV(j->steps, CACHE_LINE / 4) * CACHE_LINE;
  u8 *copy = (u8 *)(sums + MR * SUMS_STRIDE), *wide_copy = copy + MR * stride;
  Panel t = {.steps = j->steps, .run = p->index->run, .way = p->index->way, .zero = SIGNED_DOT ? (i8)zero : zero};
  /* A thread's first tile under some columns fetches their weights, and the rest find them cached. */
  const int starts_thread = ((index + 1) * j->threads - 1) % (tasks * p->groups) < j->threads;
  const int fetches = j->grid.by_columns && (!block.row || starts_thread);
  const Windows *s = &p->image.windows;
  Place at = place_at(s, block.row);
  for (i64 tile = 0, row = block.row, end; tile < tiles; tile++, row = end) {
    end = block.row + tile_start(block.rows, tile + 1);
    t.a = copy, t.a_stride = stride;
    if (j->in_place) t.a_stride = s->w.step, t.a = p->image.x + row * t.a_stride + group * p->channels;
    else copy_windows(&p->image, &at, end - row, group * p->channels, p->channels, copy, t.a_stride);
    if (flip)
      for (i64 i = 0, bytes = (end - row) * t.a_stride; i < bytes; i++) copy[i] ^= SIGN_BIT;
    if (t.way == WIDE) {
      for (i64 i = 0; i < end - row; i++)
        widen_row(t.a + i * t.a_stride, (u32 *)(wide_copy + 2 * i * stride), j->steps);
      t.a = wide_copy, t.a_stride = 2 * stride;
    }
    const int streams = !tile && fetches;
    for (i64 panel = first; panel < first + count; panel++) {
      t.weights = p->weights + panel * size, t.totals = p->totals + panel * NR, t.sums = sums + (panel - first) * NR;
      t.extra = p->extras + p->index->starts[panel], t.extras_end = p->extras + p->index->starts[panel + 1];
      t.steps = streams ? 0 : j->steps; /* then it gets only its start and its extras here */
      const i64 columns = block.columns - (panel - first) * NR;
      if (end - row < MR || columns > NR / 2) panels[end - row - 1](&t);
      else NV == 2 || columns <= LANES ? one_vector(&t) : half_panel(&t);
    }
    t.steps = j->steps, t.sums = sums;
    for (i64 done = 0; streams && done < round_count(count); done++)
      rounds[end - row - 1](&t, p->weights + first * size, round_at(0, count, done));
    i64 column = group * p->filters + block.column;
    p->out.epilogue(p->out.args, (float *)sums, SUMS_STRIDE, row, end - row, column, block.columns);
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
