/* Floats times blocks, in integers: the floats are rounded to 8 bits, with a scale for each block of a row.

   The CPU multiplies unsigned bytes by signed ones. The unsigned side has zero points, and the signed side has the sums
   that they multiply. The weights take either role:

   - PLANES: the unsigned codes of MatMulNBits, at its accuracy level 4. They have 4 bits in each plane. With two, each
     chunk comes twice: for the low halves of the codes, and then for the high. `block_size` counts both.
   - RUN: the signed bytes of precision="int8", whose `zeros` are each block's negated sum. A block is one chunk.
     Without DOT, they are small enough for RUN steps to share a 16-bit sum. See lower/rounded.py. */
#ifdef PLANES
#define BYTES 0
#define BITS 4
#define MIDDLE (1 << (BITS * PLANES - 1))
#define RUN STEPS
#else
#define BYTES 1
#define BITS 8
#define ZERO i16
#define PLANES 1
#endif
#include "blocks.h"
#include "dot.h"

enum {
  GROUP = 32,                  /* terms in one turn of a loop. With 4-bit codes, their products just fit 16-bit sums */
  STEPS = GROUP / 4,           /* of dot.h */
  CHUNK = BYTES ? 128 : GROUP, /* the most terms that are summed as integers */
  /* Tiles are lower where they need registers for the weights of several steps, or to unpack codes as they go. */
  TILE_ROWS = BYTES && !DOT ? MR / 2 : MR,
  DIRECT_ROWS = 4,
  TASK_FLOATS = 4096, /* that one task rounds */
};

typedef struct {
  i32 terms[CHUNK / 4];
  float scale, offset; /* `offset` times the weights' `zeros` corrects a sum */
} Chunk;
typedef struct {
  const Blocked *p;
  Chunk *chunks;
  i64 count, rows; /* chunks in a row, and rows that one task rounds */
  Grid grid;
} RoundedJob;

typedef float floats __attribute__((vector_size(GROUP * 4), aligned(4), may_alias));
typedef i32 ints __attribute__((vector_size(GROUP * 4)));
typedef i8 terms __attribute__((vector_size(GROUP), aligned(4), may_alias));

INLINE i64 groups_in_chunk(const Blocked *p) { return BYTES ? p->block_size / GROUP : 1; }

#if BYTES
/* The block's range, which includes 0, is cut in 254 steps, so that rounding the zero point cannot overflow a byte.
   Bits are compared as in quantize.c, so a NaN wins. A NaN or an infinity makes the scale NaN. */
INLINE void round_block(const floats *x, i64 groups, Chunk *to) {
  typedef u32 uvec __attribute__((vector_size(VECTOR_BYTES)));
  uvec negative = (uvec){0} + bits_of(-0.0f);
  ivec positive = {0};
  FOR_ROLLED (i64 i = 0; i < groups; i++)
    FOR_UNROLLED (int j = 0; j < GROUP / LANES; j++) {
      const ivec bits = ((const ivec *)(x + i))[j];
      negative = __builtin_elementwise_max(negative, (uvec)bits), positive = __builtin_elementwise_max(positive, bits);
    }
  const float low = from_bits(__builtin_reduce_max(negative)), high = from_bits(__builtin_reduce_max(positive));
  const float scale = high * (1.0f / 254) - low * (1.0f / 254), inverse = 1 / at_least(scale, 0x1p-126f);
  const float shift = ROUNDER - SIGNED_DOT * 128 - low * inverse;
  FOR_ROLLED (i64 i = 0; i < groups; i++)
    ((terms *)to->terms)[i] = __builtin_convertvector((ints)(x[i] * inverse + shift), terms);
  to->scale = scale + (scale - scale), to->offset = shift - ROUNDER;
}
#else
/* The largest magnitude. They are compared as integers, so a NaN wins. */
INLINE float peak_in(const floats *x, i64 groups) {
  i32 peak = 0;
  FOR_ROLLED (i64 i = 0; i < groups; i++) peak = MAX(peak, __builtin_reduce_max((ints)x[i] & 0x7fffffff));
  return from_bits(peak);
}

/* Rows of a quantized embedding are full of ties, such as half the peak. To break them as onnxruntime does, this
   multiplies by 127 / peak, in a statement of its own so that the product is rounded. Of each eight terms the even ones
   come first, as do the codes in the low halves of a word's bytes. */
INLINE void round_chunk(const floats *x, float peak, Chunk *to) {
  const floats scaled = *x * (127 / peak);
  const ints rounded = (ints)(scaled + ROUNDER) - (i32)bits_of(ROUNDER);
  const ints whole = __builtin_elementwise_min(__builtin_elementwise_max(rounded, (ints){0} - 127), (ints){0} + 127);
  const terms narrow = __builtin_convertvector(whole, terms);
#define EVEN_FIRST(i) i, i + 2, i + 4, i + 6, i + 1, i + 3, i + 5, i + 7
  *(terms *)to->terms =
      __builtin_shufflevector(narrow, narrow, EVEN_FIRST(0), EVEN_FIRST(8), EVEN_FIRST(16), EVEN_FIRST(24));
  to->scale = peak / 127, to->offset = -__builtin_reduce_add(whole);
  if (PLANES > 1) to[1] = *to, to[1].scale *= 1 << BITS, to[1].offset = 0;
}

INLINE void round_block(const floats *x, i64 groups, Chunk *to) {
  const float peak = peak_in(x, groups);
  FOR_ROLLED (i64 i = 0; i < groups; i++) round_chunk(x + i, peak, to + i * PLANES);
}
#endif

static void round_task(const void *job, i64 index, void *scratch) {
  const RoundedJob j = *(const RoundedJob *)job;
  const i64 k = j.p->k, size = j.p->block_size / PLANES, in_block = BYTES ? 1 : size / CHUNK * PLANES;
  for (i64 row = index * j.rows; row < MIN((index + 1) * j.rows, j.p->m); row++)
    for (i64 at = 0, first = 0; at < k; at += size, first += in_block) {
      const floats *x = (const floats *)(j.p->a + row * j.p->a_stride + at);
      const i64 groups = BYTES ? size / GROUP : CEIL_DIV(MIN(size, k - at), GROUP), left = k - at;
      if (left < groups * GROUP) x = memcpy(memset(scratch, 0, groups * sizeof(floats)), x, left * sizeof(float));
      round_block(x, groups, j.chunks + row * j.count + first);
    }
}

/* The weights of one step, from words that hold a code in each byte, or else two. */
INLINE ivec codes_of(const i32 *words, const int at, const int j, const int in_bytes) {
  if (in_bytes) return ((const ivec *)(words + at * NR))[j];
  return ((const ivec *)(words + at / 2 * NR))[j] >> at % 2 * 4 & 0x0f0f0f0f;
}

/* Adds a group's products. Each row's terms are `count` chunks after those of the last. */
INLINE void add_group(partial parts[MR][NV], const i32 *terms, i64 count, const i32 *words, const int mr,
                      const int in_bytes) {
  enum { WIDENS = BYTES && !DOT, TOGETHER = WIDENS ? RUN : 1 };
  const int nv = NV;
  FOR_UNROLLED (int k = 0; k < STEPS; k += TOGETHER) {
    ivec w[TOGETHER][NV];
    FOR_UNROLLED (int at = 0; at < TOGETHER * NV; at++)
      w[at / NV][at % NV] = codes_of(words, k + at / NV, at % NV, in_bytes);
    EACH_SUM (i, j) {
      partial part = WIDENS ? (partial){0} : parts[i][j];
      FOR_UNROLLED (int at = 0; at < TOGETHER; at++) {
        const ivec four = (ivec){0} + terms[i * count * (i64)(sizeof(Chunk) / sizeof(i32)) + k + at];
        part = BYTES ? step(part, four, w[at][j]) : step(part, w[at][j], four);
      }
      parts[i][j] = WIDENS ? (partial)((ivec)parts[i][j] + widened(part)) : part;
      KEEP(parts[i][j]);
    }
  }
}

/* `sum` with a chunk's share. All before the scales is exact, as it is small integers. */
INLINE vec with_chunk(vec sum, partial part, const Chunk *a, vec zero, vec scale) {
  return (__builtin_convertvector(BYTES ? (ivec)part : widened(part), vec) + a->offset * zero) * (a->scale * scale) +
         sum;
}

INLINE void direct_round(const RoundedJob *job, Round round, RoundSums sums, const int mr) {
  const Blocked p = *job->p;
  const i64 count = job->count, format = *p.scale_format, groups = groups_in_chunk(&p);
  const int nv = NV, words = GROUP / FIELDS * NR;
  const Streams streams = streams_of(&p, round);
  memset(sums, 0, mr * sizeof(*sums));
  const Chunk *a = job->chunks;
  for (i64 word = 0, block = 0, done = 0; a < job->chunks + count; a++, word += groups * words) {
    i64 ahead = word + BYTES * groups * words;
    FOR_ROLLED (i64 s = 0; s < round.live; s++) {
      const i64 at = streams.blocks[s] + block;
      prefetch_block(&p, format, at);
      partial parts[MR][NV] = {0};
      FOR_ROLLED (i64 group = 0; group < groups; group++) {
        FOR_UNROLLED (int part = 0; part < words / STREAMS; part += NR, ahead += NR) prefetch_codes(&streams, ahead);
        add_group(parts, a->terms + group * STEPS, count, (const i32 *)streams.words[s] + word + group * words, mr,
                  BYTES);
      }
      vec scales[NV];
      FOR_UNROLLED (int j = 0; j < NV; j++) scales[j] = load_as(format, p.scales, at + j * LANES);
      EACH_SUM (i, j)
        sums[i][s][j] =
            with_chunk(sums[i][s][j], parts[i][j], a + i * count, zero_points(p.zeros, at + j * LANES), scales[j]);
    }
    if ((done += groups * GROUP) == p.block_size) done = 0, block += NR;
  }
}

#define DIRECT(mr) \
  static void direct_##mr(const void *job, Round round, RoundSums sums) { direct_round(job, round, sums, mr); }
DIRECT(1);
DIRECT(2);
DIRECT(3);
DIRECT(4);
static MultiplyRound *const direct_rounds[] = {direct_1, direct_2, direct_3, direct_4};

static void few_rows_round(const void *job, Round round, RoundSums sums) {
  RoundedJob part = *(const RoundedJob *)job;
  for (i64 left = part.p->m; left > 0;
       left -= DIRECT_ROWS, sums += DIRECT_ROWS, part.chunks += DIRECT_ROWS * part.count)
    direct_rounds[MIN(left, DIRECT_ROWS) - 1](&part, round, sums);
}

/* More rows share a panel that is unpacked: floats for each chunk's factors, and a byte for each code. */
typedef struct {
  vec scales[NV], zeros[NV];
} Factors;

/* Returns the codes, which follow the factors unless they are bytes already. */
static const i32 *unpack_panel(const RoundedJob *job, i64 panel, Factors *to) {
  const Blocked p = *job->p;
  const i32 *words = p.words + panel * panel_words(&p);
  const i64 format = *p.scale_format;
  Factors *end = to + job->count;
  ivec *codes = (ivec *)end;
  for (i64 at = panel * p.blocks * NR, done = 0; to < end; to++) {
    FOR_UNROLLED (int j = 0; j < NV; j++)
      to->scales[j] = load_as(format, p.scales, at + j * LANES), to->zeros[j] = zero_points(p.zeros, at + j * LANES);
    if ((done += groups_in_chunk(&p) * GROUP) == p.block_size) done = 0, at += NR;
    if (BYTES) continue;
    FOR_UNROLLED (int k = 0; k < STEPS * NV; k++) *codes++ = codes_of(words, k / NV, k % NV, 0);
    words += GROUP / FIELDS * NR;
  }
  return BYTES ? words : (const i32 *)end;
}

typedef struct {
  const Factors *factors;
  const i32 *codes;
  i64 count, groups;
  const char *ahead; /* the next panel's codes, which are prefetched as in gemm.h */
  i64 ahead_step, ahead_apart, columns;
  const Output *out;
} RoundedTile;

enum { GROUP_BYTES = GROUP * BITS / 8 * NR }; /* of a panel's codes */

static __attribute__((noinline)) void emit_ragged(const Output *out, vec *sums, i64 rows, i64 row, i64 column, i64 n) {
  FOR_ROLLED (i64 i = 0; i < rows; i++) emit(out, sums + i * NV, 1, 1, row + i, 1, column, n);
}

INLINE void rounded_tile(RoundedTile *t, const Chunk *a, i64 row, i64 column, const int mr) {
  const int nv = NV;
  const i64 count = t->count, groups = BYTES ? t->groups : 1, ahead_step = t->ahead_step, apart = t->ahead_apart;
  const char *ahead = t->ahead;
  const i32 *codes = t->codes;
  _Alignas(VECTOR_BYTES) volatile vec stored[MR][NV]; /* in memory, as the registers hold the chunk's sums */
  FOR_UNROLLED (int i = 0; i < mr; i++)
    FOR_UNROLLED (int at = 0; at < NR; at += LINE_FLOATS) {
      __builtin_prefetch(t->out->data + (row + i) * t->out->stride + column + at, 1);
      if (t->out->residual) __builtin_prefetch(t->out->residual + (row + i) * t->out->residual_stride + column + at);
    }
  EACH_SUM (i, j) stored[i][j] = (vec){0};
  FOR_ROLLED (const Factors *b = t->factors, *end = b + count; b < end; b++, a++) {
    partial parts[MR][NV] = {0};
    FOR_ROLLED (i64 group = 0; group < groups; group++, codes += STEPS * NR, ahead += ahead_step) {
      FOR_UNROLLED (int line = 0; line < GROUP_BYTES / 2 / AHEAD_PARTS; line += CACHE_LINE)
        FOR_UNROLLED (int part = 0; part < AHEAD_PARTS; part++) __builtin_prefetch(ahead + part * apart + line, 0, 2);
      add_group(parts, a->terms + group * STEPS, count, codes, mr, 1);
    }
    EACH_SUM (i, j) stored[i][j] = with_chunk(stored[i][j], parts[i][j], a + i * count, b->zeros[j], b->scales[j]);
  }
  t->ahead = ahead;
  const Output out = *t->out;
  FOR_UNROLLED (int j = 0; j < NV; j++) {
    vec sums[MR];
    FOR_UNROLLED (int i = 0; i < mr; i++) sums[i] = stored[i][j];
    if (t->columns >= (j + 1) * LANES) emit(&out, sums, mr, mr, row, 1, column + j * LANES, LANES);
    else if (t->columns > j * LANES)
      emit_ragged(t->out, (vec *)stored + j, mr, row, column + j * LANES, t->columns % LANES);
  }
}

#define ROUNDED(mr) \
  static __attribute__((noinline)) void rounded_##mr(RoundedTile *t, const Chunk *a, i64 row, i64 column) { \
    if (mr <= TILE_ROWS) rounded_tile(t, a, row, column, mr); \
  }
ROUNDED(1);
ROUNDED(2);
ROUNDED(3);
ROUNDED(4);
ROUNDED(5);
ROUNDED(6);
static void (*const rounded_tiles[MR])(RoundedTile *, const Chunk *, i64, i64) = {rounded_1, rounded_2, rounded_3,
                                                                                  rounded_4, rounded_5, rounded_6};

static void multiply_task(const void *job, i64 index, void *scratch) {
  const RoundedJob *j = job;
  const Blocked *p = j->p;
  const Block block = block_of(&j->grid, index);
  const i64 tiles = CEIL_DIV(block.rows, TILE_ROWS), format = *p->scale_format;
  RoundedTile t = {scratch, .count = j->count, groups_in_chunk(p), .out = &p->out};
  t.ahead_step = CEIL_DIV(GROUP_BYTES, MAX(tiles, 2) * AHEAD_PARTS);
  t.ahead_apart = panel_words(p) * sizeof(i32) / AHEAD_PARTS;
  for (i64 column = block.column; column < block.column + block.columns; column += NR) {
    const i64 next = column / NR + 1;
    t.codes = unpack_panel(j, column / NR, scratch), t.columns = MIN(NR, p->n - column);
    for (i64 at = 0; at < p->blocks * NR; at += NR) prefetch_block(p, format, next * p->blocks * NR + at);
    t.ahead = (const char *)(p->words + next * panel_words(p));
    for (i64 row = block.row, end = row + block.rows; row < end; row += TILE_ROWS)
      rounded_tiles[MIN(TILE_ROWS, end - row) - 1](&t, j->chunks + row * j->count, row, column);
  }
  finish(&p->out, block.row, block.rows, block.column, block.columns);
}

KERNEL(rounded_matmul, Blocked) {
  if (!a->m) return;
  RoundedJob job = {a, a->chunks, BYTES ? a->blocks : CEIL_DIV(a->k, CHUNK) * PLANES, CEIL_DIV(TASK_FLOATS, a->k)};
  team->parallel(team, round_task, &job, CEIL_DIV(a->m, job.rows));
  if (a->m <= (BYTES ? DIRECT_ROWS : FEW_ROWS)) {
    Shares shares = share_columns(a->n, a->k, BITS * PLANES, team->threads);
    return stream((StreamJob){few_rows_round, &job, &a->out, a->m, shares}, team);
  }
  job.grid = cut(a->m, a->n, a->k, job.count * sizeof(Chunk) / sizeof(float), team->threads);
  team->parallel(team, multiply_task, &job, job.grid.down * job.grid.across);
}
