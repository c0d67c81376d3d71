/* The one pool of threads that all models share. */
#include "platform.h"

#define LOAD(p) __atomic_load_n(p, __ATOMIC_SEQ_CST)
#define STORE(p, v) __atomic_store_n(p, v, __ATOMIC_SEQ_CST)
#define FETCH_ADD(p, v) __atomic_fetch_add(p, v, __ATOMIC_SEQ_CST)
#define LINE __attribute__((aligned(64)))
enum { MAX_THREADS = 128, MAX_CALLERS = 32, SPIN_NS = 20000, PARK_AFTER_NS = 400000 };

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

/* Runs `count` tasks. The caller takes a slot when it first needs one, and keeps it in `held`. */
static void run_in_parallel(Team *team, Slot **held, Task *task, const void *job, i64 count) {
  i64 threads = MIN(team->threads, count);
  if (threads > 1 && !*held) *held = take_slot();
  Slot *slot = *held;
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

static void release_slot(Slot *slot) {
  if (slot) STORE(&slot->taken, 0);
}

/* Called once, and again in the child of a fork, which has none of the threads. */
EXPORT void reset(void) {
  for (i64 d = 0; d < slots_used; d++) memset(&slots[d], 0, sizeof(Slot));
  slots_used = workers = parked = 0;
  monitor_init(&parking);
}
