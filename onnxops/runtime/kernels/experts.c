/* Rows times the weights of their experts. Each run of rows with one expert is a call of the plain product's kernel. */
#if defined(WITH_ROUNDED_BLOCKS)
#include "rounded_blocks.c"
typedef Rounded Product;
#define run_product rounded_matmul
#define SIZES(product) ((product).blocked)
#elif defined(WITH_BLOCKS)
#include "blocks.c"
typedef Blocked Product;
#define run_product blocked_matmul
#define SIZES(product) (product)
#else
#include "matmul.c"
typedef MatMul Product;
#define run_product matmul
#define SIZES(product) (product)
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
  __auto_type s = &SIZES(part);
  const i64 expert = p->experts[first], column = expert * CEIL_DIV(s->n, NR) * NR;
  const ExpertRun run = {&SIZES(p->product).out, p->bias ? p->bias + expert * s->n : 0, first};
  s->m = rows;
  s->a += first * s->a_stride;
  s->out = (Output){s->out.data + first * s->out.stride, s->out.stride, .epilogue = finish_run, .args = &run};
#ifdef BITS
  s->words += column * s->blocks * s->block_size / FIELDS;
  s->scales += column * s->blocks * size_in(*s->scale_format);
#ifdef ZERO
  s->zeros = (const ZERO *)s->zeros + column * s->blocks;
#endif
#else
  s->b += column * s->k * size_in(*s->format);
#endif
  run_product(&part, team);
}

KERNEL(expert_matmul, Experts) {
  const i64 m = SIZES(a->product).m;
  for (i64 first = 0, end = 0; first < m; first = end) {
    while (end < m && a->experts[end] == a->experts[first]) end++;
    multiply_run(a, first, end - first, team);
  }
}
