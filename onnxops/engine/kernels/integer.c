/* Exact products of 8-bit activations and constant weights: convolutions, and matrix products as ones with no window.

   A step multiplies four bytes of a row by four weights in each of a panel's NR columns. With a dot-product
   instruction (DOT) the sums are 32 bits wide from the start. Without, they are kept in 16 bits for `run` steps and then
   widened, and the packer has clipped the weights so that they cannot overflow. What it clipped off is in `extras`.
   See lower/integer_weights.py. */
#include "gemm.h"

typedef i16 pairs __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef u16 unsigned_pairs __attribute__((vector_size(LANES * 4)));

/* KEEP stops the compiler from reordering integer sums, which it does until it is out of registers. */
#if defined(__AVX512BW__) || defined(__AVX2__) && LANES == 8
#define KEEP(v) __asm__("" : "+v"(v))
typedef char bytes __attribute__((vector_size(LANES * 4)));
#if LANES == 16
#define X86(name) __builtin_ia32_##name##512
#else
#define X86(name) __builtin_ia32_##name##256
#endif
#else
#define KEEP(v)
#endif

#if DOT
typedef ivec partial;
INLINE ivec widened(partial sums) { return sums; }
INLINE partial step(partial sums, ivec a, ivec w) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(w));
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(w));
#else
  UNROLL for (int i = 0; i < 32; i += 8) sums += (SIGNED_DOT ? a << i >> 24 : a << i >> 24 & 255) * (w << i >> 24);
#endif
  return sums;
}
#elif defined(X86)
typedef pairs partial;
INLINE ivec widened(partial sums) { return X86(pmaddwd)(sums, (pairs){0} + 1); }
INLINE partial step(partial sums, ivec a, ivec w) { return sums + X86(pmaddubsw)((bytes)a, (bytes)w); }
#else
typedef pairs partial;
INLINE ivec widened(partial sums) { return ((ivec)sums << 16 >> 16) + ((ivec)sums >> 16); }
INLINE partial step(partial sums, ivec a, ivec w) {
  return sums + ((pairs)a & 255) * ((pairs)w << 8 >> 8) + (pairs)((unsigned_pairs)a >> 8) * ((pairs)w >> 8);
}
#endif

typedef struct { i32 step, weights[NR]; } Extra;
typedef struct { i32 run, starts[]; } Index;  /* where each panel's extras start */
typedef struct { i64 size, step, kernel, stride, dilation, before, output; } Axis;

typedef struct {
  i64 batch, groups, channels, filters;  /* the last two in each group */
  Axis axes[3];
  const u8 *x;
  i64 batch_step, is_signed;
  const u8 *zero;
  const i32 *weights, *totals;  /* [group][panel][step][NR], and the sum of each column's weights */
  const Index *index;
  const Extra *extras;
  Output out;
} Product;

typedef struct {
  const u8 *a;
  i64 a_stride, steps, run;
  const i32 *weights, *totals;
  const Extra *extra, *extras_end;
  const char *ahead;  /* fetched into cache meanwhile, `ahead_step` bytes for each run */
  i64 ahead_step;
  i32 zero, *c;  /* `zero` is the activations' zero point */
  i64 stride;
} Panel;

#define EACH_SUM UNROLL for (int i = 0; i < mr; i++) UNROLL for (int j = 0; j < NV; j++)

INLINE void add_step(partial sums[MR][NV], const u8 *a, i64 stride, const i32 *weights, const int mr) {
  ivec w[NV];
  UNROLL for (int j = 0; j < NV; j++) w[j] = ((const ivec *)weights)[j];
  UNROLL for (int i = 0; i < mr; i++) {
    i32 four;
    memcpy(&four, a + i * stride, 4);
    UNROLL for (int j = 0; j < NV; j++) {
      sums[i][j] = step(sums[i][j], (ivec){0} + four, w[j]);
      KEEP(sums[i][j]);
    }
  }
}

INLINE void add_run(volatile ivec totals[MR][NV], const u8 *a, i64 stride, const i32 *w, i64 steps, const int mr) {
  partial sums[MR][NV] = {0};
  add_step(sums, a, stride, w, mr);
  _Pragma("nounroll") for (i64 k = 1; k < steps; k++) add_step(sums, a + 4 * k, stride, w + k * NR, mr);
  EACH_SUM totals[i][j] += widened(sums[i][j]);
}

INLINE void panel_body(const Panel *p, const int mr) {
  volatile ivec totals[MR][NV] __attribute__((aligned(64)));  /* in memory, as the registers hold the partial sums */
  EACH_SUM totals[i][j] = -p->zero * ((const ivec *)p->totals)[j];
  const u8 *a = p->a;
  const i32 *w = p->weights;
  const char *ahead = p->ahead;
  const i64 stride = p->a_stride, run = p->run, ahead_step = p->ahead_step;
  for (i64 left = p->steps; left > 0; left -= run, a += 4 * run, w += run * NR, ahead += ahead_step) {
    __builtin_prefetch(ahead, 0, 2);
    add_run(totals, a, stride, w, MIN(run, left), mr);
  }
  for (const Extra *e = p->extra; e < p->extras_end; e++) add_run(totals, p->a + 4 * e->step, stride, e->weights, 1, mr);
  i32 *c = p->c;
  const i64 c_stride = p->stride;
  EACH_SUM ((ivec *)(c + i * c_stride))[j] = totals[i][j];
}

#define PANEL(mr) static void panel_##mr(const Panel *p) { panel_body(p, mr); }
PANEL(1) PANEL(2) PANEL(3) PANEL(4) PANEL(5) PANEL(6)
static void (*const panels[MR])(const Panel *) = {panel_1, panel_2, panel_3, panel_4, panel_5, panel_6};

/* Copies the window of output `row` from the channels at `x`. Padding holds the zero point. */
static void copy_window(const Product *p, const u8 *x, i64 row, u8 *to) {
  const Axis *d = p->axes, *h = d + 1, *w = d + 2;
  i64 left = row % w->output * w->stride - w->before, top = (row /= w->output) % h->output * h->stride - h->before;
  i64 front = (row /= h->output) % d->output * d->stride - d->before;
  int joined = w->step * w->dilation == p->channels && left >= 0 && left + (w->kernel - 1) * w->dilation < w->size;
  i64 runs = joined ? 1 : w->kernel, size = joined ? w->kernel * p->channels : p->channels;
  x += row / d->output * p->batch_step;
  for (i64 kz = 0, iz = front; kz < d->kernel; kz++, iz += d->dilation)
    for (i64 ky = 0, iy = top; ky < h->kernel; ky++, iy += h->dilation)
      for (i64 kx = 0, ix = left; kx < runs; kx++, ix += w->dilation, to += size)
        if ((u64)iz < d->size && (u64)iy < h->size && (u64)ix < w->size)
          memcpy(to, x + iz * d->step + iy * h->step + ix * w->step, size);
        else memset(to, *p->zero, size);
}

typedef struct { const Product *p; i64 steps, in_place; Grid grid; } ProductJob;

static void product_task(const void *job, i64 index, void *scratch) {
  const ProductJob *j = job;
  const Product *p = j->p;
  i64 tasks = j->grid.down * j->grid.across, group = index / tasks, size = j->steps * NR;
  Block block = block_of(&j->grid, index % tasks);
  i64 first = group * CEIL_DIV(p->filters, NR) + block.column / NR, count = CEIL_DIV(block.columns, NR);
  i64 tiles = tile_count(block.rows);
  u8 flip = p->is_signed != SIGNED_DOT ? 128 : 0, zero = *p->zero ^ flip;
  i32 *sums = scratch;
  u8 *copy = (u8 *)(sums + MR * count * NR);
  Panel t = {copy, CEIL_DIV(j->steps, 16) * 64, j->steps, p->index->run, .zero = SIGNED_DOT ? (i8)zero : zero,
             .stride = count * NR};
  for (i64 tile = 0, row = block.row, end; tile < tiles; tile++, row = end) {
    end = block.row + tile_start(block.rows, tile + 1);
    if (j->in_place) t.a_stride = p->axes[2].step, t.a = p->x + row * t.a_stride + group * p->channels;
    else for (i64 i = 0; i < end - row; i++) copy_window(p, p->x + group * p->channels, row + i, copy + i * t.a_stride);
    if (flip) for (i64 i = 0, bytes = (end - row) * t.a_stride; i < bytes; i++) copy[i] ^= 128;
    for (i64 panel = first; panel < first + count; panel++) {
      t.weights = p->weights + panel * size, t.totals = p->totals + panel * NR, t.c = sums + (panel - first) * NR;
      t.extra = p->extras + p->index->starts[panel], t.extras_end = p->extras + p->index->starts[panel + 1];
      t.ahead = (const char *)t.weights;
      panels[end - row - 1](&t);
    }
    p->out.epilogue(p->out.args, (float *)sums, t.stride, row, end - row, group * p->filters + block.column, block.columns);
  }
}

#define WEIGHT_BLOCK (LANES * 24576)  /* bytes of weights that a task reads for each of its tiles, from the L2 cache */

KERNEL(integer_product, Product) {
  const Axis *d = a->axes, *h = d + 1, *w = d + 2;
  i64 m = a->batch * d->output * h->output * w->output, n = a->filters;
  i64 k = d->kernel * h->kernel * w->kernel * a->channels, wide = CEIL_DIV(n, NR);
  if (!m || !n) return;
  int plain = m == w->output && m == w->size && w->stride == 1 && !w->before && d->size * h->size == 1
              && !d->before && !h->before && k == a->channels;
  i64 wanted = MAX(MIN(m * n * k >> 19, team->threads > 1 ? 16 * team->threads : 1) / a->groups, 1);
  Grid g = {m, n, .by_columns = n * k > m * a->channels};
  g.across = CEIL_DIV(wide, MAX(MIN(WEIGHT_BLOCK / (k * NR), 1024 / NR), 1));
  g.down = MIN(CEIL_DIV(wanted, g.across), CEIL_DIV(m, 2 * MR));
  g.rows = CEIL_DIV(m, g.down * MR) * MR, g.down = CEIL_DIV(m, g.rows);
  g.across = MIN(MAX(g.across, wanted / 2 / g.down), wide);
  g.columns = CEIL_DIV(wide, g.across) * NR, g.across = CEIL_DIV(n, g.columns);
  ProductJob job = {a, CEIL_DIV(k, 4), plain && k % 4 == 0 && a->is_signed == SIGNED_DOT, g};
  team->parallel(team, product_task, &job, a->groups * g.down * g.across);
}

