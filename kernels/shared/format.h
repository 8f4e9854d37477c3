// A dtype as data, so that one small kernel serves every pair of them and is compiled once.
#pragma once

#include "shared/index.h"

typedef enum firt_encoding {
  FIRT_NARROW_FLOAT, // of 32 bits or fewer
  FIRT_DOUBLE,
  FIRT_INTEGER,
  FIRT_TRUTH,
} firt_encoding;

typedef struct firt_format {
  firt_encoding encoding;
  int size; // bytes

  // Of a narrow float. The codes lack the sign bit.
  int fraction_bits, bias;
  unsigned largest;  // finite code
  unsigned overflow; // what a finite number beyond it becomes
  unsigned infinity; // the same as `nan` in a format that has none
  unsigned nan;

  // Of an integer.
  long long lowest, highest;
} firt_format;

// Past 2^53 a double would round an integer, and a narrower float would round it again. Folding the low
// bits into one makes the first step exact, and keeps what the second needs to know of them.
FIRT_SHARED double firt_integer_for_narrow_float(long long x) {
  const long long exact = 1LL << 53, low_bits = 0x7ff;
  if (x > -exact && x < exact) return (double)x;
  return (double)((x & ~low_bits) | ((x & low_bits) != 0 ? low_bits + 1 : 0));
}
