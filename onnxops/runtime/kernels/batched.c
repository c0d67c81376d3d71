/* Products of two run-time operands. */
#include "gemm.h"

enum { FEW_ROWS = 3, LONG_SUM = 32768 };
typedef struct {
  const real *data;
  i64 batch[BATCH_RANK], row, column;
} Operand;
typedef struct {
  i64 batch[BATCH_RANK], m, n, k;
  Operand a, b; /* a's columns are adjacent */
  real *packed; /* space for a packed copy of each distinct b */
  Output out;
} Product;

static i64 batches(const Product *p) { return p->batch[0] * p->batch[1] * p->batch[2] * p->batch[3]; }
static int packs(const Product *p) { return p->m > FEW_ROWS || p->k > LONG_SUM; }
static i64 packed_size(const Product *p) { return CEIL_DIV(p->n, NR) * NR * p->k; }

typedef struct {
  const real *a, *b, *packed;
  real *out;
} Matrices;

static Matrices matrices(const Product *p, i64 index) {
  Matrices at = {p->a.data, p->b.data, p->packed, p->out.data};
  i64 size = packed_size(p);
  for (int d = BATCH_RANK - 1; d >= 0; d--) {
    if (p->batch[d] == 1) continue;
    i64 i = index % p->batch[d];
    index /= p->batch[d];
    at.a += i * p->a.batch[d], at.b += i * p->b.batch[d], at.out += i * p->out.batch[d];
    if (p->b.batch[d]) at.packed += i * size, size *= p->batch[d];
  }
  return at;
}

typedef struct {
  const Product *p;
  i64 panels, per_task, tasks_per_matrix;
} PackJob;

static void pack_task(const void *job, i64 index, void *scratch) {
  const PackJob *j = job;
  const Product *p = j->p;
  i64 matrix = index / j->tasks_per_matrix, first = index % j->tasks_per_matrix * j->per_task, rest = matrix;
  const real *b = p->b.data;
  for (int d = BATCH_RANK - 1; d >= 0; d--)
    if (p->b.batch[d]) b += rest % p->batch[d] * p->b.batch[d], rest /= p->batch[d];
  for (i64 panel = first; panel < MIN(first + j->per_task, j->panels); panel++)
    pack_panel(b + panel * NR * p->b.column, p->b.row, p->b.column, p->k, MIN(NR, p->n - panel * NR),
               p->packed + matrix * packed_size(p) + panel * NR * p->k);
}

static void pack(const Product *p, Team *team) {
  PackJob job = {p, CEIL_DIV(p->n, NR), CEIL_DIV(32768, p->k * NR)};
  i64 tasks = job.tasks_per_matrix = CEIL_DIV(job.panels, job.per_task);
  for (int d = 0; d < BATCH_RANK; d++) tasks *= p->b.batch[d] ? p->batch[d] : 1;
  team->parallel(team, pack_task, &job, tasks);
}

/* One row times an unpacked b: packing would cost more than the product. */
static void row_product(const real *a, const real *b, i64 row, i64 column, i64 k, i64 n, real *out) {
  i64 j = 0;
#define COLUMNS(count) \
  for (; column == 1 && j + count * LANES <= n; j += count * LANES) { \
    vec sums[count] = {0}; \
    for (i64 i = 0; i < k; i++) \
      FOR_UNROLLED (int v = 0; v < count; v++) sums[v] += a[i] * load(b + i * row + j + v * LANES); \
    FOR_UNROLLED (int v = 0; v < count; v++) store(out + j + v * LANES, sums[v]); \
  }
  COLUMNS(8);
  COLUMNS(4);
  COLUMNS(1);
  for (; row == 1 && k % LANES == 0 && j + 4 <= n; j += 4) {
    vec sums[4] = {0};
    for (i64 i = 0; i < k; i += LANES)
      FOR_UNROLLED (int v = 0; v < 4; v++) sums[v] += load(a + i) * load(b + (j + v) * column + i);
    FOR_UNROLLED (int v = 0; v < 4; v++) out[j + v] = sum_of(sums[v]);
  }
  for (i64 whole = row == 1 ? k / LANES * LANES : 0; j < n; j++) {
    vec sums = {0};
    for (i64 i = 0; i < whole; i += LANES) sums += load(a + i) * load(b + j * column + i);
    real sum = sum_of(sums);
    FOR_ROLLED (i64 i = whole; i < k; i++) sum += a[i] * b[i * row + j * column];
    out[j] = sum;
  }
}

/* `a` and `out` point at the block. */
static void product_block(const Product *p, const Matrices *at, const real *a, i64 a_stride, real *out, i64 stride,
                          Block block) {
  if (!packs(p)) {
    for (i64 i = 0; i < block.rows; i++)
      row_product(a + i * a_stride, at->b + block.column * p->b.column, p->b.row, p->b.column, p->k, block.columns,
                  out + i * stride);
  } else {
    const real *table[tile_count(block.rows) * MR];
    point_at_rows(table, a, a_stride, block.rows);
    multiply(table, block.rows, 1, p->k, at->packed + block.column * p->k, block.columns, &(Output){out, stride}, 0, 0);
  }
}

typedef struct {
  const Product *p;
  Grid grid;
  i64 total, per_task;
} ProductJob;

static void product_task(const void *job, i64 task, void *scratch) {
  const ProductJob *j = job;
  const Product *p = j->p;
  for (i64 index = task * j->per_task; index < MIN((task + 1) * j->per_task, j->total); index++) {
    i64 batch = index / (j->grid.down * j->grid.across);
    Block block = block_of(&j->grid, index % (j->grid.down * j->grid.across));
    Matrices at = matrices(p, batch);
    real *out = at.out + block.row * p->out.stride + block.column;
    product_block(p, &at, at.a + block.row * p->a.row, p->a.row, out, p->out.stride, block);
    if (p->out.epilogue)
      p->out.epilogue(p->out.args, out, p->out.stride, batch * p->m + block.row, block.rows, block.column,
                      block.columns);
  }
}

KERNEL(batched_matmul, Product) {
  if (!batches(a) || !a->m || !a->n) return;
  if (packs(a) && a->k) pack(a, team);
  ProductJob job = {a, cut(a->m, a->n, a->k, a->k, batches(a) >= 8 * team->threads ? 1 : team->threads)};
  job.total = batches(a) * job.grid.down * job.grid.across;
  job.per_task = CEIL_DIV(65536, job.grid.rows * job.grid.columns * MAX(a->k, 1));
  team->parallel(team, product_task, &job, CEIL_DIV(job.total, job.per_task));
}
