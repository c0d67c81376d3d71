/* Products of a few rows, whose time goes to fetching the weights. A core draws about twice as much from memory when
   it reads several long streams a line at a time, so a task cuts its panels into STREAMS runs. Each round then takes
   one panel from every run. */
#pragma once
#include "emit.h"
#include "gemm.h"

enum {
  STREAMS = 4,
  FEW_ROWS = 2 * MR,
  STREAM_AHEAD = 512,            /* bytes that are prefetched beyond those being worked on */
  STREAM_TASK_BYTES = 256 << 10, /* a thread's share is cut no finer, since each task starts its streams anew */
  STREAM_TASKS_PER_THREAD = 32,  /* at most */
  STREAM_THREAD_WEIGHTS = 16384, /* that make another thread worth waking */
};

/* The panels `first`, `first + apart` and so on, of which there are `live`. */
typedef struct {
  i64 first, apart, live;
} Round;
typedef vec RoundSums[FEW_ROWS][STREAMS][NV] __attribute__((aligned(VECTOR_BYTES)));
typedef void MultiplyRound(const void *product, Round, RoundSums);

INLINE i64 round_count(i64 panels) { return CEIL_DIV(panels, STREAMS); }

INLINE Round round_at(i64 first, i64 panels, i64 done) {
  Round round = {first + done, round_count(panels), 1};
  while (done + round.live * round.apart < panels) round.live++;
  return round;
}

/* A stream that has ended repeats the first. */
INLINE i64 panel_of(Round round, i64 s) { return round.first + (s < round.live ? s : 0) * round.apart; }

INLINE void prefetch_streams(const void *const *streams, i64 offset, const int bytes) {
  FOR_UNROLLED (int line = 0; line < bytes; line += CACHE_LINE)
    FOR_UNROLLED (int s = 0; s < STREAMS; s++) __builtin_prefetch(streams[s] + offset + STREAM_AHEAD + line);
}

/* The m x n results from `column` on, with the bias, residual and clamp but not the epilogue. */
INLINE void stream_columns(MultiplyRound *multiply_round, const void *product, const Output *to, i64 m, i64 column,
                           i64 n) {
  const i64 panels = CEIL_DIV(n, NR), end = column + n;
  const Output out = *to; /* a copy, which stores cannot change */
  for (i64 done = 0; done < round_count(panels); done++) {
    const Round round = round_at(column / NR, panels, done);
    RoundSums sums;
    multiply_round(product, round, sums);
    for (i64 i = 0; i < m; i++)
      for (i64 s = 0; s < round.live; s++) {
        i64 at = panel_of(round, s) * NR;
        if (at + NR <= end)
          FOR_UNROLLED (int j = 0; j < NV; j++) emit(&out, &sums[i][s][j], 1, 1, i, 1, at + j * LANES, LANES);
        else
          FOR_ROLLED (vec *sum = sums[i][s]; at < end; at += LANES, sum++)
            emit(&out, sum, 1, 1, i, 1, at, MIN(LANES, end - at));
      }
  }
}

/* Each of `threads` has an equal share of the panels, which is cut into `cuts` tasks. */
typedef struct {
  i64 n, threads, cuts;
} Shares;

INLINE Shares share_columns(i64 n, i64 k, i64 bits, i64 threads) {
  threads = MAX(MIN(MIN(threads, CEIL_DIV(n, NR)), n * k / STREAM_THREAD_WEIGHTS), 1);
  i64 cuts = MIN(n * k * bits / 8 / STREAM_TASK_BYTES, n / (STREAMS * NR)) / threads;
  return (Shares){n, threads, MAX(MIN(cuts, STREAM_TASKS_PER_THREAD), 1)};
}

/* A task's columns. All tasks of a share but its last fill every stream. */
INLINE Block share_of(const Shares *s, i64 index) {
  if (s->threads * s->cuts == 1) return (Block){.columns = s->n};
  i64 panels = CEIL_DIV(s->n, NR), thread = index / s->cuts, cut = index % s->cuts;
  i64 first = panels * thread / s->threads, end = panels * (thread + 1) / s->threads;
  i64 rounds = round_count(end - first);
  i64 column = (first + rounds * cut / s->cuts * STREAMS) * NR;
  end = MIN(end, first + rounds * (cut + 1) / s->cuts * STREAMS);
  return (Block){.column = column, .columns = MIN(end * NR, s->n) - column};
}

typedef struct {
  MultiplyRound *multiply_round;
  const void *product;
  const Output *out;
  i64 m;
  Shares shares;
} StreamJob;

static void stream_task(const void *job, i64 index, void *scratch) {
  const StreamJob *j = job;
  Block block = share_of(&j->shares, index);
  stream_columns(j->multiply_round, j->product, j->out, j->m, block.column, block.columns);
  finish(j->out, 0, j->m, block.column, block.columns);
}

INLINE void stream(StreamJob job, Team *team) {
  team->parallel(team, stream_task, &job, job.shares.threads * job.shares.cuts);
}
