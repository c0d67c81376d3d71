/* A matrix times packed weights. */
#include "few_rows.h"

typedef struct {
  i64 m, n, k;
  const real *a;
  i64 a_stride;
  const void *b;
  const i64 *format; /* how b is stored. It is read at run time, so that new weights need no compile */
  i64 from_memory;   /* whether the model's weights are too large to stay in the cores' own caches */
  Output out;
} MatMul;
typedef struct {
  const MatMul *p;
  Grid grid;
} MatMulJob;

/* Defines `name`, the rounds for each format. */
#ifdef DOUBLES
#define ALL_ROUNDS(name, abreast) \
  FLOAT_ROUNDS(name##_float, FLOATS, abreast); \
  static MultiplyRound *const *const name[] = {name##_float}
#else
#define ALL_ROUNDS(name, abreast) \
  FLOAT_ROUNDS(name##_float, FLOATS, abreast); \
  FLOAT_ROUNDS(name##_half, HALVES, abreast); \
  FLOAT_ROUNDS(name##_bfloat, BFLOATS, abreast); \
  static MultiplyRound *const *const name[] = {name##_float, name##_half, name##_bfloat}
#endif
ALL_ROUNDS(rounds, 1);
ALL_ROUNDS(abreast_rounds, 2);

static void matmul_task(const void *job, i64 index, void *scratch) {
  const MatMul *p = ((const MatMulJob *)job)->p;
  Block block = block_of(&((const MatMulJob *)job)->grid, index);
  const Panels b = {p->b + block.column * p->k * size_in(*p->format), *p->format, scratch};
  const real **table = (const real **)(b.wide + DEPTH_BLOCK * NR);
  point_at_rows(table, p->a + block.row * p->a_stride, p->a_stride, block.rows);
  multiply_panels(table, block.rows, 1, p->k, b, block.columns, &p->out, block.row, block.column);
  finish(&p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(matmul, MatMul) {
  if (!a->m || !a->n) return;
  if (a->m <= FEW_ROWS) {
    FewRows rows = {a->m, a->k, a->a, a->a_stride, a->b};
    Shares shares = share_columns(a->n, a->k, 8 * size_in(*a->format), team->threads);
    /* A core with AVX-512 draws a sixth more from memory with eight streams than with four, but less from its L2. */
    const int abreast = VECTOR_BYTES == 64 && a->from_memory && a->m <= MR && a->k > DEPTH_BLOCK;
    MultiplyRound *round = (abreast ? abreast_rounds : rounds)[*a->format][tile_height(a->m) - 1];
    return stream((StreamJob){round, &rows, &a->out, a->m, shares}, team);
  }
  MatMulJob job = {a, cut(a->m, a->n, a->k, a->k, team->threads)};
  team->parallel(team, matmul_task, &job, job.grid.down * job.grid.across);
}
