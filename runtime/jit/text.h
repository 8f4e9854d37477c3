// Text that is built piece by piece in a buffer of fixed size.
#ifndef FIRT_JIT_TEXT_H
#define FIRT_JIT_TEXT_H

#include <stddef.h>

typedef struct firt_text {
  char *data;
  size_t capacity, length;
} firt_text;

// Empty text in `data`, which may be NULL if `capacity` is 0.
firt_text firt_text_start(char *data, size_t capacity);
// What does not fit is dropped.
__attribute__((format(printf, 2, 3))) void firt_text_add(firt_text *text, const char *format, ...);

#endif
