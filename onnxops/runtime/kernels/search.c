/* Looks each element up among ascending keys of the type T, with no branch on the data. There is at least one key. */
#include "kernel.h"

typedef struct {
  i64 count, key_count;
  const T *x, *keys;
  const i64 *values;
  i64 *found;
} Search;
enum { SEARCHES = 8, TASK_ELEMENTS = 2048 }; /* SEARCHES go side by side, so that their loads overlap */

INLINE void search_some(const Search *p, i64 first, const int count) {
  i64 at[SEARCHES] = {0};
  for (i64 left = p->key_count, half; (half = left / 2); left -= half)
    FOR_UNROLLED (int i = 0; i < count; i++) {
      i64 onward = -(p->keys[at[i] + half] <= p->x[first + i]);
      __asm__("" : "+r"(onward)); /* or clang makes a branch of it */
      at[i] += half & onward;
    }
  FOR_UNROLLED (int i = 0; i < count; i++)
    p->found[first + i] = p->values[at[i]] | -(p->keys[at[i]] != p->x[first + i]);
}

static void search_task(const void *job, i64 index, void *scratch) {
  const Search p = *(const Search *)job;
  i64 at = index * TASK_ELEMENTS, end = MIN(at + TASK_ELEMENTS, p.count);
  for (; at + SEARCHES <= end; at += SEARCHES) search_some(&p, at, SEARCHES);
  for (; at < end; at++) search_some(&p, at, 1);
}

KERNEL(search, Search) { team->parallel(team, search_task, a, CEIL_DIV(a->count, TASK_ELEMENTS)); }
