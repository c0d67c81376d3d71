/* The usual element-wise steps that end in bytes. They stand in for generated code, and give the same bytes sooner:
   four vectors are narrowed at once, and a table is read by shuffles. See compiler/requantize.py. */
#include "bytes.h"
#include "dot.h"

/* Floats, or with a `scale` bytes that stand for them. */
typedef struct {
  const void *data;
  i64 stride, is_signed;
  const float *scale, *zero;
} Operand;

/* A null pointer leaves its step out. Each function below reads only its own part of the first three. */
typedef struct {
  i64 fault[2];
  struct { /* (sum + offset) * scale + bias, with one of each for a column */
    const i32 *offsets;
    const float *scales, *biases;
    i64 one_scale;
  } sums;
  Operand a, b;
  i64 multiplies; /* or else adds `b` to `a` */
  Clamp clamp;
  const float *step;
  const u8 *zero;
  i64 is_signed;
  const u8 *table;
  u8 *y;
  i64 stride;
} Arguments;

enum { FROM_SUMS, FROM_OPERANDS, FROM_BYTES };
enum { BEYOND = 512 }; /* steps, which saturate a byte whatever its zero point */
typedef u8 byte_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

#ifdef X86
#define INSTRUCTION(type, name, a, b) \
  ({ \
    type result; \
    __asm__(name " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
    result; \
  })
#endif

/* A group of vectors goes through each step together, which hides its latency. Four of them make a vector of bytes. */
enum { GROUP = 8 };
#define EACH(i) FOR_UNROLLED (int i = 0; i < GROUP; i++)

/* Where they lie, and how many elements each has. */
typedef struct {
  i64 rows[GROUP], columns[GROUP], n;
} Group;

INLINE vec lesser(vec limit, vec x) { return choose(x > limit, limit, x); } /* NaN goes through */

INLINE void scale_sums(const Arguments *p, const float *block, i64 stride, Group at, vec x[GROUP]) {
  ivec sums[GROUP];
  EACH (i) sums[i] = (ivec)load_first(block + at.rows[i] * stride + at.columns[i], at.n);
  if (p->sums.offsets)
    EACH (i) sums[i] += (ivec)load_first((const float *)p->sums.offsets + at.columns[i], at.n);
  EACH (i) x[i] = __builtin_convertvector(sums[i], vec);
  if (p->sums.one_scale)
    EACH (i) x[i] *= *p->sums.scales;
  else
    EACH (i) x[i] *= load_first(p->sums.scales + at.columns[i], at.n);
  if (p->sums.biases)
    EACH (i) x[i] += load_first(p->sums.biases + at.columns[i], at.n);
}

INLINE void read_operand(const Operand *o, Group at, vec x[GROUP]) {
  if (!o->scale) {
    EACH (i) x[i] = load_first((const float *)o->data + at.rows[i] * o->stride + at.columns[i], at.n);
    return;
  }
  ivec values[GROUP];
  EACH (i) values[i] = widen_bytes(load_bytes(o->data + at.rows[i] * o->stride + at.columns[i], at.n));
  if (o->is_signed)
    EACH (i) values[i] = values[i] << 24 >> 24;
  const float zero = o->zero ? *o->zero : 0;
  EACH (i) x[i] = (__builtin_convertvector(values[i], vec) - zero) * *o->scale;
}

/* As `steps_of` does, for a step that is far from overflow and underflow. `inverse` is 0 for any other. */
INLINE void divide(vec x[GROUP], float step, float inverse) {
  if (inverse)
    EACH (i) {
      const vec bounded = lesser(splat(BEYOND * step), x[i]), rough = bounded * inverse;
      x[i] = (bounded - rough * step) * inverse + rough;
    }
  else
    EACH (i) x[i] = lesser(splat(BEYOND), x[i] / step);
}

INLINE float inverse_of(float step) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  if (step > 0x1p-60f && step < 0x1p60f) return 1 / step;
#endif
  return 0;
}

/* `quantized` to unsigned bytes, for steps of at most BEYOND. */
INLINE byte_vec narrowed(vec steps[4], i32 zero) {
#ifdef X86
  ivec whole[4], order;
  pairs halves[2];
  FOR_UNROLLED (int i = 0; i < 4; i++)
    __asm__("vcvtps2dq %1, %0" : "=v"(whole[i]) : "v"(steps[i])); /* NaN gives the lowest */
  FOR_UNROLLED (int i = 0; i < 2; i++) /* the zero point is not negative, so this sum cannot wrap */
    halves[i] = INSTRUCTION(pairs, "vpackssdw", whole[2 * i], whole[2 * i + 1]) + (i16)zero;
  FOR_UNROLLED (int i = 0; i < LANES; i++) order[i] = i % (LANES / 4) * 4 + i / (LANES / 4);
  return INSTRUCTION(byte_vec, "vpermd", order, INSTRUCTION(ivec, "vpackuswb", halves[0], halves[1]));
#else
  some_bytes parts[4];
  FOR_UNROLLED (int i = 0; i < 4; i++) {
    const vec rounded = lesser(splat(255 - zero), larger(steps[i], splat(-zero))) + ROUNDER;
    parts[i] = __builtin_convertvector((ivec)rounded + zero, some_bytes);
  }
  return *(const byte_vec *)parts;
#endif
}

INLINE byte_vec looked_up(const u8 *table, byte_vec index) {
#ifdef X86
  byte_vec found[16]; /* in each row of the table, by the low bits. The high ones then choose among these. */
  FOR_UNROLLED (int row = 0; row < 16; row++) {
    typedef i32 sixteen __attribute__((vector_size(16), aligned(1), may_alias));
    ivec entries;
    FOR_UNROLLED (int i = 0; i < LANES; i++) entries[i] = ((const sixteen *)table)[row][i % 4];
    found[row] = (byte_vec)X86(pshufb)((bytes)entries, (bytes)(index & 15));
  }
  FOR_UNROLLED (int bit = 1; bit < 16; bit *= 2) {
    const byte_vec is_set = (byte_vec)((index & (u8)(16 * bit)) != 0);
    FOR_UNROLLED (int row = 0; row < 16; row += 2 * bit) found[row] = found[row + bit] & is_set | found[row] & ~is_set;
  }
  return found[0];
#else
  FOR_UNROLLED (int i = 0; i < VECTOR_BYTES; i++) index[i] = table[index[i]];
  return index;
#endif
}

typedef struct {
  float step, inverse;
  i32 zero; /* as for unsigned bytes */
} Grid;

/* If `adjacent`, each four vectors follow each other in one row. */
INLINE void convert_group(const Arguments *p, const float *block, i64 stride, Group at, Grid grid, const int source,
                          const int adjacent) {
  vec x[GROUP], other[GROUP];
  if (source != FROM_BYTES) {
    source == FROM_SUMS ? scale_sums(p, block, stride, at, x) : read_operand(&p->a, at, x);
    if (source == FROM_OPERANDS && p->b.data) {
      read_operand(&p->b, at, other);
      if (p->multiplies)
        EACH (i) x[i] *= other[i];
      else
        EACH (i) x[i] += other[i];
    }
    clamp(&p->clamp, x, GROUP);
    if (p->step) divide(x, grid.step, grid.inverse);
    else
      EACH (i) x[i] = lesser(splat(BEYOND), x[i]);
  }
  union {
    byte_vec fours[GROUP / 4];
    some_bytes each[GROUP];
  } y;
#define EACH_FOUR(i) FOR_UNROLLED (int i = 0; i < GROUP; i += 4)
#define AT(data, stride, i) (data + at.rows[i] * stride + at.columns[i])
  if (source != FROM_BYTES) EACH_FOUR(i) y.fours[i / 4] = narrowed(x + i, grid.zero) ^ (u8)(p->is_signed * SIGN_BIT);
  else if (adjacent) EACH_FOUR(i) y.fours[i / 4] = *(const byte_vec *)AT(p->a.data, p->a.stride, i);
  else
    EACH (i) y.each[i] = load_bytes(AT(p->a.data, p->a.stride, i), at.n);
  if (p->table) EACH_FOUR(i) y.fours[i / 4] = looked_up(p->table, y.fours[i / 4]);
  if (adjacent) EACH_FOUR(i) * (byte_vec *)AT(p->y, p->stride, i) = y.fours[i / 4];
  else
    EACH (i) store_bytes(AT(p->y, p->stride, i), y.each[i], at.n);
}

/* Groups run along the rows while four vectors fit, and down the columns that are left. The last repeats vectors. */
INLINE void convert(const Arguments *args, const float *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns,
                    const int source) {
  const Arguments p = *args; /* a copy, which stores cannot change */
  const float step = p.step ? *p.step : 1;
  const Grid grid = {step, inverse_of(step), p.zero ? *p.zero ^ p.is_signed * SIGN_BIT : 0};
  const i64 rest = column + (columns & -4 * LANES), end = column + columns, last = row + rows - 1;
  block -= row * stride + column;
  Group at;
  FOR_ROLLED (i64 r = row, c = column; r <= last && rest > column;) {
    EACH (i) {
      at.rows[i] = MIN(r, last), at.columns[i] = (r > last ? rest - 4 * LANES : c) + i % 4 * LANES;
      if (i % 4 == 3 && (c += 4 * LANES) == rest) c = column, r++;
    }
    at.n = LANES;
    convert_group(&p, block, stride, at, grid, source, 1);
  }
  FOR_ROLLED (i64 c = rest; c < end; c += LANES)
    FOR_ROLLED (i64 r = row; r <= last; r += GROUP) {
      EACH (i) at.rows[i] = MIN(r + i, last), at.columns[i] = c;
      if (c + LANES <= end) at.n = LANES, convert_group(&p, block, stride, at, grid, source, 0);
      else at.n = (end - c) % LANES, convert_group(&p, block, stride, at, grid, source, 0);
    }
}

#define FUNCTION(name, source) \
  EXPORT void name(const void *args, float *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns) { \
    convert(args, block, stride, row, rows, column, columns, source); \
  }
FUNCTION(map_sums_to_bytes, FROM_SUMS);
FUNCTION(map_values_to_bytes, FROM_OPERANDS);
FUNCTION(map_bytes_to_bytes, FROM_BYTES);
