/* What every kernel is built on: types, vectors, and the way to share work among threads. No system header. */
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef _WIN32
#define EXPORT __attribute__((dllexport))
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline, unused))
/* `for`, with a word to the compiler. The elements of FOR_VECTORS must be independent. */
#define FOR_UNROLLED _Pragma("clang loop unroll(full)") for
#define FOR_ROLLED _Pragma("nounroll") for
#define FOR_SCALARS _Pragma("clang loop vectorize(disable) unroll(disable)") for
#define FOR_VECTORS _Pragma("clang loop vectorize(assume_safety) interleave_count(1)") for
#define FOR_FOUR_VECTORS _Pragma("clang loop vectorize(assume_safety) interleave_count(4)") for
/* Loops over independent elements. A long chain of arithmetic keeps the CPU busy only if four vectors go at once. */
#define EACH_SHORT(i, n, ...) \
  FOR_VECTORS (i64 i = 0; i < (n); i++) { __VA_ARGS__; }
#define EACH_LONG(i, n, ...) \
  do { \
    FOR_FOUR_VECTORS (i64 i = 0; i < ((n) & -4 * LANES); i++) { __VA_ARGS__; } \
    FOR_MASKED (i64 i = (n) & -4 * LANES; i < (n); i++) { __VA_ARGS__; } \
  } while (0)
/* With AVX-512, masks can take the place of a scalar loop for the last elements. That halves the time to compile, and
   costs a few instructions, which a step that is bound by memory can spare. */
#ifdef __AVX512F__
#define FOR_MASKED _Pragma("clang loop vectorize(assume_safety) interleave_count(1) vectorize_predicate(enable)") for
#else
#define FOR_MASKED FOR_VECTORS
#endif
#define EACH_MASKED(i, n, ...) \
  FOR_MASKED (i64 i = 0; i < (n); i++) { __VA_ARGS__; }
#define EACH_SCALAR(i, n, ...) \
  FOR_SCALARS (i64 i = 0; i < (n); i++) { __VA_ARGS__; }
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LOWEST ((i64)(1ull << 63))
#define INF __builtin_inff()
#define memcpy __builtin_memcpy
#define memset __builtin_memset

/* The target defines VECTOR_BYTES (64, 32 or 16), and REGISTERS, how many vectors it has. A vector is LANES reals,
   which are floats unless the unit defines DOUBLES. Only matrix products take that. */
#ifdef DOUBLES
typedef double real;
typedef i64 real_bits;
#define LANES (VECTOR_BYTES / 8)
#else
typedef float real;
typedef i32 real_bits;
#define LANES (VECTOR_BYTES / 4)
#endif
typedef real vec __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef real_bits ivec __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));

INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec load(const real *p) { return *(const vec *)p; }
INLINE void store(real *p, vec v) { *(vec *)p = v; }
INLINE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }

/* A task does one share of a kernel's work. `scratch` is SCRATCH_BYTES, 64-byte aligned, the running thread's own.
   A result must not depend on which thread runs a task, or on how many tasks there are. */
#define SCRATCH_BYTES (4 << 20)
typedef void Task(const void *job, i64 index, void *scratch);

typedef struct Team {
  /* Runs tasks 0 to count - 1 and returns when all are done, for about a microsecond. Each thread starts on a
     contiguous range of its own, then takes what others have left. A task may not call it. */
  void (*parallel)(struct Team *, Task *, const void *job, i64 count);
  i64 threads;
  void *scratch;      /* the calling thread's */
  volatile i64 fault; /* a kernel sets it to refuse its inputs; the run stops after that kernel */
  i64 wrong_value;    /* for the fault's message */
  /* To be called before an input is changed in place, by the calling thread: a failed call then puts back these
     `bytes`, after it has moved the `moved` bytes at `address` up by as many. Returns 0 if there is no memory. */
  int (*remember)(struct Team *, void *address, i64 bytes, i64 moved);
} Team;

INLINE void refuse(Team *team, i64 fault, i64 wrong_value) { team->fault = fault, team->wrong_value = wrong_value; }

/* A kernel's arguments are a struct of 8-byte fields: pointers, i64 and double. Any size may be 0. */
#define KERNEL(name, Args) \
  typedef Args name##_arguments; \
  static __attribute__((unused)) void name(const Args *a, Team *team)

/* A unit ends with these, which export one kernel, and hold its struct to the words that Python fills it with. */
enum {
  INTEGER = __builtin_classify_type(0),
  REAL = __builtin_classify_type(0.0),
  POINTER = __builtin_classify_type("" + 0)
};
#define FIELD(name, path, word, kind) \
  _Static_assert(__builtin_offsetof(name##_arguments, path) == 8 * word && \
                     __builtin_classify_type(((name##_arguments *)0)->path) == kind, \
                 #path " is not as Python passes it");
#define FIELD_COUNT(name, count) _Static_assert(sizeof(name##_arguments) == 8 * count, "Python passes other fields");
#define ENTRY(name) \
  EXPORT void entry(const name##_arguments *a, Team *team) { name(a, team); }

/* Generated element-wise code that a kernel applies, in place, to a finished block of its output while that is
   still in cache. The output is seen as a matrix, and the block is given in its rows and columns. */
typedef void Epilogue(const void *args, real *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns);

/* Such code reads a transposed operand through a tile of 8 KB, which transpose.c fills. IN_TILES starts its
   definition, whose body then runs on at most TRANSPOSED_COLUMNS columns. */
enum { TRANSPOSED_ROWS = 32, TRANSPOSED_COLUMNS = 64 };
typedef real Transposed[TRANSPOSED_ROWS][TRANSPOSED_COLUMNS] __attribute__((aligned(VECTOR_BYTES)));
typedef void *Transpose(const void *from, i64 step, i64 rows, i64 columns, Transposed tile);
#define IN_TILES(name) \
  static __attribute__((noinline)) Epilogue name##_tile; \
  EXPORT void name(const void *args, real *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns) { \
    FOR_ROLLED (i64 done = 0; done < columns; done += TRANSPOSED_COLUMNS) \
      name##_tile(args, block + done, stride, row, rows, column + done, MIN(TRANSPOSED_COLUMNS, columns - done)); \
  } \
  static void name##_tile

/* It reports a failed check in the first two words of its arguments. Of several threads, one does. */
INLINE void report_fault(i64 *args, i64 fault, i64 wrong_value) {
  if (__sync_bool_compare_and_swap(args, 0, fault)) args[1] = wrong_value;
}

/* Relu, or Clip with either bound absent. NaN goes through. */
typedef struct {
  i64 relu;
  const real *low, *high;
} Clamp;

INLINE void clamp(const Clamp *c, vec *v, const int count) {
  if (c->relu)
    FOR_UNROLLED (int i = 0; i < count; i++) v[i] = larger((vec){0}, v[i]);
  if (c->low)
    FOR_UNROLLED (int i = 0; i < count; i++) v[i] = larger(splat(*c->low), v[i]);
  if (c->high)
    FOR_UNROLLED (int i = 0; i < count; i++) v[i] = choose(v[i] > *c->high, splat(*c->high), v[i]);
}

enum { BATCH_RANK = 4 };

/* Where a kernel's result goes, and the work that was fused after it: add `bias` along the columns, add `residual`,
   apply `clamp`, in that order, and then call `finish`. The first three are set only for kernels that ask for them. */
typedef struct {
  real *data;
  i64 stride;
  const real *bias, *residual;
  i64 residual_stride;
  Clamp clamp;
  Epilogue *epilogue;
  const void *args;
  i64 batch[BATCH_RANK]; /* the strides between the matrices of a batched product */
} Output;

INLINE void finish(const Output *out, i64 row, i64 rows, i64 column, i64 columns) {
  if (out->epilogue)
    out->epilogue(out->args, out->data + row * out->stride + column, out->stride, row, rows, column, columns);
}

/* `v` with the lanes that are `width` apart swapped. */
INLINE vec swapped(vec v, const int width) {
  vec result;
  FOR_UNROLLED (int i = 0; i < LANES; i++) result[i] = v[i ^ width];
  return result;
}

INLINE real sum_of(vec v) {
  FOR_UNROLLED (int width = LANES / 2; width; width /= 2) v += swapped(v, width);
  return v[0];
}

INLINE real peak_of(vec v) {
  FOR_UNROLLED (int width = LANES / 2; width; width /= 2) v = larger(swapped(v, width), v);
  return v[0];
}
