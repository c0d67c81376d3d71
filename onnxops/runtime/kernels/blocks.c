/* Floats times block-quantized weights, in float32. */
#define MIDDLE (1 << (BITS - 1))
#include "blocks.h"
#include "dot.h"

enum {
  DIRECT_ROWS = 4,   /* up to this many, unpacking for each product is quicker than going through scratch */
  WORDS_AHEAD = 512, /* how far ahead more rows prefetch the codes: 2 KB */
};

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

/* Lays a row out for `direct_round`: its terms times their PLACE, and zeros to the end of the last block. */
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

/* Straight from the codes. Few rows make few sums, so each is split in `ways` to keep the adders busy. */
INLINE void direct_round(const Blocked *product, Round round, RoundSums sums, const int mr) {
  const Blocked p = *product;
  const int nv = NV, ways = mr == 1 ? 2 : 1;
  const i64 words = p.block_size / FIELDS * NR, stride = p.blocks * p.block_size, format = *p.scale_format;
  const Streams streams = streams_of(&p, round);
  memset(sums, 0, mr * sizeof(*sums));
  for (i64 block = 0; block < p.blocks; block++)
    FOR_ROLLED (i64 s = 0; s < round.live; s++) {
      const i64 at = streams.blocks[s] + block * NR;
      const i32 *w = (const i32 *)streams.words[s] + block * words;
      const float *a = p.a + block * p.block_size;
      vec acc[2][DIRECT_ROWS][NV] = {0}, offsets[FIELDS / 2][NV];
      FOR_UNROLLED (int field = 0; field < FIELDS / 2; field++)
        FOR_UNROLLED (int j = 0; j < NV; j++)
          offsets[field][j] = offset_of(zero_points(p.zeros, at + j * LANES), field);
      prefetch_block(&p, format, at);
      FOR_ROLLED (i64 word = 0; word < words; word += NR, w += NR, a += FIELDS) {
        if (word % (STREAMS * NR) == 0) prefetch_codes(&streams, (block + 1) * words + word + s * NR);
        FOR_UNROLLED (int field = 0; field < FIELDS; field++)
          EACH_SUM (i, j)
            acc[field % ways][i][j] +=
                a[i * stride + field] * centered(((const ivec *)w)[j], offsets[field % (FIELDS / 2)][j], field);
      }
      vec scales[NV];
      FOR_UNROLLED (int j = 0; j < NV; j++) scales[j] = load_as(format, p.scales, at + j * LANES);
      EACH_SUM (i, j) sums[i][s][j] += (ways > 1 ? acc[0][i][j] + acc[1][i][j] : acc[0][i][j]) * scales[j];
    }
}

#define DIRECT(mr) \
  static void direct_##mr(const void *p, Round round, RoundSums sums) { direct_round(p, round, sums, mr); }
DIRECT(1);
DIRECT(2);
DIRECT(3);
DIRECT(4);
static MultiplyRound *const direct_rounds[DIRECT_ROWS] = {direct_1, direct_2, direct_3, direct_4};

static void unpack_panel(const Blocked *p, i64 panel, float *to) {
  const i64 words = p->block_size / FIELDS, format = *p->scale_format;
  const i32 *w = p->words + panel * panel_words(p);
  for (i64 at = panel * p->blocks * NR, end = at + p->blocks * NR; at < end; at += NR)
    for (i64 word = 0; word < words; word++, w += NR, to += FIELDS * NR)
      FOR_UNROLLED (int j = 0; j < NR; j += LANES) {
        vec scale = load_as(format, p->scales, at + j), zero = zero_points(p->zeros, at + j);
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

/* `direct_round` scales a block after its sum, which terms this large might overflow though the result is finite. */
static int has_huge_terms(const Blocked *p) {
  int found = 0;
  for (i64 i = 0; i < p->m; i++)
    for (i64 k = 0; k < p->k; k++) found |= magnitude(p->a[i * p->a_stride + k]) > 0x1p100f;
  return found;
}

KERNEL(blocked_matmul, Blocked) {
  if (!a->m || !a->n) return;
  if (a->m > DIRECT_ROWS || has_huge_terms(a)) {
    BlockedJob job = {a, cut(a->m, a->n, a->k, a->k, team->threads)};
    return team->parallel(team, many_task, &job, job.grid.down * job.grid.across);
  }
  Blocked prepared = *a;
  prepared.a = team->scratch;
  for (i64 i = 0; i < a->m; i++)
    prepare_row(a, a->a + i * a->a_stride, (float *)team->scratch + i * a->blocks * a->block_size);
  Shares shares = share_columns(a->n, a->k, BITS, team->threads);
  stream((StreamJob){direct_rounds[a->m - 1], &prepared, &a->out, a->m, shares}, team);
}
