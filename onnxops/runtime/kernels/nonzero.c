/* The positions of a mask's true elements. */
#include "kernel.h"

typedef struct {
  i64 size;
  const u8 *mask;
  i64 *positions, *count; /* there is space for `size` positions */
} NonZero;

/* Every position is written and only some are counted, since a branch on each would often be mispredicted. */
KERNEL(nonzero, NonZero) {
  const u8 *mask = a->mask;
  i64 *positions = a->positions, size = a->size, count = 0, i = 0;
  for (u64 eight; i + 8 <= size; i += 8) {
    memcpy(&eight, mask + i, 8);
    if (eight)
      FOR_UNROLLED (int j = 0; j < 8; j++) positions[count] = i + j, count += mask[i + j] != 0;
  }
  for (; i < size; i++) positions[count] = i, count += mask[i] != 0;
  *a->count = count;
}
