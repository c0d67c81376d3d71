/* Floats times block-quantized weights, in float32. */
#include "blocks.h"
#include "dot.h"

#define FEW 4 /* up to this many rows, unpacking for each product is quicker than going through scratch */
#define FEW_TASK_WEIGHTS 32768  /* a task of few rows takes at least this many */
#define FEW_TASKS_PER_THREAD 64 /* at most */

typedef struct {
  const Blocked *p;
  Grid grid;
} BlockedJob;

/* A field is masked where it lies in its half of the word, which saves a shift. This undoes its place. */
#define PLACE(field) (1.0f / (1 << (field) % (FIELDS / 2) * BITS))

/* A field in its place, less the zero point, with no rounding. Under the exponent of 2^23, a field's bits are its value
   as a float, so one subtraction stands for the conversion too. */
#define UNITS 0x1p23f
INLINE vec offset_of(vec zero, const int field) {
  return WHOLE_ZEROS ? zero / PLACE(field) + UNITS : zero / PLACE(field);
}
INLINE vec centered(ivec word, vec offset, const int field) {
  const i32 mask = ((1 << BITS) - 1) << field % (FIELDS / 2) * BITS;
  ivec half = field < FIELDS / 2 ? word : word >> 16;
  if (!WHOLE_ZEROS) return __builtin_convertvector(half & mask, vec) - offset;
  half |= (i32)bits_of(UNITS);
  KEEP(half);
  return (vec)(half & (mask | (i32)bits_of(UNITS))) - offset;
}

/* Lays a row out for `few_rows`: its terms times their PLACE, and zeros to the end of the last block. */
static void prepare_row(const Blocked *p, const float *a, float *to) {
  static const float places[16] = {PLACE(0), PLACE(1), PLACE(2), PLACE(3), PLACE(4), PLACE(5), PLACE(6), PLACE(7),
                                   PLACE(0), PLACE(1), PLACE(2), PLACE(3), PLACE(4), PLACE(5), PLACE(6), PLACE(7)};
  for (i64 k = 0; k < p->blocks * p->block_size; k += LANES) {
    vec terms = {0};
    if (k + LANES <= p->k) terms = load(a + k);
    else if (k < p->k) memcpy(&terms, a + k, (p->k - k) * sizeof(float));
    store(to + k, terms * load(places + k % 16));
  }
}

/* One panel, straight from its codes. Few rows make few sums, so each is split in `ways` to keep the adders busy. */
INLINE void few_rows(const Blocked *p, const float *a, i64 panel, float sums[FEW][NR], const int mr) {
  const int nv = NV, ways = mr == 1 ? 2 : 1;
  const i64 words = p->block_size / FIELDS, stride = p->blocks * p->block_size;
  const i32 *w = p->words + panel * p->blocks * words * NR;
  EACH_SUM (i, j) store(sums[i] + j * LANES, (vec){0});
  for (i64 at = panel * p->blocks * NR, end = at + p->blocks * NR; at < end; at += NR) {
    vec acc[2][FEW][NV] = {0}, offsets[FIELDS / 2][NV];
    FOR_UNROLLED (int field = 0; field < FIELDS / 2; field++)
      FOR_UNROLLED (int j = 0; j < NV; j++) offsets[field][j] = offset_of(zero_points(p->zeros, at + j * LANES), field);
    __builtin_prefetch(p->scales + at + BLOCKS_AHEAD * NR);
    FOR_ROLLED (i64 word = 0; word < words; word++, w += NR, a += FIELDS) {
      FOR_UNROLLED (int j = 0; j < NR; j += LINE_FLOATS) __builtin_prefetch(w + j + WORDS_AHEAD);
      FOR_UNROLLED (int field = 0; field < FIELDS; field++)
        EACH_SUM (i, j)
          acc[field % ways][i][j] +=
              a[i * stride + field] * centered(((const ivec *)w)[j], offsets[field % (FIELDS / 2)][j], field);
    }
    EACH_SUM (i, j) {
      vec sum = ways > 1 ? acc[0][i][j] + acc[1][i][j] : acc[0][i][j];
      store(sums[i] + j * LANES, load(sums[i] + j * LANES) + sum * load(p->scales + at + j * LANES));
    }
  }
}

static void few_task(const void *job, i64 index, void *scratch) {
  const Blocked *p = ((const BlockedJob *)job)->p;
  const Output *out = &p->out;
  Block block = block_of(&((const BlockedJob *)job)->grid, index);
  for (i64 column = block.column; column < block.column + block.columns; column += NR) {
    float sums[FEW][NR];
    if (p->m == 1) few_rows(p, p->a, column / NR, sums, 1);
    else if (p->m == 2) few_rows(p, p->a, column / NR, sums, 2);
    else if (p->m == 3) few_rows(p, p->a, column / NR, sums, 3);
    else few_rows(p, p->a, column / NR, sums, 4);
    for (i64 i = 0; i < p->m; i++)
      memcpy(out->data + i * out->stride + column, sums[i], MIN(NR, p->n - column) * sizeof(float));
  }
  finish(out, 0, p->m, block.column, block.columns);
}

static void unpack_panel(const Blocked *p, i64 panel, float *to) {
  const i64 words = p->block_size / FIELDS;
  const i32 *w = p->words + panel * p->blocks * words * NR;
  for (i64 at = panel * p->blocks * NR, end = at + p->blocks * NR; at < end; at += NR)
    for (i64 word = 0; word < words; word++, w += NR, to += FIELDS * NR)
      FOR_UNROLLED (int j = 0; j < NR; j += LANES) {
        vec scale = load(p->scales + at + j), zero = zero_points(p->zeros, at + j);
        ivec codes = *(const ivec *)(w + j);
        __builtin_prefetch(w + j + WORDS_AHEAD);
        FOR_UNROLLED (int field = 0; field < FIELDS; field++)
          store(to + field * NR + j, centered(codes, offset_of(zero, field), field) * (PLACE(field) * scale));
      }
}

static void many_task(const void *job, i64 index, void *scratch) {
  const Blocked *p = ((const BlockedJob *)job)->p;
  Block block = block_of(&((const BlockedJob *)job)->grid, index);
  float *panel = scratch;
  const float **table = (const float **)(panel + p->blocks * p->block_size * NR);
  point_at_rows(table, p->a + block.row * p->a_stride, p->a_stride, block.rows);
  for (i64 column = block.column; column < block.column + block.columns; column += NR) {
    unpack_panel(p, column / NR, panel);
    multiply(table, block.rows, 1, p->k, panel, MIN(NR, p->n - column), &p->out, block.row, column);
  }
  finish(&p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(blocked_matmul, Blocked) {
  if (!a->m || !a->n) return;
  if (a->m > FEW) {
    BlockedJob job = {a, cut(a->m, a->n, a->k, a->k, team->threads)};
    return team->parallel(team, many_task, &job, job.grid.down * job.grid.across);
  }
  Blocked prepared = *a;
  prepared.a = team->scratch;
  for (i64 i = 0; i < a->m; i++)
    prepare_row(a, a->a + i * a->a_stride, (float *)team->scratch + i * a->blocks * a->block_size);
  i64 columns =
      MAX(CEIL_DIV(FEW_TASK_WEIGHTS, a->k * NR), CEIL_DIV(a->n, NR * FEW_TASKS_PER_THREAD * team->threads)) * NR;
  BlockedJob job = {&prepared, {a->m, a->n, a->m, columns, 1, CEIL_DIV(a->n, columns)}};
  team->parallel(team, few_task, &job, job.grid.across);
}
