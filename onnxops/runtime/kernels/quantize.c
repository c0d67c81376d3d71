/* DynamicQuantizeLinear's scale and zero point, from the range of a tensor. */
#include "scalar.h"

#define SHARE_FLOATS 8192 /* enough to be worth handing to a thread */
#define MOST_SHARES 32    /* their results are on the stack */

typedef struct {
  i64 size;
  const float *x;
  float *scale;
  u8 *zero;
} Range;
typedef struct {
  const Range *p;
  i64 shares;
  u32 *negative;
  i32 *positive;
} RangeJob;

/* As unsigned integers the largest bits are the most negative float's, and as signed ones the most positive's. Either
   way a NaN comes out on top, and integer maxima vectorize where those of floats would not. */
static void range_task(const void *job, i64 index, void *scratch) {
  const RangeJob *j = job;
  u32 negative = bits_of(-0.0f);
  i32 positive = 0;
  for (i64 i = j->p->size * index / j->shares, end = j->p->size * (index + 1) / j->shares; i < end; i++) {
    u32 bits = bits_of(j->p->x[i]);
    negative = MAX(negative, bits), positive = MAX(positive, (i32)bits);
  }
  j->negative[index] = negative, j->positive[index] = positive;
}

KERNEL(choose_scale, Range) {
  u32 negative[MOST_SHARES];
  i32 positive[MOST_SHARES];
  RangeJob job = {a, MIN(a->size / SHARE_FLOATS + 1, MOST_SHARES), negative, positive};
  team->parallel(team, range_task, &job, job.shares);
  for (i64 i = 1; i < job.shares; i++) *negative = MAX(*negative, negative[i]), *positive = MAX(*positive, positive[i]);
  float low = from_bits(*negative), high = from_bits(*positive);
  *a->scale = high == low ? 1 : (high - low) / 255;
  *a->zero = quantized(-low / *a->scale, 0, 0, 255);
}
