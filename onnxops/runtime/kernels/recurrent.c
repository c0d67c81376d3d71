/* The steps of an LSTM, a GRU or a plain RNN, once the inputs' part of the gates is known. */
#include "few_rows.h"

enum { LSTM, GRU_RESET_AFTER, GRU_RESET_BEFORE, RNN_TANH, RNN_RELU };
typedef struct {
  i64 kind, steps, batch, hidden, ways, reverse;
  const float *given;      /* [steps][batch][ways][gates * hidden], with the biases */
  const weight *r, *r_new; /* packed, for each way. A GRU's third gate is apart, in r_new */
  const float *new_bias;   /* [ways][hidden], which GRU_RESET_AFTER adds before the reset */
  const i32 *lengths;
  float *h, *c; /* [ways][batch][hidden]: the first states, and then the last. A GRU works in c */
  float *sums;  /* [ways][batch][gates * hidden] */
  float *y;     /* [steps][batch][ways][hidden] */
} Recurrent;

enum { ROWS = 4 * MR }; /* sequences in a task */
typedef struct {
  const float *a;
  i64 rows, hidden;
  const weight *b;
  i64 n, per_task;
  Output out;
  i64 backwards;
} StateProduct;

FLOAT_ROUNDS(rounds, WEIGHT_FORMAT, 1);

static void product_task(const void *job, i64 index, void *scratch) {
  const StateProduct *p = job;
  i64 column = index * p->per_task, columns = MIN(p->per_task, p->n - column);
  if (p->rows <= MR / 2) { /* tiles would have too few sums to keep the adders busy */
    FewRows rows = {p->rows, p->hidden, p->a, p->hidden, p->b};
    /* If the weights outgrow the cache, it holds those that were read last. So every other step starts with those. */
    for (i64 part = 0, parts = CEIL_DIV(columns, STREAMS * NR); part < parts; part++) {
      i64 done = (p->backwards ? parts - 1 - part : part) * STREAMS * NR;
      stream_columns(rounds[p->rows - 1], &rows, &p->out, p->rows, column + done, MIN(STREAMS * NR, columns - done));
    }
    return;
  }
  const float *table[ROWS];
  point_at_rows(table, p->a, p->hidden, p->rows);
  multiply(table, p->rows, 1, p->hidden, p->b + column * p->hidden, columns, &p->out, 0, column);
}

/* States times weights. With a team, each thread keeps its share of the weights in its own cache. */
static void state_product(StateProduct job, Team *team) {
  job.per_task = team ? CEIL_DIV(job.n, STREAMS * NR * team->threads) * STREAMS * NR : job.n;
  if (team) team->parallel(team, product_task, &job, CEIL_DIV(job.n, job.per_task));
  else product_task(&job, 0, 0);
}

static void run_rows(const Recurrent *p, i64 way, i64 first, i64 rows, Team *team) {
  const int gru = p->kind == GRU_RESET_AFTER || p->kind == GRU_RESET_BEFORE;
  const i64 n = p->hidden, width = (p->kind == LSTM ? 4 : gru ? 3 : 1) * n, from_r = gru ? 2 * n : width;
  const weight *r = p->r + way * CEIL_DIV(from_r, NR) * NR * n;
  float *hs = p->h + (way * p->batch + first) * n, *cs = p->c + (way * p->batch + first) * n;
  float *sums = p->sums + (way * p->batch + first) * width;
  for (i64 step = 0; step < p->steps; step++) {
    i64 time = way || p->reverse ? p->steps - 1 - step : step, at = (time * p->batch + first) * p->ways + way;
    const float *given = p->given + at * width;
    state_product((StateProduct){hs, rows, n, r, from_r, .out = {sums, width, 0, given, p->ways * width}, step % 2},
                  team);
    if (gru) {
      int before = p->kind == GRU_RESET_BEFORE;
      for (i64 i = 0; i < rows; i++) {
        EACH_LONG(j, 2 * n, sums[i * width + j] = sigmoid_f(sums[i * width + j]));
        if (before)
          FOR_VECTORS (i64 j = 0; j < n; j++) cs[i * n + j] = sums[i * width + n + j] * hs[i * n + j];
      }
      state_product((StateProduct){before ? cs : hs, rows, n, p->r_new + way * CEIL_DIV(n, NR) * NR * n, n,
                                   .out = {sums + 2 * n, width, p->new_bias ? p->new_bias + way * n : 0}},
                    team);
    }
    for (i64 i = 0; i < rows; i++) {
      float *h = hs + i * n, *c = cs + i * n, *y = p->y + (at + i * p->ways) * n, *sum = sums + i * width;
      if (p->lengths && time >= p->lengths[first + i]) {
        memset(y, 0, n * sizeof(float));
      } else if (p->kind == LSTM) { /* the gates' order: input, output, forget, cell */
        EACH_LONG(j, 3 * n, sum[j] = sigmoid_f(sum[j]));
        EACH_LONG(j, n, c[j] = sum[2 * n + j] * c[j] + sum[j] * tanh_f(sum[3 * n + j]));
        EACH_LONG(j, n, y[j] = h[j] = sum[n + j] * tanh_f(c[j]));
      } else if (p->kind == RNN_TANH) {
        EACH_LONG(j, n, y[j] = h[j] = tanh_f(sum[j]));
      } else if (p->kind == RNN_RELU) {
        FOR_VECTORS (i64 j = 0; j < n; j++) y[j] = h[j] = relu(sum[j]);
      } else {
        const float *input = given + i * p->ways * width + 2 * n;
        FOR_VECTORS (i64 j = 0; j < n; j++) {
          float fresh = tanh_f(input[j] + sum[2 * n + j] * (p->kind == GRU_RESET_AFTER ? sum[n + j] : 1));
          y[j] = h[j] = (1 - sum[j]) * fresh + sum[j] * h[j];
        }
      }
    }
  }
  for (i64 i = 0; i < rows && p->lengths; i++)
    if (!p->lengths[first + i]) memset(hs + i * n, 0, n * sizeof(float)), memset(cs + i * n, 0, n * sizeof(float));
}

static void rows_task(const void *job, i64 index, void *team) {
  const Recurrent *p = job;
  i64 blocks = CEIL_DIV(p->batch, ROWS), first = index % blocks * ROWS;
  run_rows(p, index / blocks, first, MIN(ROWS, p->batch - first), team);
}

static void lone_task(const void *job, i64 index, void *scratch) { rows_task(job, index, 0); }

/* Threads either share each step's product, and wait for each other after it, or each take whole sequences. Sharing
   pays from so many multiply-adds for a gate: sooner if threads would be idle otherwise, and never with many tasks. */
enum { SHARE_IF_IDLE = 1 << 14, SHARE_IF_BUSY = 1 << 16, MANY_TASKS_PER_THREAD = 4 };

KERNEL(recurrent, Recurrent) {
  for (i64 i = 0; i < a->batch && a->lengths; i++)
    if (a->lengths[i] < 0 || a->lengths[i] > a->steps) team->fault = 1;
  i64 tasks = a->hidden ? a->ways * CEIL_DIV(a->batch, ROWS) : 0, work = a->hidden * a->hidden * MIN(a->batch, ROWS);
  if (work >= (tasks < team->threads ? SHARE_IF_IDLE : SHARE_IF_BUSY) && tasks < MANY_TASKS_PER_THREAD * team->threads)
    for (i64 index = 0; index < tasks; index++) rows_task(a, index, team);
  else team->parallel(team, lone_task, a, tasks);
}
