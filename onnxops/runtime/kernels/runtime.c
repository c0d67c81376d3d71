/* Replays a plan's table of calls, and keeps the one pool of threads that all models share. */
#include "platform.h"

#define LOAD(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define STORE(p, v) __atomic_store_n(p, v, __ATOMIC_SEQ_CST)
#define FETCH_ADD(p, v) __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST)
#define LINE __attribute__((aligned(64)))
enum { MAX_THREADS = 128, MAX_CALLERS = 32, SPIN_NS = 20000, PARK_AFTER_NS = 400000, PAUSE_AFTER_NS = 20000000 };

/* A calling thread's queue of tasks. `generation` is odd while workers may take them; `active` counts those that do. */
typedef struct {
  LINE i64 generation;
  Task *task;
  const void *job;
  i64 threads;
  u64 float_mode;
  LINE i64 active;
  LINE i64 taken;
  struct {
    LINE i64 next;
    i64 end;
  } ranges[MAX_THREADS];
} Slot;

/* The undo journal: a list of the bytes that kernels overwrote in place, the latest first. */
typedef struct Saved {
  struct Saved *earlier;
  char *address;
  i64 bytes, moved;
  char data[];
} Saved;

typedef struct {
  Team team;
  Slot *slot;
  Saved **journal;
  i64 jump, pause_at; /* the `Place` to go on from; and when loops are next to yield to Python */
  const struct Plan *plan;
  i64 *sizes, *table;
} Caller;

static Slot slots[MAX_CALLERS];
static LINE i64 slots_used, workers, parked, wakings;
static Monitor parking;

/* One round of waiting that began at `since`. False once it has gone on so long that sleeping is better. */
static int keep_waiting(i64 since) {
  u64 waited = now() - since;
  if (waited > SPIN_NS) yield_core(); /* the thread we wait for may need this core */
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb"); /* `yield` does nothing on most cores */
#endif
  return waited < PARK_AFTER_NS;
}

/* A thread's rounding mode, and whether it flushes subnormals to zero. Workers take their caller's. */
#ifdef __x86_64__
static u64 float_mode(void) { return __builtin_ia32_stmxcsr() & ~0x3Fu; } /* the low bits record exceptions */
static void set_float_mode(u64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
static u64 float_mode(void) { return __builtin_arm_rsr64("fpcr"); }
static void set_float_mode(u64 mode) { __builtin_arm_wsr64("fpcr", mode); }
#else
static u64 float_mode(void) { return 0; }
static void set_float_mode(u64 mode) {}
#endif

static void run_tasks(Slot *slot, i64 thread, void *scratch) {
  for (i64 i = 0; i < slot->threads; i++) {
    __auto_type range = &slot->ranges[(thread + i) % slot->threads];
    for (i64 index; LOAD(&range->next) < range->end && (index = FETCH_ADD(&range->next, 1)) < range->end;)
      slot->task(slot->job, index, scratch);
  }
}

static void park(void) {
  monitor_enter(&parking);
  STORE(&parked, 1);
  for (i64 seen = wakings; seen == wakings;) monitor_wait(&parking);
  monitor_leave(&parking);
}

/* A worker that parks just as tasks are offered misses them, which is safe: their caller does what nobody takes. */
static void *work(void *memory) {
  i64 thread = *(i64 *)memory, seen[MAX_CALLERS] = {0};
  void *scratch = (void *)(((u64)memory + 63) & ~63ull);
  for (i64 idle_since = now();;) {
    for (i64 d = 0; d < LOAD(&slots_used); d++) {
      Slot *slot = &slots[d];
      i64 generation = LOAD(&slot->generation);
      if (generation % 2 == 0 || generation == seen[d]) continue;
      seen[d] = generation;
      FETCH_ADD(&slot->active, 1);
      int needed = LOAD(&slot->generation) == generation && thread < slot->threads;
      if (needed && slot->float_mode != float_mode()) set_float_mode(slot->float_mode);
      if (needed) run_tasks(slot, thread, scratch);
      FETCH_ADD(&slot->active, -1);
      if (needed) idle_since = now();
    }
    if (!keep_waiting(idle_since)) park(), idle_since = now();
  }
}

static void wake_workers(i64 threads) {
  monitor_enter(&parking);
  while (workers < threads - 1) {
    i64 *memory = malloc(SCRATCH_BYTES + 64);
    if (memory) *memory = workers + 1;
    if (!memory || !start_thread(work, memory)) {
      free(memory);
      break;
    }
    FETCH_ADD(&workers, 1);
  }
  STORE(&parked, 0);
  wakings++;
  monitor_wake_all(&parking);
  monitor_leave(&parking);
}

static Slot *take_slot(void) {
  for (i64 d = 0; d < MAX_CALLERS; d++)
    if (!__atomic_exchange_n(&slots[d].taken, 1, __ATOMIC_SEQ_CST)) {
      __atomic_fetch_max(&slots_used, d + 1, __ATOMIC_SEQ_CST);
      return &slots[d];
    }
  return 0;
}

static void parallel(Team *team, Task *task, const void *job, i64 count) {
  Caller *caller = (Caller *)team;
  i64 threads = MIN(team->threads, count);
  if (threads > 1 && !caller->slot) caller->slot = take_slot();
  Slot *slot = caller->slot;
  if (threads < 2 || !slot) {
    for (i64 index = 0; index < count; index++) task(job, index, team->scratch);
    return;
  }
  slot->task = task, slot->job = job, slot->threads = threads, slot->float_mode = float_mode();
  for (i64 i = 0; i < threads; i++)
    slot->ranges[i].next = count * i / threads, slot->ranges[i].end = count * (i + 1) / threads;
  FETCH_ADD(&slot->generation, 1);
  if (LOAD(&parked) || LOAD(&workers) < threads - 1) wake_workers(threads);
  run_tasks(slot, 0, team->scratch);
  FETCH_ADD(&slot->generation, 1);
  /* Sleeping frees this core for a worker that lost its own in the middle of a task. */
  for (i64 since = LOAD(&slot->active) ? now() : 0; LOAD(&slot->active);)
    if (!keep_waiting(since)) nap();
}

static int remember(Team *team, void *address, i64 bytes, i64 moved) {
  Saved **journal = ((Caller *)team)->journal, *saved;
  if (bytes <= 0 || !journal) return 1;
  if (!(saved = malloc(sizeof(Saved) + bytes))) return 0;
  *saved = (Saved){*journal, address, bytes, moved};
  memcpy(saved->data, address, bytes);
  *journal = saved;
  return 1;
}

EXPORT void close_journal(Saved **journal, int undo) {
  for (Saved *saved; (saved = *journal); free(saved)) {
    *journal = saved->earlier;
    if (undo) __builtin_memmove(saved->address + saved->bytes, saved->address, saved->moved);
    if (undo) memcpy(saved->address, saved->data, saved->bytes);
  }
}

/* Called once, and again in the child of a fork, which has none of the threads. */
EXPORT void reset(void) {
  for (i64 d = 0; d < slots_used; d++) memset(&slots[d], 0, sizeof(Slot));
  slots_used = workers = parked = 0;
  monitor_init(&parking);
}

/* A plan: a table of [length, kernel, arguments...] records, patches that each add a value to one of its words, and a
   program that computes its sizes. */
typedef struct {
  i32 word, source, index;
} Patch;
typedef struct {
  i64 code, a, b;
} Row;
typedef struct Plan {
  i64 word_count;
  const i64 *words;
  i64 patch_count;
  const Patch *patches;
  i64 row_count; /* of those that need no measured size */
  const Row *rows;
  i64 addresses[];
} Plan;
enum { VARIABLE, CONSTANT, ADD, MULTIPLY, DIVIDE, MAXIMUM, HALF_ULP, ZERO, NOT_ZERO, NOT_NEGATIVE, RESULT };
enum {
  TO_FLOAT = RESULT + 1,
  TO_INTEGER,
  TO_FLOAT32,
  FLOAT_FLOOR,
  FLOAT_ROOT,
  FLOAT_SUM,
  FLOAT_PRODUCT,
  FLOAT_QUOTIENT
};

/* Rows hold doubles as their bits. */
static double on_floats(i64 code, i64 a, i64 b) {
  double x = __builtin_bit_cast(double, a), y = __builtin_bit_cast(double, b);
  switch (code) {
    case TO_FLOAT: return a;
    case TO_FLOAT32: return (float)x;
    case FLOAT_FLOOR: return __builtin_floor(x);
    case FLOAT_ROOT: return __builtin_sqrt(x);
    case FLOAT_SUM: return x + y;
    case FLOAT_PRODUCT: return x * y;
    case FLOAT_QUOTIENT: return x / y;
    default: return __builtin_fabs(x) < 0x1p63 ? x : __builtin_nan(""); /* TO_INTEGER */
  }
}

/* Returns 0 if a guard fails or a size overflows. `sizes` holds `count` words, and then two for each row. */
static int run_rows(const Plan *plan, i64 first, i64 end, const i64 *variables, i64 *sizes, i64 count) {
  typedef __int128 wide __attribute__((aligned(8))); /* so that sums on the way to a guard cannot overflow */
  wide *values = (wide *)(sizes + count), *value = values + first;
  for (const Row *row = plan->rows + first; row < plan->rows + end; row++, value++) {
    if (row->code <= CONSTANT) {
      *value = row->code == VARIABLE ? variables[row->a] : (wide)row->a + row->b;
      continue;
    }
    wide a = values[row->a], b = row->code < HALF_ULP || row->code > RESULT ? values[row->b] : 0;
    i64 x = a, y = b;
    int narrow = x == a && y == b;
    switch (row->code) {
      case ADD: *value = a + b; break;
      case MAXIMUM: *value = MAX(a, b); break;
      case MULTIPLY:
        if (!narrow) return 0;
        *value = (wide)x * y;
        break;
      case DIVIDE:
        if (!narrow || !y) return 0;
        *value = y == -1 ? -a : x / y - (x % y && (x < 0) != (y < 0));
        break;
      case HALF_ULP:
        if (!narrow) return 0;
        *value = x >> 24 > 0 ? 1ll << (39 - __builtin_clzll(x)) : 0;
        break;
      case ZERO:
        if (a) return 0;
        break;
      case NOT_ZERO:
        if (!a) return 0;
        break;
      case NOT_NEGATIVE:
        if (a < 0) return 0;
        break;
      case RESULT:
        if (!narrow) return 0;
        sizes[row->b] = x;
        break;
      default: {
        double number = on_floats(row->code, x, y);
        if (!narrow || number != number) return 0;
        *value = row->code == TO_INTEGER ? (i64)number : __builtin_bit_cast(i64, number);
      }
    }
  }
  return 1;
}

EXPORT int compute_sizes(const Plan *plan, const i64 *variables, i64 *sizes, int count) {
  return run_rows(plan, 0, plan->row_count, variables, sizes, count);
}

/* A record's number << 32 | its first word. A jump to its complement returns to Python, which resumes there. */
typedef i64 Place;

/* Reads a size that a kernel has written, computes the sizes that follow from it, and puts them in the table. */
typedef struct {
  Place here;
  const void *source;
  i64 bytes, least, size_count, first_row, end_row, first_patch, end_patch, need_count;
  struct {
    i64 bytes, capacity; /* positions among the sizes */
  } needs[];
} Measure;

EXPORT void measure(const Measure *a, Caller *caller) {
  i64 value = a->bytes == 4 ? *(const i32 *)a->source : *(const i64 *)a->source;
  i64 *sizes = caller->sizes, *table = caller->table;
  const Patch *first = caller->plan->patches + a->first_patch, *end = caller->plan->patches + a->end_patch;
  for (const Patch *p = first; p < end; p++) table[p->word] -= sizes[p->index];
  if (value < a->least || !run_rows(caller->plan, a->first_row, a->end_row, &value, sizes, a->size_count))
    return refuse(&caller->team, 1, value);
  for (const Patch *p = first; p < end; p++) table[p->word] += sizes[p->index];
  for (__auto_type need = a->needs; need < a->needs + a->need_count; need++)
    if (sizes[need->bytes] > sizes[need->capacity]) caller->jump = ~a->here;
}

/* The records around a loop's body, or a branch. */
typedef struct {
  Place after;
  i64 *trip;
  const i64 *limit;
  const u8 *going;
} Enter;
typedef struct {
  Place body;
  i64 *trip;
  const i64 *limit;
  const u8 *going;
  i64 move_count;
  struct {
    const char *source;
    char *target;
    i64 bytes, is_scan_output;
  } moves[];
} EndTrip;

EXPORT void enter_block(const Enter *a, Caller *caller) {
  *a->trip = 0;
  if (*a->limit <= 0 || a->going && !*a->going) caller->jump = a->after;
}

EXPORT void end_trip(const EndTrip *a, Caller *caller) {
  int going = !a->going || *a->going; /* a move may overwrite it */
  for (__auto_type move = a->moves; move < a->moves + a->move_count; move++)
    __builtin_memmove(move->target + move->is_scan_output * *a->trip * move->bytes, move->source, move->bytes);
  if (++*a->trip >= *a->limit || !going) return;
  i64 time = now();
  if (!caller->pause_at) caller->pause_at = time + PAUSE_AFTER_NS;
  int late = (u64)(caller->pause_at - time) > PAUSE_AFTER_NS; /* or the clock was set back */
  caller->jump = late ? ~a->body : a->body;
}

/* `memory` holds scratch, the arena and then the table. `times`, if set, adds up each kernel's nanoseconds and runs. */
typedef struct {
  i64 threads;
  char *memory;
  i64 *times;
  Saved **journal;
  Place start;
} Run;

/* The entry of a plan. `data` points to its inputs and then to its outputs. It returns 0, or
   (the kernel's number + 1) << 32 | its fault, with the wrong value in the first word of `memory`.
   It returns the complement of a `Place` to let its caller stop a long loop, or grow a segment, and then resume it.
   Only a plan that measures writes to `sizes`. */
EXPORT i64 run_plan(const Plan *plan, i64 *sizes, void *const *data, const Run *run) {
  i64 *arena = (i64 *)(run->memory + SCRATCH_BYTES), *table = arena + sizes[0] / 8;
  memcpy(table, plan->words, plan->word_count * 8);
  const i64 *sources[] = {sizes, plan->addresses, (const i64 *)data, (const i64 *)&table, (const i64 *)&arena};
  for (const Patch *p = plan->patches; p < plan->patches + plan->patch_count; p++)
    table[p->word] += sources[p->source][p->index];

  Caller caller = {{parallel, MIN(run->threads, MAX_THREADS), run->memory, .remember = remember}, 0, run->journal};
  caller.plan = plan, caller.sizes = sizes, caller.table = table;
  Place place = run->start;
  for (i64 clock = run->times ? now() : 0; place >= 0 && (u32)place < plan->word_count && !caller.team.fault;) {
    i64 *call = table + (u32)place;
    caller.jump = place + (1ll << 32) + call[0];
    ((void (*)(const void *, Team *))call[1])(call + 2, &caller.team);
    if (run->times) {
      i64 *spent = run->times + 2 * (place >> 32), before = clock;
      spent[0] += (clock = now()) - before, spent[1]++;
    }
    place = caller.jump;
  }
  if (caller.slot) STORE(&caller.slot->taken, 0);
  *(i64 *)run->memory = caller.team.wrong_value;
  return caller.team.fault ? place >> 32 << 32 | caller.team.fault : MIN(place, 0);
}

/* The same for Python, where asking for an array's address would cost more than a small model's kernels. */
typedef struct {
  const Plan *plan;
  i64 data_offset, count;
  Run run;
  const char *objects[];
} Request;

EXPORT i64 run_on_arrays(const Request *request, i64 *sizes) {
  void *data[request->count + 1];
  for (i64 i = 0; i < request->count; i++) data[i] = *(void **)(request->objects[i] + request->data_offset);
  return run_plan(request->plan, sizes, data, &request->run);
}

/* Runs generated element-wise code over a matrix. */
typedef struct {
  i64 rows, columns, cost, tile;
  Epilogue *code;
  i64 *args;
} Map;
typedef struct {
  const Map *map;
  i64 rows, columns, across;
} MapJob;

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
  team->fault = a->args[0], team->wrong_value = a->args[1];
}
