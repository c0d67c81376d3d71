/* The inner loops of gemm.h, one for each size of a tile. They take long to compile, so all kernels share them. */
#include "gemm.h"

INLINE void tile_body(const Tile *t, const int mr, const int nv) {
  vec acc[MR][NV] = {0};
  FOR_UNROLLED (int i = 0; i < mr; i++)
    FOR_UNROLLED (int j = 0; j < nv * LANES; j += LINE_FLOATS) {
      __builtin_prefetch(t->c + i * t->stride + j, 1);
      if (t->residual) __builtin_prefetch(t->residual + i * t->residual_stride + j);
    }
  const weight *b = t->b;
  const char *ahead = t->ahead;
  const i64 depth = t->depth, step = t->ahead_step, apart = t->ahead_apart;
  for (const real *const *rows = t->rows, *const *end = rows + t->taps * MR; rows < end; rows += MR) {
    if (!rows[0]) {
      b += depth * NR;
      continue;
    }
    const real *a[MR];
    FOR_UNROLLED (int i = 0; i < mr; i++) a[i] = rows[i] + t->offset + depth;
#define TERM(k) \
  { \
    vec w[NV]; \
    FOR_UNROLLED (int j = 0; j < nv; j++) w[j] = load_weights(b + j * LANES); \
    EACH_SUM (i, j) acc[i][j] += splat(a[i][k]) * w[j]; \
    EACH_SUM (i, j) PIN(acc[i][j]); \
    b += NR; \
  }
    i64 k = -depth; /* it counts up to 0 from the runs' ends, which saves a register */
    FOR_ROLLED (; k <= -UNROLLED; k += UNROLLED, ahead += step) {
      /* A tile of one vector has no loads to spare for this. */
      FOR_UNROLLED (int line = 0; line < (nv > 1) * AHEAD_BYTES; line += CACHE_LINE)
        FOR_UNROLLED (int part = 0; part < AHEAD_PARTS; part++)
          __builtin_prefetch(ahead + part * apart + line, 0, 2); /* to L2 */
      TERM(k);
      TERM(k + 1);
      TERM(k + 2);
      TERM(k + 3);
    }
    FOR_ROLLED (; k < 0; k++) TERM(k);
  }
  if (t->resume)
    EACH_SUM (i, j) acc[i][j] += load(t->c + i * t->stride + j * LANES);
  if (t->bias)
    EACH_SUM (i, j) acc[i][j] += load(t->bias + j * LANES);
  if (t->residual)
    EACH_SUM (i, j) acc[i][j] += load(t->residual + i * t->residual_stride + j * LANES);
  if (t->clamp) clamp(t->clamp, (vec *)acc, mr * NV);
  real *c = t->c;
  const i64 stride = t->stride;
  EACH_SUM (i, j) store(c + i * stride + j * LANES, acc[i][j]);
}

#define TILE(mr, nv) \
  static void tile_##mr##_##nv(const Tile *t) { tile_body(t, mr, nv); }
#define TILES(nv) TILE(1, nv) TILE(2, nv) TILE(3, nv) TILE(4, nv) TILE(5, nv) TILE(6, nv)
#define NAMES(nv) {tile_1_##nv, tile_2_##nv, tile_3_##nv, tile_4_##nv, tile_5_##nv, tile_6_##nv}
TILES(1);
TILES(2);
#if NV == 4
TILES(3);
TILES(4);
static const Tiles all = {NAMES(1), NAMES(2), NAMES(3), NAMES(4)};
#else
static const Tiles all = {NAMES(1), NAMES(2)};
#endif

EXPORT const Tiles *shared_tiles(void) { return &all; }
