/* Floats times 4-bit blocks at MatMulNBits's accuracy level 4: the floats are rounded to 8 bits, CHUNK at a time. */
#define BITS 4
#include "blocks.h"
#include "dot.h"

#define CHUNK 32         /* its products just fit 16-bit sums */
#define ROWS 4           /* in a tile: unpacking the codes needs registers too */
#define TASK_FLOATS 4096 /* that one task rounds */

/* Of each eight terms the even ones come first, as do the codes in the low halves of a word's bytes. */
typedef struct {
  i32 terms[CHUNK / 4];
  float scale, negated_sum;
} Chunk;
typedef struct {
  Blocked blocked;
  Chunk *chunks;
} Rounded;
typedef struct {
  const Blocked *p;
  Chunk *chunks;
  i64 count, rows;
  Grid grid;
} RoundedJob; /* `count` in each row */

INLINE void round_chunk(const float *x, Chunk *to) {
  i32 peak = 0, sum = 0, whole[CHUNK];
  EACH_SHORT(i, CHUNK, peak = MAX(peak, (i32)bits_of(magnitude(x[i])))); /* as integers, so that a NaN wins */
  const float scale = from_bits(peak) / 127;
  EACH_SHORT(i, CHUNK, sum += whole[i] = quantized(x[i] / scale, 0, -127, 127));
  FOR_UNROLLED (int i = 0; i < CHUNK; i++) ((i8 *)to->terms)[i / 8 * 8 + i % 2 * 4 + i % 8 / 2] = whole[i];
  to->scale = scale, to->negated_sum = -sum;
}

static void round_task(const void *job, i64 index, void *scratch) {
  const RoundedJob *j = job;
  for (i64 row = index * j->rows; row < MIN((index + 1) * j->rows, j->p->m); row++)
    for (i64 chunk = 0; chunk < j->count; chunk++) {
      const float *x = j->p->a + row * j->p->a_stride + chunk * CHUNK;
      i64 left = j->p->k - chunk * CHUNK;
      if (left < CHUNK) x = memcpy(memset(scratch, 0, CHUNK * sizeof(float)), x, left * sizeof(float));
      round_chunk(x, j->chunks + row * j->count + chunk);
    }
}

INLINE void rounded_tile(const RoundedJob *job, i64 row, i64 panel, const int mr) {
  const Blocked *p = job->p;
  const i64 count = job->count, size = p->block_size;
  const int nv = NV;
  const Chunk *a = job->chunks + row * count;
  const i32 *w = p->words + panel * p->blocks * size / FIELDS * NR;
  vec sums[MR][NV] = {0};
  for (i64 chunk = 0, at = panel * p->blocks * NR, done = 0; chunk < count; chunk++, a++) {
    partial parts[MR][NV] = {0};
    __builtin_prefetch(p->scales + at + BLOCKS_AHEAD * NR);
    FOR_ROLLED (int word = 0; word < CHUNK / FIELDS; word++, w += NR) {
      FOR_UNROLLED (int j = 0; j < NR; j += LINE_FLOATS) __builtin_prefetch(w + j + WORDS_AHEAD);
      FOR_UNROLLED (int odd = 0; odd < 2; odd++)
        EACH_SUM (i, j) {
          ivec codes = ((const ivec *)w)[j] >> 4 * odd & 0x0f0f0f0f;
          parts[i][j] = step(parts[i][j], codes, (ivec){0} + a[i * count].terms[2 * word + odd]);
          KEEP(parts[i][j]);
        }
    }
    EACH_SUM (i, j) {
      vec sum = __builtin_convertvector(widened(parts[i][j]), vec);
      sum += a[i * count].negated_sum * zero_points(p->zeros, at + j * LANES); /* exact, as all are small integers */
      sums[i][j] += sum * (a[i * count].scale * load(p->scales + at + j * LANES));
    }
    if ((done += CHUNK) == size) done = 0, at += NR;
  }
  float result[MR][NR];
  EACH_SUM (i, j) store(result[i] + j * LANES, sums[i][j]);
  for (int i = 0; i < mr; i++)
    memcpy(p->out.data + (row + i) * p->out.stride + panel * NR, result[i], MIN(NR, p->n - panel * NR) * sizeof(float));
}

#define ROUNDED(mr) \
  static void rounded_##mr(const RoundedJob *j, i64 row, i64 at) { rounded_tile(j, row, at, mr); }
ROUNDED(1);
ROUNDED(2);
ROUNDED(3);
ROUNDED(4);
static void (*const rounded_tiles[ROWS])(const RoundedJob *, i64, i64) = {rounded_1, rounded_2, rounded_3, rounded_4};

static void multiply_task(const void *job, i64 index, void *scratch) {
  const RoundedJob *j = job;
  Block block = block_of(&j->grid, index);
  for (i64 column = block.column; column < block.column + block.columns; column += NR)
    for (i64 i = 0; i < block.rows; i += ROWS)
      rounded_tiles[MIN(ROWS, block.rows - i) - 1](j, block.row + i, column / NR);
  finish(&j->p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(rounded_matmul, Rounded) {
  const Blocked *p = &a->blocked;
  if (!p->m) return;
  RoundedJob job = {p, a->chunks, CEIL_DIV(p->k, CHUNK), CEIL_DIV(TASK_FLOATS, p->k)};
  job.grid = cut(p->m, p->n, p->k, p->k, team->threads);
  team->parallel(team, round_task, &job, CEIL_DIV(p->m, job.rows));
  team->parallel(team, multiply_task, &job, job.grid.down * job.grid.across);
}
