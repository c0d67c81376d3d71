/* Sums the votes of a tree ensemble. Several walks go on side by side with no branch, so that their loads overlap. */
#include "kernel.h"

/* `test` holds the feature, and in its low bits which outcomes pass: less, equal, greater, NaN. A leaf leads to itself.
 */
typedef struct {
  float threshold;
  u32 test, next[2];
} Branch;
typedef struct {
  i64 rows, features, trees, targets;
  const float *x;
  const i32 *roots;
  const Branch *nodes;
  const i32 *vote_start, *vote_target;
  const double *vote_weight;
  double *scores;
} Forest;
enum { OUTCOME_BITS = 4, WALKS = 8, ROWS = 32 }; /* WALKS go side by side, and a task takes ROWS rows */

INLINE int passes(float x, const Branch *node) {
#ifdef ONLY_TEST
  return x ONLY_TEST node->threshold;
#else
  return node->test >> (x != x ? 3 : (x >= node->threshold) + (x > node->threshold)) & 1;
#endif
}

static void forest_task(const void *job, i64 index, void *scratch) {
  const Forest *p = job;
  i64 first = index * ROWS, end = MIN(first + ROWS, p->rows);
  memset(p->scores + first * p->targets, 0, (end - first) * p->targets * sizeof(double));
  for (i64 tree = 0, row = first; tree < p->trees;) {
    u32 at[WALKS];
    i64 rows[WALKS], count = 0;
    const float *x[WALKS];
    FOR_UNROLLED (int i = 0; i < WALKS; i++) {
      at[i] = p->roots[MIN(tree, p->trees - 1)], rows[i] = row, x[i] = p->x + row * p->features;
      count += tree < p->trees;
      if (++row == end) row = first, tree++;
    }
    for (u32 moved = 1; moved;) {
      moved = 0;
      FOR_UNROLLED (int i = 0; i < WALKS; i++) {
        const Branch *node = p->nodes + at[i];
        u32 next = node->next[passes(x[i][node->test >> OUTCOME_BITS], node)];
        __asm__("" : "+r"(next)); /* or clang makes vector gathers of the walks, which are slower */
        moved |= next ^ at[i];
        at[i] = next;
      }
    }
    for (i64 i = 0; i < count; i++)
      FOR_ROLLED (i64 vote = p->vote_start[at[i]]; vote < p->vote_start[at[i] + 1]; vote++)
        p->scores[rows[i] * p->targets + p->vote_target[vote]] += p->vote_weight[vote];
  }
}

KERNEL(forest, Forest) { team->parallel(team, forest_task, a, CEIL_DIV(a->rows, ROWS)); }
