/* Winograd's convolution. A patch of HIGH x WIDE pixels is transformed, multiplied point by point with transformed
   filters, and transformed back into a tile of outputs. Along an axis, n points give n + 1 - r outputs of r taps, and a
   longer kernel is a sum of such pieces. The points are 0, each of ROOTS with both signs, and infinity. */
#include "gemm.h"
#include "window.h"

enum { POINTS = HIGH * WIDE, MAX_SIDE = 8 }; /* neither HIGH nor WIDE is over MAX_SIDE */
static const float roots[] = {ROOTS};

/* In `tiles`, a kernel counts pieces, a stride is a tile's extent, and an output counts tiles. Those of a dilated axis
   interleave. The weights are [filters / span][point] packed matrices of [piece * channels][span]. */
typedef struct {
  Windows tiles;
  i64 height, width, channels, filters, span;
  const float *x, *zeros, *w;
  Windows windows; /* for the direct way: the plain convolution's, and its [filter][channel][tap] */
  const float *weights;
  Output out;
} Winograd;

/* Tiles that are worked on together. `patches` is [point][tile][depth], with a `plane` from one point to the next. */
typedef struct {
  const Winograd *p;
  i64 depth, count, plane;
  float *patches;
} Batch;

/* Applies the factors x^2 - root^2, but for the one numbered `skip`, to every other element of d. */
INLINE vec filtered(const vec *d, const int n, const int skip) {
  vec e[MAX_SIDE / 2];
  int left = n / 2 - (skip >= 0);
  FOR_UNROLLED (int k = 0; k < MAX_SIDE / 2; k++)
    if (k < left) e[k] = d[2 * k];
  FOR_UNROLLED (int j = 0; j < n / 2 - 1; j++)
    if (j != skip) {
      left--;
      FOR_UNROLLED (int k = 0; k < MAX_SIDE / 2 - 1; k++)
        if (k < left) e[k] = e[k + 1] - roots[j] * roots[j] * e[k];
    }
  return e[0];
}

INLINE void to_points(const vec *d, vec *points, const int n) {
  points[0] = n > 1 ? filtered(d, n, -1) : d[0];
  FOR_UNROLLED (int j = 0; j < n / 2 - 1; j++) {
    vec odd = filtered(d + 1, n, j), even = filtered(d + 2, n, j);
    points[2 * j + 1] = even + roots[j] * odd, points[2 * j + 2] = even - roots[j] * odd;
  }
  if (n > 1) points[n - 1] = filtered(d + 1, n, -1);
}

/* Output i of m. */
INLINE vec from_points(const vec *points, const int n, const int i, i64 m) {
  vec sum = i ? -(vec){0} : points[0];
  FOR_UNROLLED (int j = 0; j < n / 2 - 1; j++) {
    float power = 1;
    FOR_UNROLLED (int k = 0; k < i; k++) power *= roots[j];
    sum += power * (i % 2 ? points[2 * j + 1] - points[2 * j + 2] : points[2 * j + 1] + points[2 * j + 2]);
  }
  return n > 1 && i == m - 1 ? sum + points[n - 1] : sum;
}

/* Where a tile's first output lies along an axis, and where a piece of its patch starts in the input. */
INLINE i64 corner(const Axis *a, i64 tile) {
  return a->dilation == 1 ? tile * a->stride : tile + tile / a->dilation * a->dilation * (a->stride - 1);
}

INLINE i64 patch_start(const Axis *a, i64 tile, i64 piece, const int n) {
  return corner(a, tile) + piece * (n + 1 - a->stride) * a->dilation - a->before;
}

static void transform_patch(const float *const pixels[HIGH][WIDE], i64 channels, float *patch, i64 plane) {
  for (i64 next = 0; next < channels; next += LANES) {
    i64 c = MIN(next, channels - LANES);
    vec rows[HIGH][WIDE], d[HIGH], points[HIGH];
    FOR_UNROLLED (int i = 0; i < HIGH; i++) {
      vec line[WIDE];
      FOR_UNROLLED (int j = 0; j < WIDE; j++) line[j] = load(pixels[i][j] + c);
      to_points(line, rows[i], WIDE);
    }
    FOR_UNROLLED (int j = 0; j < WIDE; j++) {
      FOR_UNROLLED (int i = 0; i < HIGH; i++) d[i] = rows[i][j];
      to_points(d, points, HIGH);
      FOR_UNROLLED (int i = 0; i < HIGH; i++) store(patch + (i * WIDE + j) * plane + c, points[i]);
    }
  }
}

/* Of the pixels so far, lane by lane. A pixel's energy is the sum of its squares. */
typedef struct {
  vec total, least, most;
} Energies;

/* Each fold halves the count of vectors, until a lane holds a whole pixel's energy. That is rough: the last vector of
   channels may overlap the one before. The pixel `inside` stands in for the padding. */
INLINE void add_energies(const Winograd *p, const float *const pixels[HIGH][WIDE], const float *inside, Energies *all) {
  vec sums[POINTS];
  FOR_ROLLED (int i = 0; i < HIGH; i++) {
    vec row[WIDE] = {0};
    FOR_ROLLED (i64 next = 0; next < p->channels; next += LANES)
      FOR_UNROLLED (int j = 0; j < WIDE; j++) {
        const vec x = load((pixels[i][j] == p->zeros ? inside : pixels[i][j]) + MIN(next, p->channels - LANES));
        row[j] += x * x;
      }
    FOR_UNROLLED (int j = 0; j < WIDE; j++) sums[i * WIDE + j] = row[j];
  }
  FOR_UNROLLED (int width = 1; width < LANES; width *= 2)
    FOR_UNROLLED (int i = 0; i < POINTS; i += 2 * width) {
      vec kept, moved, a = sums[i], b = sums[i + width < POINTS ? i + width : i];
      FOR_UNROLLED (int k = 0; k < LANES; k++)
        kept[k] = (k & width ? b : a)[k], moved[k] = (k & width ? b : a)[k ^ width];
      sums[i] = kept + moved;
    }
  FOR_UNROLLED (int i = 0; i < POINTS; i += LANES) {
    all->total += sums[i], all->most = larger(sums[i], all->most);
    all->least = choose(sums[i] < all->least, sums[i], all->least);
  }
}

/* Every pixel of a patch leaves its rounding error in every output, also in those that do not read it. That is lost
   in their own unless the pixel is far larger than others, or not finite. */
#define MAX_ENERGY_RATIO 0x1p14f /* a pixel 128 times as large as another */

/* Returns whether the tile's pixels are alike enough. */
static int transform_tile(const Batch *b, Place at, float *patch) {
  const Winograd *p = b->p;
  Energies energies = {.least = splat(INF)};
  const Axis *d = &p->tiles.d, *h = &p->tiles.h, *w = &p->tiles.w;
  for (i64 kz = 0; kz < d->kernel; kz++)
    for (i64 ky = 0; ky < h->kernel; ky++)
      for (i64 kx = 0; kx < w->kernel; kx++, patch += p->channels) {
        i64 z = patch_start(d, at.z, kz, 1), top = patch_start(h, at.y, ky, HIGH);
        i64 left = patch_start(w, at.x, kx, WIDE);
        const float *pixels[HIGH][WIDE], *image = p->x + at.image * p->tiles.batch_step + z * d->step, *inside = 0;
        for (i64 i = 0, y = top; i < HIGH; i++, y += h->dilation)
          for (i64 j = 0, x = left; j < WIDE; j++, x += w->dilation)
            pixels[i][j] = (u64)z < d->size & (u64)y < h->size & (u64)x < w->size
                               ? inside = image + y * h->step + x * w->step
                               : p->zeros;
        transform_patch(pixels, p->channels, patch, b->plane);
        if (inside) add_energies(p, pixels, inside, &energies);
      }
  return sum_of(energies.total) < INF && peak_of(energies.most) <= -peak_of(-energies.least) * MAX_ENERGY_RATIO;
}

/* The part of a tile that lies inside the output: its first row in the output's matrix, and its extent. */
typedef struct {
  i64 row, high, wide, direct;
} Extent;

INLINE i64 inside(const Axis *a, i64 start, i64 size) {
  return start + (a->stride - 1) * a->dilation < size ? a->stride : CEIL_DIV(MAX(size - start, 0), a->dilation);
}

INLINE Extent extent_of(const Winograd *p, Place at) {
  i64 top = corner(&p->tiles.h, at.y), left = corner(&p->tiles.w, at.x);
  return (Extent){((at.image * p->tiles.d.output + at.z) * p->height + top) * p->width + left,
                  inside(&p->tiles.h, top, p->height), inside(&p->tiles.w, left, p->width)};
}

/* Transforms the products of n filters back into a tile of the output. */
INLINE void restore(const Winograd *p, const float *products, i64 plane, Extent tile, i64 column, i64 n) {
  const i64 high = p->tiles.h.stride, wide = p->tiles.w.stride;
  const i64 down = p->tiles.h.dilation * p->width, across = p->tiles.w.dilation;
  vec rows[HIGH][WIDE], points[HIGH];
  FOR_UNROLLED (int j = 0; j < WIDE; j++) {
    FOR_UNROLLED (int i = 0; i < HIGH; i++) points[i] = load(products + (i * WIDE + j) * plane);
    FOR_UNROLLED (int i = 0; i < MAX(HIGH - 1, 1); i++)
      if (i < high) rows[i][j] = from_points(points, HIGH, i, high);
  }
  FOR_ROLLED (i64 i = 0; i < tile.high; i++) {
    vec line[WIDE], sums[WIDE - 1];
    FOR_UNROLLED (int j = 0; j < WIDE; j++) line[j] = rows[i][j];
    FOR_UNROLLED (int j = 0; j < WIDE - 1; j++) sums[j] = from_points(line, WIDE, j, wide);
    emit(&p->out, sums, WIDE - 1, tile.wide, tile.row + i * down, across, column, n);
  }
}

/* Computes the filters from `column` to `end` for one row of a tile, as plain sums of products. */
static void compute_directly(const Winograd *p, i64 row, i64 count, i64 column, i64 end, float *scratch) {
  const i64 taps = taps_of(&p->windows), depth = taps * p->channels, across = p->tiles.w.dilation;
  for (i64 j = 0; j < count; j++) {
    const float *pixels[taps];
    Place at = place_at(&p->windows, row + j * across);
    point_at_windows(&p->windows, p->x, p->zeros, &at, 1, pixels, 1);
    for (i64 c = 0; c < p->channels; c++)
      for (i64 tap = 0; tap < taps; tap++) scratch[j * depth + c * taps + tap] = pixels[tap][c];
  }
  for (; column < end; column++) {
    const float *w = p->weights + column * depth;
    vec sums[WIDE - 1] = {0};
    for (i64 k = 0; k < depth; k += LANES) {
      i64 n = MIN(LANES, depth - k);
      FOR_UNROLLED (int j = 0; j < WIDE - 1; j++)
        if (j < count) sums[j] += load_first(scratch + j * depth + k, n) * load_first(w + k, n);
    }
    FOR_UNROLLED (int j = 0; j < WIDE - 1; j++) sums[j] = splat(sum_of(sums[j]));
    emit(&p->out, sums, WIDE - 1, count, row, across, column, 1);
  }
}

/* Applies the epilogue to the tiles' outputs, in as few runs of rows as their order allows. */
static void finish_tiles(const Winograd *p, const Extent *tiles, i64 count, i64 column, i64 columns) {
  i64 start = 0, end = 0, across = p->tiles.w.dilation, run = across > 1 ? 1 : p->tiles.w.stride;
  for (i64 i = 0; i < p->tiles.h.stride; i++)
    for (i64 j = 0; j < p->tiles.w.stride; j += run)
      for (const Extent *tile = tiles; tile < tiles + count; tile++) {
        if (i >= tile->high || j >= tile->wide) continue;
        i64 row = tile->row + i * p->tiles.h.dilation * p->width + j * across;
        if (row != end) finish(&p->out, start, end - start, column, columns), start = row;
        end = row + MIN(run, tile->wide);
      }
  finish(&p->out, start, end - start, column, columns);
}

/* An odd number of cache lines, so that the points of one patch do not compete for a set. */
INLINE i64 padded(i64 floats) { return (CEIL_DIV(floats, LINE_FLOATS) | 1) * LINE_FLOATS; }

static void multiply_span(const Batch *b, const Extent *tiles, i64 column, float *products) {
  const Winograd *p = b->p;
  i64 columns = MIN(p->span, p->filters - column), stride = CEIL_DIV(columns, LANES) * LANES;
  i64 plane = padded(b->count * stride), entries = tile_count(b->count) * MR;
  const float *table[entries];
  point_at_rows(table, b->patches, b->depth, b->count);
  for (i64 point = 0; point < POINTS; point++) {
    multiply(table, b->count, 1, b->depth, p->w + (column * POINTS + point * p->span) * b->depth, stride,
             &(Output){products + point * plane, stride}, 0, 0);
    for (i64 i = 0; i < entries; i++) table[i] += b->plane;
  }
  for (i64 tile = 0; tile < b->count; tile++, products += stride) {
    i64 c = 0;
    for (; c + LANES <= columns; c += LANES) restore(p, products + c, plane, tiles[tile], column + c, LANES);
    if (c < columns) restore(p, products + c, plane, tiles[tile], column + c, columns - c);
  }
}

/* A task is a batch of tiles and one of `parts` of the filters. Each part transforms the patches for itself, which is
   quicker than fetching them from another core. */
typedef struct {
  const Winograd *p;
  i64 depth, batches, parts;
} WinogradJob;

static void winograd_task(const void *job, i64 index, void *scratch) {
  const WinogradJob *j = job;
  const Winograd *p = j->p;
  i64 tiles = places_of(&p->tiles), groups = tile_count(tiles), batch = index / j->parts, part = index % j->parts;
  i64 first = tile_start(tiles, groups * batch / j->batches), spans = CEIL_DIV(p->filters, p->span);
  i64 count = tile_start(tiles, groups * (batch + 1) / j->batches) - first;
  Batch b = {p, j->depth, count, padded(count * j->depth), scratch};
  Extent extents[count];
  Place at = place_at(&p->tiles, first);
  for (i64 tile = 0; tile < count; tile++, advance(&p->tiles, &at)) {
    extents[tile] = extent_of(p, at);
    extents[tile].direct = !transform_tile(&b, at, b.patches + tile * b.depth);
  }
  i64 start = spans * part / j->parts * p->span, end = MIN(spans * (part + 1) / j->parts * p->span, p->filters);
  for (i64 column = start; column < end; column += p->span)
    multiply_span(&b, extents, column, b.patches + POINTS * b.plane);
  for (const Extent *tile = extents; tile < extents + count; tile++)
    for (i64 i = 0; tile->direct && i < tile->high; i++)
      compute_directly(p, tile->row + i * p->tiles.h.dilation * p->width, tile->wide, start, end, scratch);
  if (p->out.epilogue) finish_tiles(p, extents, count, start, end - start);
}

/* A batch is counted in groups of MR tiles. Its patches should stay in cache, but each batch reads all the weights, so
   many filters want long batches. */
enum {
  BATCH_FLOATS = 32768, /* of patches: 128 KB */
  FILTERS_PER_TILE = 4, /* a batch has at least one tile for so many */
  MIN_BATCH = 6,
  MAX_BATCH = 10,
  PLANE_PADDING = 4 * LINE_FLOATS, /* `padded` adds under two lines to a point's patches, and to its products */
};

KERNEL(winograd, Winograd) {
  i64 groups = tile_count(places_of(&a->tiles)), depth = taps_of(&a->tiles) * a->channels, threads = team->threads;
  if (!groups) return;
  i64 fitting = (SCRATCH_BYTES / 4 / POINTS - PLANE_PADDING) / (depth + a->span) / MR;
  i64 wanted_tiles = MAX(BATCH_FLOATS / (POINTS * depth), a->filters / FILTERS_PER_TILE);
  i64 most = MIN(MIN(MAX(wanted_tiles / MR, MIN_BATCH), MAX_BATCH), fitting);
  WinogradJob job = {a, depth, CEIL_DIV(groups, most)};
  job.parts = MIN(MAX(threads / job.batches, 1), CEIL_DIV(a->filters, a->span));
  i64 sharing = threads / job.parts;
  job.batches = MIN(CEIL_DIV(job.batches, sharing) * sharing, groups);
  team->parallel(team, winograd_task, &job, job.batches * job.parts);
}
