/* A matrix times packed weights. */
#include "gemm.h"

typedef struct {
  i64 m, n, k;
  const float *a;
  i64 a_stride;
  const weight *b;
  Output out;
} MatMul;
typedef struct {
  const MatMul *p;
  Grid grid;
} MatMulJob;

static void matmul_task(const void *job, i64 index, void *scratch) {
  const MatMul *p = ((const MatMulJob *)job)->p;
  Block block = block_of(&((const MatMulJob *)job)->grid, index);
  point_at_rows(scratch, p->a + block.row * p->a_stride, p->a_stride, block.rows);
  multiply(scratch, block.rows, 1, p->k, p->b + block.column * p->k, block.columns, &p->out, block.row, block.column);
  finish(&p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(matmul, MatMul) {
  if (!a->m || !a->n) return;
  MatMulJob job = {a, cut(a->m, a->n, a->k, a->k, team->threads)};
  team->parallel(team, matmul_task, &job, job.grid.down * job.grid.across);
}
