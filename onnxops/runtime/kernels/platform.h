/* All that the runtime needs of the operating system, from libraries that the process already has. */
#pragma once
#include "kernel.h"

void *malloc(__SIZE_TYPE__), free(void *);

/* Larger than any system's mutex or condition. */
typedef struct {
  i64 space[32];
} Opaque;
typedef struct {
  Opaque mutex, condition;
} Monitor;

#ifdef _WIN32
void *CreateThread(void *, u64, void *(*)(void *), void *, u32, u32 *);
void AcquireSRWLockExclusive(Opaque *), ReleaseSRWLockExclusive(Opaque *), WakeAllConditionVariable(Opaque *);
int SleepConditionVariableSRW(Opaque *, Opaque *, u32, u32), CloseHandle(void *), SwitchToThread(void);
int QueryPerformanceCounter(i64 *), QueryPerformanceFrequency(i64 *);

INLINE int start_thread(void *(*function)(void *), void *argument) {
  void *thread = CreateThread(0, 0, function, argument, 0, 0);
  if (thread) CloseHandle(thread);
  return thread != 0;
}
INLINE void monitor_init(Monitor *m) { *m = (Monitor){0}; }
INLINE void monitor_enter(Monitor *m) { AcquireSRWLockExclusive(&m->mutex); }
INLINE void monitor_leave(Monitor *m) { ReleaseSRWLockExclusive(&m->mutex); }
INLINE void monitor_wait(Monitor *m) { SleepConditionVariableSRW(&m->condition, &m->mutex, ~0u, 0); }
INLINE void monitor_wake_all(Monitor *m) { WakeAllConditionVariable(&m->condition); }
INLINE void yield_core(void) { SwitchToThread(); }
INLINE void nap(void) { SwitchToThread(); } /* the shortest sleep may last 16 ms */

INLINE i64 now(void) {
  i64 ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return ticks / rate * 1000000000 + ticks % rate * 1000000000 / rate;
}
#else
typedef struct {
  i64 seconds, nanoseconds;
} Time;
int pthread_create(void **, const void *, void *(*)(void *), void *), pthread_detach(void *);
int pthread_mutex_init(Opaque *, const void *), pthread_mutex_lock(Opaque *), pthread_mutex_unlock(Opaque *);
int pthread_cond_init(Opaque *, const void *), pthread_cond_wait(Opaque *, Opaque *), pthread_cond_broadcast(Opaque *);
int sched_yield(void), nanosleep(const Time *, Time *), timespec_get(Time *, int);

INLINE int start_thread(void *(*function)(void *), void *argument) {
  void *thread;
  if (pthread_create(&thread, 0, function, argument)) return 0;
  pthread_detach(thread);
  return 1;
}
INLINE void monitor_init(Monitor *m) { pthread_mutex_init(&m->mutex, 0), pthread_cond_init(&m->condition, 0); }
INLINE void monitor_enter(Monitor *m) { pthread_mutex_lock(&m->mutex); }
INLINE void monitor_leave(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
INLINE void monitor_wait(Monitor *m) { pthread_cond_wait(&m->condition, &m->mutex); }
INLINE void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->condition); }
INLINE void yield_core(void) { sched_yield(); }
INLINE void nap(void) { nanosleep(&(Time){0, 30000}, 0); }

INLINE i64 now(void) {
  Time time;
  timespec_get(&time, 1);
  return time.seconds * 1000000000 + time.nanoseconds;
}
#endif
