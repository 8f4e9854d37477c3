#include "jit/text.h"

#include <stdarg.h>
#include <stdio.h>

firt_text firt_text_start(char *data, size_t capacity) {
  if (capacity > 0) data[0] = '\0';
  return (firt_text){.data = data, .capacity = capacity};
}

void firt_text_add(firt_text *text, const char *format, ...) {
  if (text->length >= text->capacity) return;
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(text->data + text->length, text->capacity - text->length, format, arguments);
  va_end(arguments);
  if (length > 0) text->length += (size_t)length;
}
