/* Sums of byte products. `step` multiplies the four unsigned bytes in each lane of `a` by the signed ones of `w`.

   DOT says that the target has an instruction for that, which sums in 32 bits; with SIGNED_DOT it takes `a` as signed
   too. Otherwise a lane holds two 16-bit sums, and the caller must widen them before they can overflow. */
#pragma once
#include "kernel.h"

typedef i16 pairs __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef u16 unsigned_pairs __attribute__((vector_size(LANES * 4)));

/* KEEP stops the compiler from reordering integer sums, which it does until it is out of registers. */
#if defined(__AVX512BW__) || defined(__AVX2__) && LANES == 8
#define KEEP(v) __asm__("" : "+v"(v))
typedef char bytes __attribute__((vector_size(LANES * 4)));
#if LANES == 16
#define X86(name) __builtin_ia32_##name##512
#else
#define X86(name) __builtin_ia32_##name##256
#endif
#else
#define KEEP(v)
#endif

#if DOT
typedef ivec partial;
INLINE ivec widened(partial sums) { return sums; }
INLINE partial step(partial sums, ivec a, ivec w) {
#if defined(X86) && LANES == 16
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(w));
#elif defined(X86) && LANES == 8
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(w)); /* AVX-VNNI */
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(w));
#else
  FOR_UNROLLED (int i = 0; i < 32; i += 8) sums += (SIGNED_DOT ? a << i >> 24 : a << i >> 24 & 255) * (w << i >> 24);
#endif
  return sums;
}
#elif defined(X86)
typedef pairs partial;
INLINE ivec widened(partial sums) { return X86(pmaddwd)(sums, (pairs){0} + 1); }
INLINE partial step(partial sums, ivec a, ivec w) { return sums + X86(pmaddubsw)((bytes)a, (bytes)w); }
#else
typedef pairs partial;
INLINE ivec widened(partial sums) { return ((ivec)sums << 16 >> 16) + ((ivec)sums >> 16); }
INLINE partial step(partial sums, ivec a, ivec w) {
  return sums + ((pairs)a & 255) * ((pairs)w << 8 >> 8) + (pairs)((unsigned_pairs)a >> 8) * ((pairs)w >> 8);
}
#endif

/* Multiplies 16-bit pairs, and sums them in 32 bits. */
#ifdef X86
INLINE ivec pair_products(pairs a, pairs w) { return X86(pmaddwd)(a, w); }
#else
INLINE ivec pair_products(pairs a, pairs w) {
  return ((ivec)a << 16 >> 16) * ((ivec)w << 16 >> 16) + ((ivec)a >> 16) * ((ivec)w >> 16);
}
#endif

INLINE ivec pair_step(ivec sums, ivec a, ivec w) {
#if DOT && defined(X86) && LANES == 16
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(w));
#elif DOT && defined(X86) && LANES == 8
  __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(w));
#else
  sums += pair_products((pairs)a, (pairs)w);
#endif
  return sums;
}
