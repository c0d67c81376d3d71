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
  i64 *indices, *orders; /* `orders` is null, or has room for two of each row's, to sort the whole row */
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

static void top_by_heap(const i64 *keys, i64 n, i64 k, i64 *heap) {
  for (i64 i = k - 1; i >= 0; i--) sink(keys, heap, k, i, i);
  for (i64 i = k, least = keys[heap[0]]; i < n; i++)
    if (keys[i] > least) sink(keys, heap, k, 0, i), least = keys[heap[0]];
  for (i64 size = k - 1; size > 0; size--) {
    i64 last = heap[size];
    heap[size] = heap[0];
    sink(keys, heap, size, 0, last);
  }
}

INLINE u8 digit_of(i64 key, int shift) { return (u64)(key ^ ~LOWEST) >> shift; } /* the largest key's are the least */

/* A radix sort, which skips the digits that all keys share. */
static void top_by_sorting(const i64 *keys, i64 n, i64 k, i64 *top, i64 *order, i64 *next) {
  u64 varying = 0;
  FOR_VECTORS (i64 i = 0; i < n; i++) order[i] = i, varying |= keys[i] ^ keys[0];
  for (int shift = 0; shift < 64; shift += 8) {
    if (!(u8)(varying >> shift)) continue;
    i64 starts[257] = {0}, *sorted = next;
    FOR_SCALARS (i64 i = 0; i < n; i++) starts[digit_of(keys[i], shift) + 1]++;
    FOR_SCALARS (int digit = 0; digit < 256; digit++) starts[digit + 1] += starts[digit];
    FOR_SCALARS (i64 i = 0; i < n; i++) sorted[starts[digit_of(keys[order[i]], shift)]++] = order[i];
    next = order, order = sorted;
  }
  memcpy(top, order, k * sizeof *top);
}

static void top_task(const void *job, i64 index, void *scratch) {
  const TopK *p = job;
  const i64 n = p->n, k = p->k, rows = CEIL_DIV(TASK_KEYS, n);
  for (i64 row = index * rows; row < MIN((index + 1) * rows, p->rows); row++) {
    i64 *top = p->indices + row * k;
    if (p->orders) top_by_sorting(p->keys + row * n, n, k, top, p->orders + 2 * row * n, p->orders + (2 * row + 1) * n);
    else top_by_heap(p->keys + row * n, n, k, top);
  }
}

/* The indices of each row's k largest keys, from the largest; of equal ones the first wins. */
KERNEL(top_k, TopK) {
  if (a->k) team->parallel(team, top_task, a, CEIL_DIV(a->rows, CEIL_DIV(TASK_KEYS, a->n)));
}
#endif
