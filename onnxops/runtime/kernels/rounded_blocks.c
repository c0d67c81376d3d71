/* Floats times blocks at MatMulNBits's accuracy level 4: the floats are rounded to 8 bits, with a scale for each block.

   Codes have 4 bits in each of their PLANES. With two, each chunk comes twice: for the low halves of the codes, and
   then for the high. `block_size` counts both. */
#define BITS 4
#define MIDDLE (1 << (BITS * PLANES - 1))
#include "blocks.h"
#include "dot.h"

enum {
  CHUNK = 32,         /* its products just fit 16-bit sums */
  STEPS = CHUNK / 4,  /* of dot.h */
  DIRECT_ROWS = 4,    /* in a tile that unpacks the codes as it goes, which needs registers too */
  TASK_FLOATS = 4096, /* that one task rounds */
};

/* Of each eight terms the even ones come first, as do the codes in the low halves of a word's bytes. */
typedef struct {
  i32 terms[STEPS];
  float scale, negated_sum;
} Chunk;
typedef struct {
  Blocked blocked;
  Chunk *chunks;
} Rounded;
typedef struct {
  const Blocked *p;
  Chunk *chunks;
  i64 count, rows; /* chunks in a row, and rows that one task rounds */
  Grid grid;
} RoundedJob;

typedef float floats __attribute__((vector_size(CHUNK * 4), aligned(4), may_alias));
typedef i32 ints __attribute__((vector_size(CHUNK * 4)));

/* The largest magnitude. They are compared as integers, so a NaN wins. */
INLINE float peak_in(const floats *x, i64 chunks) {
  i32 peak = 0;
  FOR_ROLLED (i64 i = 0; i < chunks; i++) peak = MAX(peak, __builtin_reduce_max((ints)x[i] & 0x7fffffff));
  return from_bits(peak);
}

/* Rows of a quantized embedding are full of ties, such as half the peak. To break them as onnxruntime does, this
   multiplies by 127 / peak, in a statement of its own so that the product is rounded. */
INLINE void round_chunk(const floats *x, float peak, Chunk *to) {
  typedef i8 terms __attribute__((vector_size(CHUNK), aligned(4), may_alias));
  const floats scaled = *x * (127 / peak);
  const ints rounded = (ints)(scaled + ROUNDER) - (i32)bits_of(ROUNDER);
  const ints whole = __builtin_elementwise_min(__builtin_elementwise_max(rounded, (ints){0} - 127), (ints){0} + 127);
  const terms narrow = __builtin_convertvector(whole, terms);
#define EVEN_FIRST(i) i, i + 2, i + 4, i + 6, i + 1, i + 3, i + 5, i + 7
  *(terms *)to->terms =
      __builtin_shufflevector(narrow, narrow, EVEN_FIRST(0), EVEN_FIRST(8), EVEN_FIRST(16), EVEN_FIRST(24));
  to->scale = peak / 127, to->negated_sum = -__builtin_reduce_add(whole);
  if (PLANES > 1) to[1] = *to, to[1].scale *= 1 << BITS, to[1].negated_sum = 0;
}

static void round_task(const void *job, i64 index, void *scratch) {
  const RoundedJob j = *(const RoundedJob *)job;
  const i64 k = j.p->k, count = j.count / PLANES, in_block = j.p->block_size / (CHUNK * PLANES);
  for (i64 row = index * j.rows; row < MIN((index + 1) * j.rows, j.p->m); row++)
    for (i64 first = 0; first < count; first += in_block) {
      const floats *x = (const floats *)(j.p->a + row * j.p->a_stride) + first;
      const i64 chunks = MIN(in_block, count - first), left = k - first * CHUNK;
      if (left < chunks * CHUNK) x = memcpy(memset(scratch, 0, chunks * sizeof(floats)), x, left * sizeof(float));
      const float peak = peak_in(x, chunks);
      FOR_ROLLED (i64 i = 0; i < chunks; i++) round_chunk(x + i, peak, j.chunks + (row * count + first + i) * PLANES);
    }
}

INLINE ivec codes_of(const i32 *words, const int at, const int j) {
  return ((const ivec *)(words + at / 2 * NR))[j] >> at % 2 * 4 & 0x0f0f0f0f;
}

/* Adds a chunk's share to `sum`. All before the scales is exact, as it is small integers. */
INLINE void add_chunk(vec *sum, partial part, const Chunk *a, vec zero, vec scale) {
  *sum += (__builtin_convertvector(widened(part), vec) + a->negated_sum * zero) * (a->scale * scale);
}

INLINE void direct_round(const RoundedJob *job, Round round, RoundSums sums, const int mr) {
  const Blocked p = *job->p;
  const i64 count = job->count, format = *p.scale_format;
  const int nv = NV;
  const Streams streams = streams_of(&p, round);
  memset(sums, 0, mr * sizeof(*sums));
  const Chunk *a = job->chunks;
  for (i64 word = 0, block = 0, done = 0; a < job->chunks + count; a++, word += CHUNK / FIELDS * NR) {
    FOR_ROLLED (i64 s = 0; s < round.live; s++) {
      const i64 at = streams.blocks[s] + block;
      prefetch_codes(&streams, word + s * NR);
      prefetch_block(&p, format, at);
      partial parts[MR][NV] = {0};
      FOR_UNROLLED (int k = 0; k < STEPS; k++)
        EACH_SUM (i, j) {
          ivec codes = codes_of((const i32 *)streams.words[s] + word, k, j);
          parts[i][j] = step(parts[i][j], codes, (ivec){0} + a[i * count].terms[k]);
          KEEP(parts[i][j]);
        }
      vec scales[NV];
      FOR_UNROLLED (int j = 0; j < NV; j++) scales[j] = load_as(format, p.scales, at + j * LANES);
      EACH_SUM (i, j)
        add_chunk(&sums[i][s][j], parts[i][j], a + i * count, zero_points(p.zeros, at + j * LANES), scales[j]);
    }
    if ((done += CHUNK) == p.block_size) done = 0, block += NR;
  }
}

#define DIRECT(mr) \
  static void direct_##mr(const void *job, Round round, RoundSums sums) { direct_round(job, round, sums, mr); }
DIRECT(1);
DIRECT(2);
DIRECT(3);
DIRECT(4);
static MultiplyRound *const direct_rounds[DIRECT_ROWS] = {direct_1, direct_2, direct_3, direct_4};

static void few_rows_round(const void *job, Round round, RoundSums sums) {
  RoundedJob part = *(const RoundedJob *)job;
  for (i64 left = part.p->m; left > 0;
       left -= DIRECT_ROWS, sums += DIRECT_ROWS, part.chunks += DIRECT_ROWS * part.count)
    direct_rounds[MIN(left, DIRECT_ROWS) - 1](&part, round, sums);
}

/* A chunk of a panel, with a byte for each code. More rows share these. */
typedef struct {
  ivec codes[STEPS][NV];
  vec scales[NV], zeros[NV];
} Unpacked;

static void unpack_panel(const RoundedJob *job, i64 panel, Unpacked *to) {
  const Blocked p = *job->p;
  const i32 *words = p.words + panel * panel_words(&p);
  const i64 format = *p.scale_format;
  i64 at = panel * p.blocks * NR, done = 0;
  for (Unpacked *end = to + job->count; to < end; to++, words += CHUNK / FIELDS * NR) {
    FOR_UNROLLED (int j = 0; j < NV; j++) {
      FOR_UNROLLED (int k = 0; k < STEPS; k++) to->codes[k][j] = codes_of(words, k, j);
      to->scales[j] = load_as(format, p.scales, at + j * LANES), to->zeros[j] = zero_points(p.zeros, at + j * LANES);
    }
    if ((done += CHUNK) == p.block_size) done = 0, at += NR;
  }
}

typedef struct {
  const Chunk *a;
  const Unpacked *b;
  i64 count;
  const char *ahead; /* the next panel's codes, of which each chunk prefetches `ahead_step` bytes */
  i64 ahead_step;
  _Alignas(VECTOR_BYTES) vec sums[MR][NV]; /* stores across cache lines would cost a third */
} RoundedTile;

INLINE void rounded_tile(RoundedTile *t, const int mr) {
  const int nv = NV;
  const i64 count = t->count, ahead_step = t->ahead_step;
  const char *ahead = t->ahead;
  const Chunk *a = t->a;
  EACH_SUM (i, j) t->sums[i][j] = (vec){0};
  FOR_ROLLED (const Unpacked *b = t->b, *end = b + count; b < end; b++, a++, ahead += ahead_step) {
    FOR_UNROLLED (int line = 0; line < CHUNK / 2 * NR / 2; line += CACHE_LINE) __builtin_prefetch(ahead + line, 0, 2);
    partial parts[MR][NV] = {0};
    FOR_UNROLLED (int k = 0; k < STEPS; k++) {
      ivec w[NV];
      FOR_UNROLLED (int j = 0; j < NV; j++) w[j] = b->codes[k][j];
      EACH_SUM (i, j) {
        parts[i][j] = step(parts[i][j], w[j], (ivec){0} + a[i * count].terms[k]);
        KEEP(parts[i][j]);
      }
    }
    EACH_SUM (i, j) add_chunk(&t->sums[i][j], parts[i][j], a + i * count, b->zeros[j], b->scales[j]);
  }
}

#define ROUNDED(mr) \
  static __attribute__((noinline)) void rounded_##mr(RoundedTile *t) { rounded_tile(t, mr); }
ROUNDED(1);
ROUNDED(2);
ROUNDED(3);
ROUNDED(4);
ROUNDED(5);
ROUNDED(6);
static void (*const rounded_tiles[MR])(RoundedTile *) = {rounded_1, rounded_2, rounded_3,
                                                         rounded_4, rounded_5, rounded_6};

static void multiply_task(const void *job, i64 index, void *scratch) {
  const RoundedJob *j = job;
  const Blocked *p = j->p;
  const Block block = block_of(&j->grid, index);
  const i64 tiles = tile_count(block.rows), stride = p->out.stride, format = *p->scale_format;
  RoundedTile t;
  t.b = scratch, t.count = j->count, t.ahead_step = CEIL_DIV(CHUNK / 2 * NR, MAX(tiles, 2));
  for (i64 column = block.column; column < block.column + block.columns; column += NR) {
    const i64 next = column / NR + 1, columns = MIN(NR, p->n - column);
    unpack_panel(j, column / NR, scratch);
    for (i64 at = 0; at < p->blocks * NR; at += NR) prefetch_block(p, format, next * p->blocks * NR + at);
    t.ahead = (const char *)(p->words + next * panel_words(p));
    for (i64 row = block.row, end = row + block.rows; row < end; row += MR, t.ahead += t.ahead_step * t.count) {
      const i64 mr = MIN(MR, end - row);
      float *c = p->out.data + row * stride + column;
      for (i64 i = 0; i < mr; i++)
        FOR_UNROLLED (int at = 0; at < NR; at += LINE_FLOATS) __builtin_prefetch(c + i * stride + at, 1);
      t.a = j->chunks + row * j->count;
      rounded_tiles[mr - 1](&t);
      for (i64 i = 0; i < mr; i++)
        columns == NR ? memcpy(c + i * stride, t.sums[i], NR * sizeof(float))
                      : memcpy(c + i * stride, t.sums[i], columns * sizeof(float));
    }
  }
  finish(&p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(rounded_matmul, Rounded) {
  const Blocked *p = &a->blocked;
  if (!p->m) return;
  RoundedJob job = {p, a->chunks, CEIL_DIV(p->k, CHUNK) * PLANES, CEIL_DIV(TASK_FLOATS, p->k)};
  team->parallel(team, round_task, &job, CEIL_DIV(p->m, job.rows));
  if (p->m <= FEW_ROWS) {
    Shares shares = share_columns(p->n, p->k, BITS * PLANES, team->threads);
    return stream((StreamJob){few_rows_round, &job, &p->out, p->m, shares}, team);
  }
  job.grid = cut(p->m, p->n, p->k, job.count * sizeof(Chunk) / sizeof(float), team->threads);
  team->parallel(team, multiply_task, &job, job.grid.down * job.grid.across);
}
