/* TensorScatter, in place: each batch entry's update goes into its cache from the row that `starts` gives. */
#include "kernel.h"

enum { BAD_START = 1, NO_MEMORY };
typedef struct {
  i64 batch, heads, rows, length, row_bytes, circular;
  const i64 *starts;
  const char *update;
  char *cache;
  i64 journaled; /* the cache is an input, and not a copy of one */
} WriteRows;

KERNEL(write_rows, WriteRows) {
  for (i64 matrix = 0; matrix < a->batch * a->heads && a->length; matrix++) {
    i64 start = a->starts ? a->starts[matrix / a->heads] : 0;
    if (a->circular) start = (start % a->rows + a->rows) % a->rows;
    else if (start < 0 || start > a->rows - a->length) return refuse(team, BAD_START, start);
    for (i64 done = 0, count; done < a->length; done += count, start = 0) {
      char *to = a->cache + (matrix * a->rows + start) * a->row_bytes;
      count = MIN(a->length - done, a->rows - start);
      if (!team->remember(team, to, a->journaled * count * a->row_bytes, 0)) return refuse(team, NO_MEMORY, 0);
      memcpy(to, a->update + (matrix * a->length + done) * a->row_bytes, count * a->row_bytes);
    }
  }
}
