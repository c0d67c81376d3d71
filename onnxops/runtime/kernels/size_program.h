/* Runs a size program. shapes/size_program.py describes its rows, and has the same list of codes. */

typedef struct {
  i64 code, a, b;
} Row;
enum { VARIABLE, CONSTANT, ADD, MULTIPLY, DIVIDE, MAXIMUM, HALF_ULP, ZERO, NOT_ZERO, NOT_NEGATIVE, RESULT };
enum {
  TO_FLOAT = RESULT + 1,
  TO_INTEGER,
  TO_FLOAT32,
  FLOAT_FLOOR,
  FLOAT_ROOT,
  FLOAT_SUM,
  FLOAT_PRODUCT,
  FLOAT_QUOTIENT
};

/* Rows hold doubles as their bits. */
static double on_floats(i64 code, i64 a, i64 b) {
  double x = __builtin_bit_cast(double, a), y = __builtin_bit_cast(double, b);
  switch (code) {
    case TO_FLOAT: return a;
    case TO_FLOAT32: return (float)x;
    case FLOAT_FLOOR: return __builtin_floor(x);
    case FLOAT_ROOT: return __builtin_sqrt(x);
    case FLOAT_SUM: return x + y;
    case FLOAT_PRODUCT: return x * y;
    case FLOAT_QUOTIENT: return x / y;
    default: return __builtin_fabs(x) < 0x1p63 ? x : __builtin_nan(""); /* TO_INTEGER */
  }
}

/* Returns 0 if a guard fails or a size overflows. `sizes` holds `count` words, and then two for each row. */
static int run_rows(const Row *rows, i64 first, i64 end, const i64 *variables, i64 *sizes, i64 count) {
  typedef __int128 wide __attribute__((aligned(8))); /* so that sums on the way to a guard cannot overflow */
  wide *values = (wide *)(sizes + count), *value = values + first;
  for (const Row *row = rows + first; row < rows + end; row++, value++) {
    if (row->code <= CONSTANT) {
      *value = row->code == VARIABLE ? variables[row->a] : (wide)row->a + row->b;
      continue;
    }
    wide a = values[row->a], b = row->code < HALF_ULP || row->code > RESULT ? values[row->b] : 0;
    i64 x = a, y = b;
    int narrow = x == a && y == b;
    switch (row->code) {
      case ADD: *value = a + b; break;
      case MAXIMUM: *value = MAX(a, b); break;
      case MULTIPLY:
        if (!narrow) return 0;
        *value = (wide)x * y;
        break;
      case DIVIDE:
        if (!narrow || !y) return 0;
        *value = y == -1 ? -a : x / y - (x % y && (x < 0) != (y < 0));
        break;
      case HALF_ULP:
        if (!narrow) return 0;
        *value = x >> 24 > 0 ? 1ll << (39 - __builtin_clzll(x)) : 0;
        break;
      case ZERO:
        if (a) return 0;
        break;
      case NOT_ZERO:
        if (!a) return 0;
        break;
      case NOT_NEGATIVE:
        if (a < 0) return 0;
        break;
      case RESULT:
        if (!narrow) return 0;
        sizes[row->b] = x;
        break;
      default: {
        double number = on_floats(row->code, x, y);
        if (!narrow || number != number) return 0;
        *value = row->code == TO_INTEGER ? (i64)number : __builtin_bit_cast(i64, number);
      }
    }
  }
  return 1;
}
