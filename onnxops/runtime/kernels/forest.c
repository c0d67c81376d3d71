/* Tallies the votes of a tree ensemble. Several walks go on side by side with no branch, so that their loads overlap.
   The unit defines the features' type T, and KEY, an unsigned integer as wide. lower/ml.py lays the tables out. */
#include "kernel.h"

/* A node is four keys in `nodes`, interleaved with its sibling's. A walk goes on to the node at NEXT, or to the one
   after it if the feature's key is among the SPAN that begin at START, which may wrap around. A leaf leads to itself,
   and its START says where its votes are. */
enum { START = 0, SPAN = 2, FEATURE = 4, NEXT = 6 };
typedef struct {
  i32 root, depth;
} Tree;
typedef struct {
  double weight;
  i32 target, more; /* whether the next vote is the same leaf's */
} Vote;
enum { ADD_ROWS, ADD_VOTES, LEAST_VOTE, GREATEST_VOTE }; /* in the first, a leaf has a weight for every target */
typedef struct {
  i64 rows, stride, features, tree_count, targets, tally, steps; /* `steps` is the sum of the depths */
  const T *x;
  const i64 *columns; /* where in a row each of the `features` is */
  const Tree *trees;
  const KEY *nodes;
  const void *votes;
  double *scores;
} Forest;
typedef struct {
  const Forest *forest;
  i64 rows;
} Job;
enum { WALKS = 8, MOST_ROWS = 128, TASK_STEPS = 8192 }; /* the last is enough to be worth handing to a thread */
#define SIGN ((KEY)1 << (8 * sizeof(KEY) - 1))
#define NO_VOTE (-1ll) /* the bits of a NaN */

/* Keys wrap around in the order of the numbers, with one for both zeros, and one for NaN between the infinities. */
INLINE KEY key_of(T x) {
  KEY bits = __builtin_bit_cast(KEY, x);
  return x != x ? SIGN : bits & SIGN ? SIGN - bits : bits;
}

/* Takes each walk to its leaf. They read one row's keys, or else `apart` is 1, and each reads its own row's. */
INLINE void descend(const KEY *nodes, const KEY *keys, const int apart, u64 at[WALKS], i64 depth) {
  for (u64 moved = 1; depth > 0 && moved; depth -= 2) {
    moved = 0;
    FOR_UNROLLED (int step = 0; step < 2; step++)
      FOR_UNROLLED (int i = 0; i < WALKS; i++) {
        const KEY *node = nodes + at[i];
        if (step) moved |= node[NEXT] ^ at[i];
        at[i] = node[NEXT] + (keys[(u64)node[FEATURE] + i * apart] - node[START] < node[SPAN]);
        __asm__("" : "+r"(at[i])); /* or clang makes vector gathers of the walks, which are slower */
      }
  }
}

INLINE void count(const Forest *p, const int tally, u64 leaf, double *scores) {
  u64 first = p->nodes[leaf + START];
  if (tally == ADD_ROWS) {
    const double *weights = (const double *)p->votes + first;
    FOR_VECTORS (i64 target = 0; target < p->targets; target++) scores[target] += weights[target];
    return;
  }
  const Vote *vote = (const Vote *)p->votes + first;
  do {
    if (tally == ADD_VOTES) scores[vote->target] += vote->weight;
    else if (vote->target >= 0) {
      double old = scores[vote->target], new = vote->weight;
      if (__builtin_bit_cast(i64, old) == NO_VOTE || new != new || (tally == LEAST_VOTE ? new < old : new > old))
        scores[vote->target] = new;
    }
  } while (vote++->more);
}

/* Whole groups of rows go through one tree at a time, which then stays in cache. A row that is left over goes through
   several trees at a time. Either way its votes are counted in the trees' order, so it gets the same bits. */
INLINE void walk(const Forest *p, const int tally, const KEY *keys, i64 rows, double *scores) {
  i64 whole = rows / WALKS * WALKS, targets = p->targets;
  u64 at[WALKS];
  for (const Tree *tree = p->trees; whole && tree < p->trees + p->tree_count; tree++)
    for (i64 row = 0; row < whole; row += WALKS) {
      FOR_UNROLLED (int i = 0; i < WALKS; i++) at[i] = tree->root;
      descend(p->nodes, keys + row * p->features, 1, at, tree->depth);
      FOR_UNROLLED (int i = 0; i < WALKS; i++) count(p, tally, at[i], scores + (row + i) * targets);
    }
  for (i64 row = whole; row < rows; row++)
    for (i64 first = 0; first < p->tree_count; first += WALKS) {
      i32 depth = 0;
      FOR_UNROLLED (int i = 0; i < WALKS; i++) {
        const Tree *tree = p->trees + MIN(first + i, p->tree_count - 1);
        at[i] = tree->root, depth = MAX(depth, tree->depth);
      }
      descend(p->nodes, keys + whole * p->features + row - whole, 0, at, depth);
      FOR_UNROLLED (int i = 0; i < WALKS; i++)
        if (first + i < p->tree_count) count(p, tally, at[i], scores + row * targets);
    }
}

static void forest_task(const void *job, i64 index, void *scratch) {
  const Forest p = *((const Job *)job)->forest;
  i64 share = ((const Job *)job)->rows, first = index * share, rows = MIN(share, p.rows - first);
  KEY *keys = scratch; /* [groups of rows][features][WALKS] */
  i64 whole = rows / WALKS * WALKS;
  for (i64 row = 0; row < whole; row += WALKS) {
    const T *x = p.x + (first + row) * p.stride;
    FOR_ROLLED (i64 i = 0; i < p.features; i++) {
      T column[WALKS];
      FOR_UNROLLED (int j = 0; j < WALKS; j++) column[j] = x[j * p.stride + p.columns[i]];
      FOR_VECTORS (int j = 0; j < WALKS; j++) keys[row * p.features + i * WALKS + j] = key_of(column[j]);
    }
  }
  for (i64 row = whole; row < rows; row++) {
    const T *x = p.x + (first + row) * p.stride;
    KEY *own = keys + whole * p.features + row - whole;
    FOR_SCALARS (i64 i = 0; i < p.features; i++) own[i * WALKS] = key_of(x[p.columns[i]]);
  }
  double *scores = p.scores + first * p.targets;
  memset(scores, p.tally <= ADD_VOTES ? 0 : NO_VOTE, rows * p.targets * sizeof(double));
  if (p.tally == ADD_ROWS) walk(&p, ADD_ROWS, keys, rows, scores);
  else if (p.tally == ADD_VOTES) walk(&p, ADD_VOTES, keys, rows, scores);
  else {
    walk(&p, p.tally, keys, rows, scores);
    for (i64 i = 0; i < rows * p.targets; i++)
      if (__builtin_bit_cast(i64, scores[i]) == NO_VOTE) scores[i] = 0;
  }
}

KERNEL(forest, Forest) {
  i64 rows = MAX(CEIL_DIV(a->rows, 2 * team->threads), CEIL_DIV(TASK_STEPS, a->steps + a->features + 1));
  i64 most = MIN(MOST_ROWS, SCRATCH_BYTES / sizeof(KEY) / MAX(a->features, 1) / WALKS * WALKS);
  Job job = {a, MIN(rows > WALKS / 2 ? CEIL_DIV(rows, WALKS) * WALKS : rows, most)};
  team->parallel(team, forest_task, &job, CEIL_DIV(a->rows, job.rows));
}
