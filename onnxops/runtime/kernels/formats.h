/* The ways in which floats are stored. */
#pragma once
#include "scalar.h"

enum { FLOATS, HALVES, BFLOATS }; /* as lower/weights.py numbers them. The first stands for reals of either size */
INLINE i64 size_in(i64 format) { return format == FLOATS ? sizeof(real) : sizeof(u16); }

typedef u16 halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
INLINE vec load_bfloat(const u16 *p) { return (vec)(__builtin_convertvector(*(const halves *)p, ivec) << 16); }

INLINE vec load_half(const u16 *p) {
#if defined(__F16C__) || defined(__aarch64__)
  return __builtin_convertvector((_Float16 __attribute__((vector_size(LANES * 2)))) * (const halves *)p, vec);
#else
  vec v;
  FOR_UNROLLED (int i = 0; i < LANES; i++) v[i] = from_half(p[i]);
  return v;
#endif
}

/* The vector that starts at element `at`. */
INLINE vec load_as(i64 format, const void *p, i64 at) {
  if (format == FLOATS) return load((const real *)p + at);
  return format == HALVES ? load_half((const u16 *)p + at) : load_bfloat((const u16 *)p + at);
}

/* A unit whose format is known ahead names it in WEIGHT. */
#ifdef WEIGHT
typedef u16 weight;
#define PASTE(a, b) a##b
#define LOADER(kind) PASTE(load_, kind)
#define load_weights LOADER(WEIGHT)
#define half_FORMAT HALVES
#define bfloat_FORMAT BFLOATS
#define FORMAT_OF(kind) PASTE(kind, _FORMAT)
#define WEIGHT_FORMAT FORMAT_OF(WEIGHT)
#else
typedef real weight;
#define load_weights load
#define WEIGHT_FORMAT FLOATS
#endif
