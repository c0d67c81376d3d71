/* Rows times the weights of their experts. Each run of rows with one expert is a call of the plain product's kernel. */
#if defined(WITH_ROUNDED_BLOCKS)
#include "rounded_blocks.c"
typedef Blocked Product;
#define run_product rounded_matmul
#elif defined(WITH_BLOCKS)
#include "blocks.c"
typedef Blocked Product;
#define run_product blocked_matmul
#else
#include "matmul.c"
typedef MatMul Product;
#define run_product matmul
#endif

typedef struct {
  Product product;    /* of all the rows and the first expert. Each other one starts at the next panel */
  const i64 *experts; /* for each row */
  const float *bias;  /* [experts][n] */
} Experts;
typedef struct {
  const Output *out;
  const float *bias;
  i64 first;
} ExpertRun;

/* Adds the expert's bias, and hands the block on with its place among all the rows. */
static void finish_run(const void *args, float *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns) {
  const ExpertRun *run = args;
  for (i64 i = 0; i < rows && run->bias; i++) EACH_SHORT(j, columns, block[i * stride + j] += run->bias[column + j]);
  finish(run->out, run->first + row, rows, column, columns);
}

static void multiply_run(const Experts *p, i64 first, i64 rows, Team *team) {
  Product part = p->product;
  const i64 expert = p->experts[first], column = expert * CEIL_DIV(part.n, NR) * NR;
  const ExpertRun run = {&p->product.out, p->bias ? p->bias + expert * part.n : 0, first};
  part.m = rows;
  part.a += first * part.a_stride;
  part.out = (Output){part.out.data + first * part.out.stride, part.out.stride, .epilogue = finish_run, .args = &run};
#ifdef BITS
  part.words += column * part.blocks * part.block_size / FIELDS;
  part.scales += column * part.blocks * size_in(*part.scale_format);
#ifdef ZERO
  part.zeros = (const ZERO *)part.zeros + column * part.blocks;
#endif
#else
  part.b += column * part.k * size_in(*part.format);
#endif
  run_product(&part, team);
}

KERNEL(expert_matmul, Experts) {
  const i64 m = a->product.m;
  for (i64 first = 0, end = 0; first < m; first = end) {
    while (end < m && a->experts[end] == a->experts[first]) end++;
    multiply_run(a, first, end - first, team);
  }
}
