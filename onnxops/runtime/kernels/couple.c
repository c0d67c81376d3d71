/* Class probabilities from pairwise ones, as `couple` in ops/ml/svm.py computes them. */
#include "kernel.h"

typedef struct {
  i64 rows, classes;
  const double *duels;
  double *p;
} Couple;
enum { MOST_ROUNDS = 100, TASK_DUELS = 512 };

INLINE i64 rows_per_task(const Couple *a) { return CEIL_DIV(TASK_DUELS, a->classes * a->classes); }

/* It minimises p'Qp. `slope` is Qp, and is kept up to date with each change of p. */
static void couple_row(i64 n, const double *duel, double *restrict p, double *restrict q, double *restrict slope) {
  FOR_SCALARS (i64 i = 0; i < n; i++) p[i] = 1.0 / n, q[i * n + i] = 0;
  for (i64 i = 0; i < n; i++)
    FOR_SCALARS (i64 j = i + 1; j < n; j++, duel++) {
      double won = *duel, lost = 1 - won;
      q[i * n + i] += lost * lost, q[j * n + j] += won * won;
      q[i * n + j] = q[j * n + i] = -won * lost;
    }
  for (int round = 0; round < MOST_ROUNDS; round++) {
    double value = 0;
    FOR_SCALARS (i64 i = 0; i < n; i++) {
      double sum = 0;
      FOR_SCALARS (i64 j = 0; j < n; j++) sum += q[i * n + j] * p[j];
      slope[i] = sum, value += p[i] * sum;
    }
    int unsettled = 0;
    FOR_SCALARS (i64 i = 0; i < n; i++) unsettled |= __builtin_fabs(slope[i] - value) >= 0.005 / n;
    if (!unsettled) return;
    for (i64 i = 0; i < n; i++) {
      double change = (value - slope[i]) / q[i * n + i], scale = 1 / (1 + change);
      value = (value + change * (change * q[i * n + i] + 2 * slope[i])) * scale * scale;
      p[i] += change;
      FOR_VECTORS (i64 j = 0; j < n; j++) slope[j] = (slope[j] + change * q[i * n + j]) * scale, p[j] *= scale;
    }
  }
}

static void couple_task(const void *job, i64 index, void *scratch) {
  const Couple *a = job;
  i64 n = a->classes, first = index * rows_per_task(a);
  for (i64 row = first; row < MIN(first + rows_per_task(a), a->rows); row++)
    couple_row(n, a->duels + row * (n * (n - 1) / 2), a->p + row * n, (double *)scratch + n, scratch);
}

KERNEL(couple, Couple) { team->parallel(team, couple_task, a, CEIL_DIV(a->rows, rows_per_task(a))); }
