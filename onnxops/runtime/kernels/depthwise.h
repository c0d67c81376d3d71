/* The arguments that depthwise.c and sliding.c share. */
#pragma once
#include "window.h"

enum { SPAN = 2 * LANES };   /* the weights are in panels of SPAN channels, each [tap][SPAN] */
enum { TASK_FLOATS = 4096 }; /* of results: 16 KB, which is still in L1 for the epilogue */
typedef struct {
  Windows windows;
  i64 channels;
  const float *x, *zeros, *w;
  Output out;
} Depthwise;
