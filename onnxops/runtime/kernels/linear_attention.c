/* The recurrence of linear attention: `recall` in ops/linear_attention.py.

   The columns of a state never mix, so a strip of them goes through all the tokens while it stays in L1. One pass over
   the strip stores a token, looks its query up, decays the state for the next token and looks that one's key up. */
#include "window.h"

enum { WIDE = REGISTERS / 8, STRIP = WIDE * LANES }; /* a pass keeps three rows of WIDE vectors in registers */
enum { TASK_ELEMENTS = 1 << 14 };                    /* of state, times the tokens: worth handing to a thread */

typedef struct {
  const float *data;
  i64 batch, time, head; /* strides */
  i64 heads, size;
} Tokens;
typedef struct {
  i64 batch, length, delta;
  Tokens q, k, v, keep, rate;
  const float *past;
  float *present, *y, *trail; /* `trail`, if it is wanted, gets the state after each token */
} Recall;
typedef struct {
  const Recall *p;
  i64 across, count, per_task; /* strips in a head, in all, and in a task */
} RecallJob;
typedef vec Row[WIDE];

#define EACH_VECTOR(j) FOR_UNROLLED (int j = 0; j < WIDE; j++)

/* The first token of one of `heads` heads. Where `x` has fewer, neighbours share one. */
INLINE const float *first_token(const Tokens *x, i64 batch, i64 head, i64 heads) {
  return x->data + batch * x->batch + head * x->heads / heads * x->head;
}

INLINE void load_row(Row row, const float *from, i64 n) {
  if (n == STRIP) EACH_VECTOR(j) row[j] = load(from + j * LANES);
  else EACH_VECTOR(j) row[j] = j * LANES < n ? load_first(from + j * LANES, MIN(n - j * LANES, LANES)) : (vec){0};
}

INLINE void store_row(float *to, const Row row, i64 n) {
  EACH_VECTOR(j) if (j * LANES < n) store_first(to + j * LANES, row[j], MIN(n - j * LANES, LANES));
}

/* `n` columns from `column` on. */
INLINE void run_strip(const Recall *p, i64 batch, i64 head, i64 column, const i64 n, Row *state) {
  const i64 size = p->k.size, width = p->v.size, heads = p->v.heads, readers = MAX(p->q.heads, heads);
  const i64 group = readers / heads, each = p->keep.size > 1, at = (batch * heads + head) * size * width + column;
  const float *q = first_token(&p->q, batch, head * group, readers), *k = first_token(&p->k, batch, head, heads);
  const float *v = first_token(&p->v, batch, head, heads) + column, *keep = first_token(&p->keep, batch, head, heads);
  const float *rate = first_token(&p->rate, batch, head, heads);
  float *y = p->y + (batch * p->length * readers + head * group) * width + column;

  Row known = {0}; /* what the token's key finds in the decayed state */
  for (i64 i = 0; i < size; i++) {
    Row row;
    __builtin_prefetch(p->past + at + i * width + STRIP);
    __builtin_prefetch(p->present + at + i * width, 1);
    load_row(row, p->past + at + i * width, n);
    EACH_VECTOR(j) known[j] += k[i] * (state[i][j] = row[j] * keep[i * each]);
  }
  for (i64 time = 0; time < p->length; time++) {
    Row change, found = {0};
    load_row(change, v, n);
    if (p->delta) EACH_VECTOR(j) change[j] = *rate * (change[j] - known[j]);
    for (i64 other = 1; other < group; other++) {
      Row sum = {0};
      for (i64 i = 0; i < size; i++)
        EACH_VECTOR(j) sum[j] += q[other * p->q.head + i] * (state[i][j] + k[i] * change[j]);
      store_row(y + other * width, sum, n);
    }
    for (i64 i = 0; p->trail && i < size; i++) {
      Row row;
      EACH_VECTOR(j) row[j] = state[i][j] + k[i] * change[j];
      store_row(p->trail + (((batch * p->length + time) * heads + head) * size + i) * width + column, row, n);
    }
    if (time == p->length - 1) {
      for (i64 i = 0; i < size; i++) {
        Row row;
        EACH_VECTOR(j) found[j] += q[i] * (row[j] = state[i][j] + k[i] * change[j]);
        store_row(p->present + at + i * width, row, n);
      }
    } else {
      const float *next = k + p->k.time;
      keep += p->keep.time;
      for (i64 i = 0; i < size; i += 16)
        __builtin_prefetch(next + p->k.time + i), __builtin_prefetch(q + p->q.time + i);
      __builtin_prefetch(v + p->v.time);
      __builtin_prefetch(y + readers * width, 1);
      EACH_VECTOR(j) known[j] = (vec){0};
      FOR_ROLLED (i64 i = 0; i < size; i++) {
        const float key = k[i], query = q[i], next_key = next[i], factor = keep[i * each];
        EACH_VECTOR(j) {
          vec row = state[i][j] + key * change[j];
          found[j] += query * row;
          known[j] += next_key * (state[i][j] = row * factor);
        }
      }
    }
    store_row(y, found, n);
    q += p->q.time, k += p->k.time, v += p->v.time, rate += p->rate.time, y += readers * width;
  }
}

static void recall_task(const void *job, i64 index, void *scratch) {
  const RecallJob *j = job;
  const Recall *p = j->p;
  for (i64 strip = index * j->per_task; strip < MIN((index + 1) * j->per_task, j->count); strip++) {
    const i64 head = strip / j->across, column = strip % j->across * STRIP, left = p->v.size - column;
    if (left >= STRIP) run_strip(p, head / p->v.heads, head % p->v.heads, column, STRIP, scratch);
    else run_strip(p, head / p->v.heads, head % p->v.heads, column, left, scratch);
  }
}

KERNEL(recall, Recall) {
  const i64 heads = a->batch * a->v.heads, work = a->length * a->k.size * STRIP;
  if (!work) return (void)memcpy(a->present, a->past, heads * a->k.size * a->v.size * sizeof(float));
  RecallJob job = {a, CEIL_DIV(a->v.size, STRIP), heads * CEIL_DIV(a->v.size, STRIP), CEIL_DIV(TASK_ELEMENTS, work)};
  team->parallel(team, recall_task, &job, CEIL_DIV(job.count, job.per_task));
}
