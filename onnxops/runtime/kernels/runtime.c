/* Replays a plan's table of calls. */
#include "threads.h"

#include "size_program.h"

enum { PAUSE_AFTER_NS = 20000000 };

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

static void parallel(Team *team, Task *task, const void *job, i64 count) {
  run_in_parallel(team, &((Caller *)team)->slot, task, job, count);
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

/* A plan: a table of [length, kernel, arguments...] records, patches that each add a value to one of its words, and a
   program that computes its sizes. */
typedef struct {
  i32 word, source, index;
} Patch;
typedef struct Plan {
  i64 word_count;
  const i64 *words;
  i64 patch_count;
  const Patch *patches;
  i64 row_count; /* of those that need no measured size */
  const Row *rows;
  i64 addresses[];
} Plan;

EXPORT int compute_sizes(const Plan *plan, const i64 *variables, i64 *sizes, int count) {
  return run_rows(plan->rows, 0, plan->row_count, variables, sizes, count);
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
  if (value < a->least || !run_rows(caller->plan->rows, a->first_row, a->end_row, &value, sizes, a->size_count))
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
  release_slot(caller.slot);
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
