/* Stands in for AVX-VNNI on x86 Linux. A CPU that lacks it traps at each vpdpbusd, and the handler does its work. */
#include "kernel.h"

enum { SIGILL = 4, SA_SIGINFO = 4, RIP = 16, XSTATE_YMM = 4 };
typedef struct {
  u8 x87[160], low[16][16], unused[96];
  u64 saved, header[7];
  u8 high[16][16];
} Vectors;
typedef struct {
  u64 head[5], registers[23];
  Vectors *vectors;
} Context;
typedef struct {
  void (*handler)(int, void *, Context *);
  u64 mask[16], flags, restorer;
} Action;
int sigaction(int, const Action *, Action *);

static Action usual;
static int emulated;

/* VEX.256.66.0F38.W0 50, on registers. Anything else traps again, for the usual handler. */
static void emulate(int signal, void *info, Context *context) {
  const u8 *code = (const u8 *)context->registers[RIP];
  if (code[0] != 0xC4 || (code[1] & 31) != 2 || (code[2] & 0x87) != 5 || code[3] != 0x50 || code[4] < 0xC0) {
    sigaction(SIGILL, &usual, 0);
    return;
  }
  int sums = (code[4] >> 3 & 7) | (~code[1] >> 4 & 8), a = ~code[2] >> 3 & 15, w = (code[4] & 7) | (~code[1] >> 2 & 8);
  Vectors *v = context->vectors;
  if (!(v->saved & XSTATE_YMM)) memset(v->high, 0, sizeof v->high), v->saved |= XSTATE_YMM;
  for (int half = 0; half < 2; half++)
    for (int lane = 0; lane < 4; lane++) {
      u8(*bytes)[16] = half ? v->high : v->low;
      i32 sum = 0;
      for (int i = 4 * lane; i < 4 * lane + 4; i++) sum += bytes[a][i] * (i8)bytes[w][i];
      ((i32 *)bytes[sums])[lane] += sum;
    }
  context->registers[RIP] += 5;
  emulated = 1;
}

EXPORT void start(void) { emulated = 0, sigaction(SIGILL, &(Action){emulate, .flags = SA_SIGINFO}, &usual); }

/* Whether any instruction was emulated. */
EXPORT int stop(void) { return sigaction(SIGILL, &usual, 0), emulated; }
