/* The heart of matrix products and convolutions: rows of A, read in place, times a packed B.

   B is packed in panels of NR columns, each [depth][NR], with zeros after the last column. A row of A is a list of
   `taps` runs of floats, so a convolution needs no copy of its windows. The order of each sum depends only on its
   length, so how the work is shared out never changes a bit. WEIGHT names how B is stored.

   A size whose comment gives no limit of the hardware is a tuning choice. */
#pragma once
#include "emit.h"
#include "formats.h"

/* A tile of the result is MR rows of NV vectors. Its sums, a row of B and one element of A take 29 of 32 registers,
   or 15 of 16. */
#define MR 6
#define NV (REGISTERS / 8)
#define NR (NV * LANES)

enum { CACHE_LINE = 64, LINE_FLOATS = CACHE_LINE / sizeof(real) };

enum {
  UNROLLED = 4,                                /* terms in one step of a tile's loop */
  STEP_BYTES = UNROLLED * NR * sizeof(weight), /* of B, that a step reads */
  /* While the tiles of one panel run, they prefetch the next. That goes in several parts at once, since memory serves
     several streams faster than one. */
  AHEAD_PARTS = 2,
  AHEAD_BYTES = STEP_BYTES / 2 / AHEAD_PARTS, /* of each part, in a step: two tiles or more fetch it all */
};

typedef struct {
  const real *const *rows; /* [taps][MR]; a tap whose first is null is all zeros */
  i64 taps, depth, offset; /* `offset` floats are skipped in each run */
  const weight *b;
  const char *ahead; /* where to prefetch from; each step moves it on by `ahead_step` bytes */
  i64 ahead_step, ahead_apart;
  real *c;
  i64 stride, resume; /* `resume`: c holds the sums of earlier terms */
  const real *bias, *residual;
  i64 residual_stride;
  const Clamp *clamp;
} Tile;

/* Stops the compiler from starting the next term early, which can run it out of registers. */
#ifdef __aarch64__
#define PIN(v) __asm__ volatile("" ::"w"(v))
#elif !defined(__x86_64__) || VECTOR_BYTES == 64 && !defined(__AVX512F__)
#define PIN(v)
#else
#define PIN(v) __asm__ volatile("" ::"v"(v))
#endif
/* For each vector of a tile. */
#define EACH_SUM(i, j) \
  FOR_UNROLLED (int i = 0; i < mr; i++) \
    FOR_UNROLLED (int j = 0; j < nv; j++)

/* The loops of tiles.c, by vectors and by rows. native.py passes them in when it loads a kernel. */
typedef void (*Tiles[NV][MR])(const Tile *);
static const Tiles *tiles;
EXPORT void use_tiles(const Tiles *shared) { tiles = shared; }

/* A tile whose columns end inside a vector goes through a copy, so that nothing past them is touched. */
static void ragged_tile(const Tile *t, i64 mr, i64 columns) {
  vec sums[MR][NV];
  const Tile whole = {t->rows,  t->taps,       t->depth,       t->offset,    t->b,
                      t->ahead, t->ahead_step, t->ahead_apart, (real *)sums, NR};
  (*tiles)[(columns - 1) / LANES][mr - 1](&whole);
  const Output out = {t->c, t->stride, t->bias, t->residual, t->residual_stride, t->clamp ? *t->clamp : (Clamp){0}};
  FOR_ROLLED (i64 j = 0; j < columns; j += LANES) {
    const i64 n = MIN(LANES, columns - j);
    vec column[MR];
    FOR_UNROLLED (int i = 0; i < MR; i++) column[i] = sums[i][j / LANES];
    if (t->resume)
      FOR_UNROLLED (int i = 0; i < MR; i++)
        if (i < mr) column[i] += load_first(t->c + i * t->stride + j, n);
    emit(&out, column, MR, mr, 0, 1, j, n);
  }
}

/* How many tiles cover m rows, and where each starts. They are as even as can be: a short one runs slowly. */
INLINE i64 tile_count(i64 m) { return CEIL_DIV(m, MR); }
INLINE i64 tile_start(i64 m, i64 tile) {
  i64 count = tile_count(m), spare = count * MR - m;
  return m < 2 * MR || spare > count ? m * tile / count : tile * MR - MAX(tile - (count - spare), 0);
}

/* Fills the table for m rows that are one run each. */
INLINE void point_at_rows(const real **table, const real *a, i64 stride, i64 m) {
  for (i64 tile = 0; tile < tile_count(m); tile++)
    for (i64 i = 0, first = tile_start(m, tile); i < MR; i++) *table++ = a + (first + i) * stride;
}

/* Packs one panel of a B that is known only at run time. `row` and `column` are its strides. */
static __attribute__((unused)) void pack_panel(const weight *b, i64 row, i64 column, i64 k, i64 columns, weight *to) {
  if (columns == NR && column == 1) {
    for (i64 i = 0; i < k; i++) memcpy(to + i * NR, b + i * row, NR * sizeof(weight));
    return;
  }
  if (columns < NR) memset(to, 0, k * NR * sizeof(weight));
  if (column == 1) {
    for (i64 i = 0; i < k; i++) memcpy(to + i * NR, b + i * row, columns * sizeof(weight));
    return;
  }
  typedef weight quad __attribute__((vector_size(4 * sizeof(weight)), aligned(2), may_alias));
  i64 across = row == 1 ? columns / 4 * 4 : 0, down = k / 4 * 4;
  for (i64 j = 0; j < across; j += 4) /* a transposed B goes in blocks of 4 x 4 */
    for (i64 i = 0; i < down; i += 4) {
      quad in[4];
      FOR_UNROLLED (int x = 0; x < 4; x++) in[x] = *(const quad *)(b + (j + x) * column + i);
      FOR_UNROLLED (int y = 0; y < 4; y++)
        *(quad *)(to + (i + y) * NR + j) = (quad){in[0][y], in[1][y], in[2][y], in[3][y]};
    }
  for (i64 i = across < columns ? 0 : down; i < k; i++)
    FOR_SCALARS (i64 j = i < down ? across : 0; j < columns; j++) to[i * NR + j] = b[i * row + j * column];
}

/* Terms taken at a time: 64 KB of a float panel, which stays in cache beside A. It sets the order of each sum. */
#define DEPTH_BLOCK (16384 / NR)

/* The terms in each pass over a long run. */
INLINE i64 depth_step(i64 depth) {
  return depth <= DEPTH_BLOCK ? DEPTH_BLOCK : CEIL_DIV(depth, CEIL_DIV(depth, DEPTH_BLOCK) * UNROLLED) * UNROLLED;
}

/* B, from some panel on. If tiles do not read its format, which takes one tap, each part is first widened into `wide`,
   of DEPTH_BLOCK * NR floats. That is quicker than widening it in every tile. */
typedef struct {
  const void *data;
  i64 format;
  real *wide;
} Panels;

INLINE void widen(i64 format, const void *from, real *to, i64 terms) {
  for (i64 k = 0; k < terms; k++)
    FOR_UNROLLED (int j = 0; j < NR; j += LANES) store(to + k * NR + j, load_as(format, from, k * NR + j));
}

INLINE void multiply_panels(const real *const *table, i64 m, i64 taps, i64 depth, Panels b, i64 n, const Output *out,
                            i64 row, i64 column) {
  const i64 count = tile_count(m), term = NR * size_in(b.format), panel = taps * depth * term;
  /* A long sum goes in several passes, each over whole taps or, with one tap, over a part of its run. */
  const i64 tap_step = CEIL_DIV(taps, MAX(CEIL_DIV(taps * depth, DEPTH_BLOCK), 1));
  const i64 k_step = taps > 1 ? depth : depth_step(depth);
  i64 starts[count + 1];
  for (i64 tile = 0; tile <= count; tile++) starts[tile] = tile_start(m, tile);
  Tile t = {.stride = out->stride, .residual_stride = out->residual_stride};
  t.ahead_step = CEIL_DIV(UNROLLED * term, MAX(count, 2) * AHEAD_PARTS);
  for (i64 tap = 0, k = 0, last = 0; !last; taps > 1 ? (tap += tap_step) : (k += k_step)) {
    t.taps = MIN(tap_step, taps - tap);
    t.depth = MIN(k_step, depth - k);
    t.offset = k;
    t.resume = tap || k;
    last = tap + t.taps == taps && k + t.depth == depth;
    t.clamp = last ? &out->clamp : 0;
    const i64 done = (tap * depth + k) * term, size = t.taps * t.depth * term;
    t.ahead_apart = size / AHEAD_PARTS;
    for (i64 j = 0; j < n; j += NR) {
      const i64 columns = MIN(NR, n - j);
      const char *part = b.data + j / NR * panel + done;
      const char *next = j + NR < n ? part + panel : last ? part + size : b.data + done + size; /* to be read next */
      t.b = (const weight *)(b.format == WEIGHT_FORMAT ? part : (const char *)b.wide);
      if (b.format != WEIGHT_FORMAT)
        b.format == HALVES ? widen(HALVES, part, b.wide, t.depth) : widen(BFLOATS, part, b.wide, t.depth);
      t.bias = last && out->bias ? out->bias + column + j : 0;
      for (i64 tile = 0; tile < count; tile++) {
        i64 first = row + starts[tile], mr = starts[tile + 1] - starts[tile];
        t.rows = table + (tile * taps + tap) * MR;
        t.c = out->data + first * out->stride + column + j;
        t.residual = last && out->residual ? out->residual + first * out->residual_stride + column + j : 0;
        t.ahead = next + tile * t.ahead_step * (t.taps * (t.depth / UNROLLED));
        if (columns % LANES) ragged_tile(&t, mr, columns);
        else (*tiles)[columns / LANES - 1][mr - 1](&t);
      }
    }
  }
}

/* out[row + i][column + j] for i < m and j < n, with the bias, residual and clamp but not the epilogue. `table` is
   [tile][tap][MR], and `b` is the panel that starts at `column`. */
static __attribute__((unused)) void multiply(const real *const *table, i64 m, i64 taps, i64 depth, const weight *b,
                                             i64 n, const Output *out, i64 row, i64 column) {
  multiply_panels(table, m, taps, depth, (Panels){b, WEIGHT_FORMAT}, n, out, row, column);
}

/* An m x n result, cut into `down` x `across` tasks of `rows` x `columns`. With `by_columns`, tasks count down first.
 */
typedef struct {
  i64 m, n, rows, columns, down, across, by_columns;
} Grid;
typedef struct {
  i64 row, rows, column, columns;
} Block;

enum {
  TASK_A_FLOATS = LANES * 8192, /* the most of A that a task keeps in L2: 512 KB with AVX-512, 256 KB with AVX2 */
  TASK_B_FLOATS = 49152,        /* and of B, where the tasks below read it again: 192 KB */
  TASK_C_FLOATS = 32768,        /* and of the result, which stays in cache for its epilogue: 128 KB */
  MAX_TASK_ROWS = 40 * MR,
  MIN_CACHED = 4,           /* to fit the cache, a task is never cut to fewer tiles or panels than this */
  MIN_SHARED_ROWS = 8 * MR, /* nor, to keep threads busy, to fewer rows */
  MIN_COST_ROWS = 8,        /* fewer rows take as long, since they wait for B to come from memory */
  TASK_COST_LOG2 = 17,      /* of the multiply-adds that make a task worth handing out */
  TASKS_PER_THREAD = 12,    /* at most; several, so that a slow thread can leave some to the others */
  SPARE_PANELS = 8,         /* with this many for each thread, tasks can be rounded up to whole steps of EACH_LONG */
};

/* `reach` is the floats of A that one more row adds. Threads take neighbouring tasks, and so split whichever of A
   and B is larger. */
static Grid cut(i64 m, i64 n, i64 k, i64 reach, i64 threads) {
  k = MAX(k, 1);
  i64 cached_rows = TASK_A_FLOATS / MAX(MIN(reach, DEPTH_BLOCK), 1);
  i64 max_rows = MAX(MIN(cached_rows, MAX_TASK_ROWS) / MR, MIN_CACHED) * MR, panels = CEIL_DIV(n, NR);
  i64 tasks =
      MAX(MIN(MAX(m, MIN_COST_ROWS) * n * k >> TASK_COST_LOG2, threads > 1 ? TASKS_PER_THREAD * threads : 1), 1);
  Grid g = {m, n, .down = CEIL_DIV(m, max_rows), .by_columns = n * k > m * reach};

  g.down = MAX(g.down, MIN(g.by_columns ? CEIL_DIV(tasks, panels) : tasks, CEIL_DIV(m, MIN_SHARED_ROWS)));
  g.rows = CEIL_DIV(m, g.down * MR) * MR;
  g.down = CEIL_DIV(m, g.rows);

  i64 max_panels = MAX(TASK_C_FLOATS / (g.rows * NR), 1);
  if (g.by_columns && g.down > 1) max_panels = MIN(max_panels, MAX(TASK_B_FLOATS / (k * NR), MIN_CACHED));
  g.across = MIN(MAX(CEIL_DIV(tasks, g.down), CEIL_DIV(panels, max_panels)), panels);
  i64 multiple = panels >= SPARE_PANELS * threads ? 4 * LANES : NR;
  g.columns = CEIL_DIV(n, g.across * multiple) * multiple;
  g.across = CEIL_DIV(n, g.columns);
  return g;
}

INLINE Block block_of(const Grid *g, i64 index) {
  i64 row = (g->by_columns ? index % g->down : index / g->across) * g->rows;
  i64 column = (g->by_columns ? index / g->down : index % g->across) * g->columns;
  return (Block){row, MIN(g->rows, g->m - row), column, MIN(g->columns, g->n - column)};
}
