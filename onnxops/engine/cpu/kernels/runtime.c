/* Replays a plan's table of calls, and keeps the one pool of threads that all models share. */
#include "kernel.h"

#define LOAD(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define STORE(p, v) __atomic_store_n(p, v, __ATOMIC_SEQ_CST)
#define ADD(p, v) __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST)
#define LINE __attribute__((aligned(64)))
enum { MAX_THREADS = 128, MAX_CALLERS = 32, SPIN_NS = 20000, PATIENCE_NS = 400000 };

/* From the C library that the process already has. Opaque is larger than any system's mutex or condition. */
typedef struct { i64 space[32]; } Opaque;
typedef struct { i64 seconds; long nanoseconds; } Time;
int pthread_create(void **, const void *, void *(*)(void *), void *), pthread_detach(void *);
int pthread_mutex_init(Opaque *, const void *), pthread_mutex_lock(Opaque *), pthread_mutex_unlock(Opaque *);
int pthread_cond_init(Opaque *, const void *), pthread_cond_wait(Opaque *, Opaque *), pthread_cond_broadcast(Opaque *);
int sched_yield(void), nanosleep(const Time *, Time *), timespec_get(Time *, int);
void *malloc(unsigned long), free(void *);

/* Where a caller offers its tasks. `turn` is odd while they are on offer. */
typedef struct {
  LINE i64 turn;
  Task *task;
  const void *job;
  i64 threads;
  LINE i64 helpers;
  LINE i64 taken;
  struct { LINE i64 next; i64 end; } ranges[MAX_THREADS];
} Desk;

typedef struct { Team team; Desk *desk; } Caller;

static Desk desks[MAX_CALLERS];
static LINE i64 desks_used, workers, parked, wakings;
static Opaque mutex, wake;

static i64 now(void) {
  Time time;
  timespec_get(&time, 1);
  return time.seconds * 1000000000 + time.nanoseconds;
}

/* One round of waiting that began at `since`. False once it has gone on so long that sleeping is better. */
static int linger(i64 since) {
  u64 waited = now() - since;
  if (waited > SPIN_NS) sched_yield();  /* the thread we wait for may need this core */
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
  return waited < PATIENCE_NS;
}

static void drain(Desk *desk, i64 seat, void *scratch) {
  for (i64 i = 0; i < desk->threads; i++) {
    __auto_type range = &desk->ranges[(seat + i) % desk->threads];
    for (i64 index; LOAD(&range->next) < range->end && (index = ADD(&range->next, 1)) < range->end;)
      desk->task(desk->job, index, scratch);
  }
}

static void park(void) {
  pthread_mutex_lock(&mutex);
  STORE(&parked, 1);
  for (i64 seen = wakings; seen == wakings;) pthread_cond_wait(&wake, &mutex);
  pthread_mutex_unlock(&mutex);
}

/* A worker that parks just as tasks are offered misses them, which is safe: their caller does what nobody takes. */
static void *work(void *memory) {
  i64 seat = *(i64 *)memory, seen[MAX_CALLERS] = {0};
  void *scratch = (void *)(((u64)memory + 63) & ~63ull);
  for (i64 idle_since = now();;) {
    for (i64 d = 0; d < LOAD(&desks_used); d++) {
      Desk *desk = &desks[d];
      i64 turn = LOAD(&desk->turn);
      if (turn % 2 == 0 || turn == seen[d]) continue;
      seen[d] = turn;
      ADD(&desk->helpers, 1);
      int needed = LOAD(&desk->turn) == turn && seat < desk->threads;
      if (needed) drain(desk, seat, scratch);
      ADD(&desk->helpers, -1);
      if (needed) idle_since = now();
    }
    if (!linger(idle_since)) park(), idle_since = now();
  }
}

static void rouse(i64 threads) {
  pthread_mutex_lock(&mutex);
  while (workers < threads - 1) {
    void *thread;
    i64 *memory = malloc(SCRATCH_BYTES + 64);
    if (memory) *memory = workers + 1;
    if (!memory || pthread_create(&thread, 0, work, memory)) { free(memory); break; }
    pthread_detach(thread);
    ADD(&workers, 1);
  }
  STORE(&parked, 0);
  wakings++;
  pthread_cond_broadcast(&wake);
  pthread_mutex_unlock(&mutex);
}

static Desk *take_desk(void) {
  for (i64 d = 0; d < MAX_CALLERS; d++)
    if (!__atomic_exchange_n(&desks[d].taken, 1, __ATOMIC_SEQ_CST)) {
      __atomic_fetch_max(&desks_used, d + 1, __ATOMIC_SEQ_CST);
      return &desks[d];
    }
  return 0;
}

static void parallel(Team *team, Task *task, const void *job, i64 count) {
  Caller *caller = (Caller *)team;
  i64 threads = MIN(team->threads, count);
  if (threads > 1 && !caller->desk) caller->desk = take_desk();
  Desk *desk = caller->desk;
  if (threads < 2 || !desk) {
    for (i64 index = 0; index < count; index++) task(job, index, team->scratch);
    return;
  }
  desk->task = task, desk->job = job, desk->threads = threads;
  for (i64 i = 0; i < threads; i++)
    desk->ranges[i].next = count * i / threads, desk->ranges[i].end = count * (i + 1) / threads;
  ADD(&desk->turn, 1);
  if (LOAD(&parked) || LOAD(&workers) < threads - 1) rouse(threads);
  drain(desk, 0, team->scratch);
  ADD(&desk->turn, 1);
  /* Sleeping frees this core for a helper that lost its own in the middle of a task. */
  for (i64 since = LOAD(&desk->helpers) ? now() : 0; LOAD(&desk->helpers);)
    if (!linger(since)) nanosleep(&(Time){0, 30000}, 0);
}

/* Called once, and again in the child of a fork, which has none of the threads. */
EXPORT void reset(void) {
  for (i64 d = 0; d < desks_used; d++) memset(&desks[d], 0, sizeof(Desk));
  desks_used = workers = parked = 0;
  pthread_mutex_init(&mutex, 0);
  pthread_cond_init(&wake, 0);
}

/* A plan: a table of [length, kernel, arguments...] records, then patches that each add a value to one word. */
typedef struct { i32 word, source, index; } Patch;
typedef struct { i64 words, patches, data_offset; const i64 *table; const Patch *patch; i64 addresses[]; } Linked;
typedef struct { const Linked *plan; i64 threads; char *memory; i64 *times; const char *arrays[]; } Request;
enum { SIZE, ADDRESS, ARRAY, TABLE, ARENA };

/* Returns 0, or (the call's number + 1) << 32 | its fault. `memory` holds scratch, the arena, then the table. */
EXPORT i64 replay(const Request *request, const i64 *sizes) {
  const Linked *plan = request->plan;
  i64 *arena = (i64 *)(request->memory + SCRATCH_BYTES), *table = arena + sizes[0] / 8;
  memcpy(table, plan->table, plan->words * 8);
  for (const Patch *p = plan->patch; p < plan->patch + plan->patches; p++)
    table[p->word] += p->source == SIZE ? sizes[p->index] : p->source == ADDRESS ? plan->addresses[p->index]
                    : p->source == ARRAY ? *(const i64 *)(request->arrays[p->index] + plan->data_offset)
                    : (i64)(p->source == TABLE ? table : arena);

  Caller caller = {{parallel, MIN(request->threads, MAX_THREADS), request->memory}};
  i64 count = 0;
  for (i64 *call = table; call < table + plan->words && !caller.team.fault; call += call[0], count++) {
    i64 start = request->times ? now() : 0;
    ((void (*)(const void *, Team *))call[1])(call + 2, &caller.team);
    if (request->times) request->times[count] = now() - start;
  }
  if (caller.desk) STORE(&caller.desk->taken, 0);
  return caller.team.fault ? count << 32 | caller.team.fault : 0;
}

/* Runs generated element-wise code over a matrix. That reports a fault in the first word of its arguments. */
typedef struct { i64 rows, columns, cost, tile; Epilogue *code; i64 *args; } Map;
typedef struct { const Map *map; i64 rows, columns, across; } MapJob;

static void map_task(const void *job, i64 index, void *scratch) {
  const MapJob *j = job;
  const Map *a = j->map;
  i64 row = index / j->across * j->rows, first = index % j->across * j->columns;
  i64 end = MIN(first + j->columns, a->columns), step = a->tile ? a->tile : j->columns;
  for (i64 column = first; column < end; column += step)
    a->code(a->args, 0, 0, row, MIN(j->rows, a->rows - row), column, MIN(step, end - column));
}

KERNEL(map, Map) {
  if (!a->rows || !a->columns) return;
  i64 share = MAX(65536 / a->cost, 1024) & ~63ll, rows = a->tile ? 32 : 1;
  MapJob job = {a, rows, MIN(a->columns, MAX(share / rows, 64))};
  job.rows = MAX(rows, share / job.columns);
  job.across = CEIL_DIV(a->columns, job.columns);
  team->parallel(team, map_task, &job, CEIL_DIV(a->rows, job.rows) * job.across);
  team->fault = a->args[0];
}
