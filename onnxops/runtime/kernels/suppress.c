/* NonMaxSuppression, for each image and class. */
#include "scalar.h"
#pragma clang fp contract(off) /* an overlap right at the threshold must round as it does on the walk */

typedef struct {
  i64 images, classes, count, centered;
  const float *boxes, *scores, *overlap, *floor; /* with no floor, any score but NaN passes */
  const i64 *most;
  /* Each task lists `picked` positions among the scores, in its own row of `picks`. The lists are then joined. */
  i64 *picks, *picked, *total;
} Suppress;

enum { TOP, LEFT, BOTTOM, RIGHT, AREA, FIELDS };
enum { RUN = 4 * LANES }; /* kept boxes that a candidate meets between two looks at the result */

/* Larger for a higher score, and of equal scores for the earlier box. */
INLINE i64 key_of(float score, i64 box) {
  i64 size = bits_of(magnitude(score));
  return (score < 0 ? -size : size) * (1ll << 32) + (__INT_MAX__ - box);
}

static void sink(i64 *heap, i64 size, i64 at, i64 key) {
  for (i64 child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && heap[child + 1] > heap[child];
    if (heap[child] < key) break;
    heap[at] = heap[child];
  }
  heap[at] = key;
}

static void read_box(const float *given, i64 centered, float box[FIELDS]) {
  for (int axis = 0; axis < 2; axis++) {
    float a = given[axis], b = given[axis + 2];
    float first = centered ? a - b / 2 : a, second = centered ? a + b / 2 : b;
    box[TOP + axis] = MIN(first, second), box[BOTTOM + axis] = MAX(first, second);
  }
  box[AREA] = (box[BOTTOM] - box[TOP]) * (box[RIGHT] - box[LEFT]);
}

/* `kept` is [FIELDS][stride]. */
static int overlaps_any(const float box[FIELDS], const float *kept, i64 stride, i64 count, float overlap) {
  int any = 0;
  for (i64 start = 0; start < count && !any; start += RUN)
    FOR_VECTORS (i64 i = start; i < MIN(start + RUN, count); i++) {
#define KEPT(field) kept[field * stride + i]
      float height = relu(MIN(KEPT(BOTTOM), box[BOTTOM]) - MAX(KEPT(TOP), box[TOP]));
      float shared = height * relu(MIN(KEPT(RIGHT), box[RIGHT]) - MAX(KEPT(LEFT), box[LEFT]));
      any |= shared / (KEPT(AREA) + box[AREA] - shared) > overlap;
    }
  return any;
}

/* Candidates come off a heap, since a limit often ends the work long before the last. */
static void suppress_task(const void *job, i64 index, void *scratch) {
  const Suppress *p = job;
  const float *scores = p->scores + index * p->count, *boxes = p->boxes + index / p->classes * p->count * 4;
  i64 *heap = scratch, size = 0, picked = 0;
  for (i64 i = 0; i < p->count; i++)
    if (p->floor ? scores[i] > *p->floor : scores[i] == scores[i]) heap[size++] = key_of(scores[i], i);
  for (i64 i = size / 2 - 1; i >= 0; i--) sink(heap, size, i, heap[i]);
  float *kept = (float *)(heap + size), box[FIELDS];
  for (const i64 stride = size; size && picked < *p->most;) {
    i64 best = __INT_MAX__ - (u32)heap[0];
    size--, sink(heap, size, 0, heap[size]);
    read_box(boxes + best * 4, p->centered, box);
    if (overlaps_any(box, kept, stride, picked, *p->overlap)) continue;
    for (int field = 0; field < FIELDS; field++) kept[field * stride + picked] = box[field];
    p->picks[index * p->count + picked++] = index * p->count + best;
  }
  p->picked[index] = picked;
}

KERNEL(suppress, Suppress) {
  if (!(*a->overlap >= 0 && *a->overlap <= 1)) return refuse(team, 1, 0);
  team->parallel(team, suppress_task, a, a->images * a->classes);
  i64 total = 0;
  for (i64 row = 0; row < a->images * a->classes; row++)
    for (i64 i = 0; i < a->picked[row]; i++) a->picks[total++] = a->picks[row * a->count + i];
  *a->total = total;
}
