/* Attention: two batched products with a softmax between. */
#include "batched.c"
#include "softmax.h"

enum { QUERY_ROWS = 8 * MR };
typedef struct {
  Product first, second;
  Output after;
  i64 nan_is_zero;
} Attention; /* the scores have no memory */

typedef struct {
  const Attention *p;
  i64 rows, down, stride;
} AttentionJob;

static void attention_task(const void *job, i64 index, void *scratch) {
  const AttentionJob *j = job;
  const Product *first = &j->p->first, *second = &j->p->second;
  const Output *after = &j->p->after;
  i64 batch = index / j->down, query = index % j->down * j->rows, rows = MIN(j->rows, first->m - query);
  i64 row = batch * first->m + query, keys = first->n;
  float *scores = scratch, factors[QUERY_ROWS];
  Matrices at = matrices(first, batch);
  if (keys) {
    product_block(first, &at, at.a + query * first->a.row, first->a.row, scores, j->stride, (Block){0, rows, 0, keys});
    apply(&first->out, scores, j->stride, row, (Block){0, rows, 0, keys});
    for (i64 i = 0; i < rows; i++) factors[i] = exponentials(scores + i * j->stride, scores + i * j->stride, keys);
    for (i64 i = 0; i < rows; i++)
      if (after->epilogue) scale_row(scores + i * j->stride, keys, factors[i]);
      else if (j->p->nan_is_zero && factors[i] != factors[i])
        memset(scores + i * j->stride, 0, keys * 4), factors[i] = 1;
    apply(after, scores, j->stride, row, (Block){0, rows, 0, keys});
  }
  at = matrices(second, batch);
  float *out = at.out + query * second->out.stride;
  Block block = {0, rows, 0, second->n};
  product_block(second, &at, scores, j->stride, out, second->out.stride, block);
  for (i64 i = 0; i < rows && keys && !after->epilogue; i++) /* there are fewer results to scale than scores */
    scale_row(out + i * second->out.stride, second->n, factors[i]);
  apply(&second->out, out, second->out.stride, row, block);
}

KERNEL(attention, Attention) {
  i64 m = a->first.m;
  if (!batches(&a->first) || !m || !a->second.n) return;
  pack(&a->first, &a->second, team);
  AttentionJob job = {a, .stride = (CEIL_DIV(a->first.n, 16) | 1) * 16};
  i64 most = MAX(MIN(QUERY_ROWS, 32768 / job.stride) / MR, 2) * MR;
  job.rows = CEIL_DIV(m, CEIL_DIV(m, most) * MR) * MR, job.down = CEIL_DIV(m, job.rows);
  team->parallel(team, attention_task, &job, batches(&a->first) * job.down);
}
