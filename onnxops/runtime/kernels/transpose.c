/* Generated code calls this for an operand that lies along the rows, and then reads only adjacent elements. */
#include "emit.h"

/* Interleaves the halves of two vectors that start at lane i. */
#define PAIRS_2(i) i, LANES + i, i + 1, LANES + i + 1
#define PAIRS_4(i) PAIRS_2(i), PAIRS_2(i + 2)
#define PAIRS_8(i) PAIRS_4(i), PAIRS_4(i + 4)
#if LANES == 16
#define ZIP(a, b, i) __builtin_shufflevector(a, b, PAIRS_8(i))
#elif LANES == 8
#define ZIP(a, b, i) __builtin_shufflevector(a, b, PAIRS_4(i))
#else
#define ZIP(a, b, i) __builtin_shufflevector(a, b, PAIRS_2(i))
#endif

INLINE void transpose_square(vec v[LANES]) {
  FOR_UNROLLED (int width = 1; width < LANES; width *= 2) {
    vec old[LANES];
    memcpy(old, v, sizeof old);
    FOR_UNROLLED (int i = 0; i < LANES / 2; i++) {
      v[2 * i] = ZIP(old[i], old[i + LANES / 2], 0);
      v[2 * i + 1] = ZIP(old[i], old[i + LANES / 2], LANES / 2);
    }
  }
}

/* tile[i][j] = from[i + j * step], for elements of four bytes. Returns the tile. */
EXPORT void *transposed(const void *from, i64 step, i64 rows, i64 columns, Transposed tile) {
  for (i64 j = 0; j < columns; j += LANES)
    for (i64 i = 0; i < rows; i += LANES) {
      const real *corner = (const real *)from + i + j * step;
      vec v[LANES], edge[LANES];
      const int whole = i + LANES <= rows && j + LANES <= columns;
      FOR_ROLLED (i64 k = 0; !whole && k < MIN(LANES, columns - j); k++)
        edge[k] = load_first(corner + k * step, MIN(LANES, rows - i));
      FOR_UNROLLED (int k = 0; k < LANES; k++) v[k] = load(whole ? corner + k * step : (real *)(edge + k));
      transpose_square(v);
      FOR_UNROLLED (int k = 0; k < LANES; k++) store(tile[i + k] + j, v[k]);
    }
  return tile;
}
