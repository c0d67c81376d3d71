/* Vectors of bytes, and 8-bit images, whose padding holds the zero point. */
#pragma once
#include "window.h"

typedef struct {
  Windows windows;
  const u8 *x;
  i64 is_signed;
  const u8 *zero;
} Image;

enum { SIGN_BIT = 0x80 }; /* flipping it in bytes and their zero point turns signed ones into unsigned, and back */

#ifdef SIGNED_DOT
/* What to flip in its bytes, for the signedness that dot.h takes. */
INLINE u8 flip_of(const Image *image) { return image->is_signed != SIGNED_DOT ? SIGN_BIT : 0; }
#endif

typedef u8 some_bytes __attribute__((vector_size(LANES), aligned(1), may_alias));

INLINE ivec widen_bytes(some_bytes x) { return __builtin_convertvector(x, ivec); }

/* As `load_first` and `store_first`. */
INLINE some_bytes load_bytes(const u8 *p, i64 n) {
  if (n == LANES) return *(const some_bytes *)p;
  some_bytes x = {0};
#if defined(__AVX512BW__) && LANES == 16
  __asm__("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(x) : "m"(*(const some_bytes *)p), FIRST(n));
#else
  FOR_SCALARS (i64 i = 0; i < n; i++) x[i] = p[i];
#endif
  return x;
}

INLINE void store_bytes(u8 *p, some_bytes x, i64 n) {
  if (n == LANES) *(some_bytes *)p = x;
#if defined(__AVX512BW__) && LANES == 16
  else __asm__("vmovdqu8 %1, %0%{%2%}" : "+m"(*(some_bytes *)p) : "v"(x), FIRST(n));
#else
  else
    FOR_SCALARS (i64 i = 0; i < n; i++) p[i] = x[i];
#endif
}
