/* The entry points of attention.h: plain attention, and GroupQueryAttention, which adds rotary embedding and a cache.
 */
#include "attention.h"

KERNEL(attention, Attend) { attend_all(a, team); }

/* The keys, or the values. A `past` that is the `present` is changed in place. */
typedef struct {
  Rows new, past, present;
  Rows staged; /* a windowed cache plus all the new rows: the first new tokens see rows that the last ones evict */
} Cache;

typedef struct {
  Attend attend; /* its q, starts and ends are buffers to fill; its keys and values are set here */
  Rows q, positions;
  Cache caches[2];
  const i32 *lasts; /* the position of each batch entry's last token */
  const float *cos, *sin;
  i64 angles, pairs, interleaved;
  i64 past_rows, present_rows, total;
  i64 cleared; /* the rows after the new ones become zeros, up to here */
  i64 window;  /* of a cache that keeps only its last rows, or 0 */
} Grouped;

enum { BAD_LENGTH = 1, BAD_POSITION, SHORT_PAST, NO_MEMORY };
enum { TOKENS = 16 }; /* in a task that rotates */

typedef struct {
  const Grouped *p;
  Team *team;
  int stages;
} GroupedJob;

/* For one batch entry: its first new token, and how many rows the cache had lost before it, and loses now. */
typedef struct {
  i64 start, lost, evicted;
} Turn;

/* How many of `tokens` a windowed cache has evicted. When it is full, it evicts all the rows outside the window. */
static i64 lost_of(const Grouped *p, i64 tokens) {
  i64 at_once = p->past_rows - p->window + 1;
  return p->window ? CEIL_DIV(MAX(tokens - p->past_rows, 0), at_once) * at_once : 0;
}

static Turn turn_of(const Grouped *p, i64 entry) {
  i64 end = p->lasts[entry] + 1ll, start = MAX(end - p->attend.queries, 0);
  return (Turn){start, lost_of(p, start), lost_of(p, end) - lost_of(p, start)};
}

INLINE i64 position_of(const Grouped *p, i64 entry, i64 token) {
  if (!p->positions.data) return turn_of(p, entry).start + token;
  return ((i64 *)p->positions.data)[entry * p->positions.batch[1] + token * p->positions.row];
}

/* Makes the `rows` rows at `to` the first `kept` of those at `from`, then leaves space for `added`, then has zeros. Of
   what it changes in place, the first `old` rows can be put back. */
static void move_rows(const GroupedJob *job, weight *to, const weight *from, i64 kept, i64 added, i64 rows, i64 old) {
  const i64 size = job->p->attend.depth, bytes = size * sizeof(weight), end = MAX(kept + added, rows);
  const i64 dropped = old && to < from && from < to + old * size ? (from - to) / size : 0;
  const i64 first = from == to || dropped ? kept + dropped : 0;
  Team *team = job->team;
  if (!team->remember(team, to + first * size, (MIN(end, old) - first) * bytes, 0) ||
      !team->remember(team, to, dropped * bytes, kept * bytes)) {
    team->fault = NO_MEMORY;
    return;
  }
  if (from != to && kept) __builtin_memmove(to, from, kept * bytes);
  if (end > kept + added) memset(to + (kept + added) * size, 0, (end - kept - added) * bytes);
}

INLINE i64 rows_in_place(const Grouped *p, const Cache *cache) {
  return cache->past.data == cache->present.data ? p->past_rows : 0;
}

static void keep_past(const void *given, i64 index, void *scratch) {
  const GroupedJob *job = given;
  const Grouped *p = job->p;
  const Attend *a = &p->attend;
  const Cache *cache = p->caches + index % 2;
  const Turn turn = turn_of(p, index / 2 / a->batch[2]);
  const weight *past = AT(weight, cache->past, index / 2, 0);
  const i64 kept = turn.start - turn.lost;
  if (job->stages)
    return move_rows(job, AT(weight, cache->staged, index / 2, 0), past, kept, a->queries, p->past_rows + a->queries,
                     0);
  move_rows(job, AT(weight, cache->present, index / 2, 0), past + turn.evicted * a->depth, kept - turn.evicted,
            a->queries, p->cleared, rows_in_place(p, cache));
}

static void keep_staged(const void *given, i64 index, void *scratch) {
  const GroupedJob *job = given;
  const Grouped *p = job->p;
  const Attend *a = &p->attend;
  const Cache *cache = p->caches + index % 2;
  const Turn turn = turn_of(p, index / 2 / a->batch[2]);
  const i64 kept = MIN(turn.start - turn.lost + a->queries - turn.evicted, p->present_rows);
  move_rows(job, AT(weight, cache->present, index / 2, 0),
            AT(weight, cache->staged, index / 2, 0) + turn.evicted * a->depth, kept, 0, p->cleared,
            rows_in_place(p, cache));
}

static void rotate(const Grouped *p, const float *x, i64 position, float *y) {
  const i64 pairs = p->pairs;
  const float *cos = p->cos + position * pairs, *sin = p->sin + position * pairs;
  if (p->interleaved)
    EACH_SHORT(i, pairs, y[2 * i] = x[2 * i] * cos[i] - x[2 * i + 1] * sin[i];
               y[2 * i + 1] = x[2 * i + 1] * cos[i] + x[2 * i] * sin[i])
  else
    EACH_SHORT(i, pairs, y[i] = x[i] * cos[i] - x[pairs + i] * sin[i];
               y[pairs + i] = x[pairs + i] * cos[i] + x[i] * sin[i])
  memcpy(y + 2 * pairs, x + 2 * pairs, (p->attend.depth - 2 * pairs) * sizeof(float));
}

static void add_tokens(const void *given, i64 index, void *scratch) {
  const GroupedJob *job = given;
  const Grouped *p = job->p;
  const Attend *a = &p->attend;
  const i64 tasks = CEIL_DIV(a->queries, TOKENS), entry = index / tasks, first = index % tasks * TOKENS;
  const i64 start = *AT(i64, a->starts, entry * a->batch[2], 0);
  for (i64 token = first; token < MIN(first + TOKENS, a->queries); token++)
    for (i64 group = entry * a->batch[2], position = position_of(p, entry, token); group < (entry + 1) * a->batch[2];
         group++) {
      for (i64 head = 0; head < a->batch[3]; head++)
        rotate(p, AT(float, p->q, group, head) + token * p->q.row, position,
               AT(float, a->q, group, head) + token * a->q.row);
      for (const Cache *cache = p->caches; cache < p->caches + 2; cache++) {
        const float *x = AT(float, cache->new, group, 0) + token * cache->new.row;
        weight *to = AT(weight, job->stages ? cache->staged : cache->present, group, 0) + (start + token) * a->depth;
        if (cache == p->caches) rotate(p, x, position, scratch), x = scratch;
        EACH_SHORT(i, a->depth, to[i] = to_weight(x[i]));
      }
    }
}

/* Caches that are changed in place are moved by the calling thread, since only it may write the undo journal. */
static void for_each_cache(const GroupedJob *job, Task *task) {
  const Grouped *p = job->p;
  const i64 count = 2 * group_count(&p->attend);
  if (!rows_in_place(p, p->caches) && !rows_in_place(p, p->caches + 1))
    return job->team->parallel(job->team, task, job, count);
  for (i64 index = 0; index < count && !job->team->fault; index++) task(job, index, 0);
}

KERNEL(grouped, Grouped) {
  GroupedJob job = {a, team, a->window && a->attend.queries > 1};
  Attend attend = a->attend;
  const i64 shortest =
      attend.queries == a->total ? MIN(a->total, 1) : attend.queries; /* a first prompt may be padded */
  for (i64 entry = 0; entry < attend.batch[1]; entry++) {
    const Turn turn = turn_of(a, entry);
    const i64 end = a->lasts[entry] + 1ll, lost = turn.lost + (job.stages ? 0 : turn.evicted);
    if (end < shortest || end > a->total) return refuse(team, BAD_LENGTH, end);
    if (turn.start - turn.lost > a->past_rows) return refuse(team, SHORT_PAST, turn.start);
    for (i64 token = 0; token < attend.queries && a->pairs; token++)
      if ((u64)position_of(a, entry, token) >= a->angles)
        return refuse(team, BAD_POSITION, position_of(a, entry, token));
    ((i64 *)attend.starts.data)[entry] = turn.start - lost;
    ((i64 *)attend.ends.data)[entry] = attend.right < 0 ? end : turn.start - lost + attend.queries;
  }
  for_each_cache(&job, keep_past);
  if (team->fault) return;
  team->parallel(team, add_tokens, &job, attend.batch[1] * CEIL_DIV(attend.queries, TOKENS));
  attend.k = job.stages ? a->caches[0].staged : a->caches[0].present;
  attend.v = job.stages ? a->caches[1].staged : a->caches[1].present;
  attend_all(&attend, team);
  if (job.stages) for_each_cache(&job, keep_staged);
}
