/* Scatter and TopK. */
#include "kernel.h"

#ifdef COMBINE /* with the element type T */
typedef struct {
  i64 size, count, width;
  const i64 *offsets;
  const T *updates;
  T *y;
} Scatter;

typedef struct {
  const Scatter *p;
  i64 share;
} ScatterJob;
enum { SHARED_WIDTH = 16, SHARED_UPDATES = 1 << 16 }; /* less is not worth a second pass over the offsets */

/* Offsets may repeat, so a task takes all the updates of its share of the result, in order. They have been checked. */
static void scatter_task(const void *job, i64 index, void *scratch) {
  const Scatter p = *((const ScatterJob *)job)->p;
  const u64 share = ((const ScatterJob *)job)->share;
  for (i64 i = 0; i < p.count; i++) {
    if (p.offsets[i] - index * share >= share) continue;
    T *y = p.y + p.offsets[i];
    const T *update = p.updates + i * p.width;
    if (p.width == 1) *y = COMBINE(*y, *update);
    else
      FOR_VECTORS (i64 j = 0; j < p.width; j++) y[j] = COMBINE(y[j], update[j]);
  }
}

KERNEL(scatter, Scatter) {
  i64 tasks = a->width >= SHARED_WIDTH && a->count * a->width >= SHARED_UPDATES ? MIN(team->threads, a->width / 8) : 1;
  team->parallel(team, scatter_task, &(ScatterJob){a, CEIL_DIV(a->size, tasks)}, tasks);
}
#else
typedef struct {
  i64 rows, n, k;
  const i64 *keys;
  i64 *indices;
} TopK;
enum { TASK_KEYS = 4096 }; /* enough to be worth handing to a thread */

INLINE int worse(const i64 *keys, i64 a, i64 b) { return keys[a] < keys[b] || keys[a] == keys[b] && a > b; }

/* Puts `item` at `at` in a heap with the worst on top, and lets it sink. */
static void sink(const i64 *keys, i64 *heap, i64 size, i64 at, i64 item) {
  for (i64 child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && worse(keys, heap[child + 1], heap[child]);
    if (!worse(keys, heap[child], item)) break;
    heap[at] = heap[child];
  }
  heap[at] = item;
}

static void top_task(const void *job, i64 index, void *scratch) {
  const TopK *p = job;
  for (i64 k = p->k, rows = CEIL_DIV(TASK_KEYS, p->n), row = index * rows; row < MIN((index + 1) * rows, p->rows);
       row++) {
    const i64 *keys = p->keys + row * p->n;
    i64 *heap = p->indices + row * k;
    for (i64 i = k - 1; i >= 0; i--) sink(keys, heap, k, i, i);
    for (i64 i = k; i < p->n; i++)
      if (keys[i] > keys[heap[0]]) sink(keys, heap, k, 0, i);
    for (i64 size = k - 1; size > 0; size--) {
      i64 last = heap[size];
      heap[size] = heap[0];
      sink(keys, heap, size, 0, last);
    }
  }
}

/* The indices of each row's k largest keys, from the largest; of equal ones the first wins. */
KERNEL(top_k, TopK) {
  if (a->k) team->parallel(team, top_task, a, CEIL_DIV(a->rows, CEIL_DIV(TASK_KEYS, a->n)));
}
#endif
