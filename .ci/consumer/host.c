// Stands for a user's program, in C99 that is also C++: it runs one op, and prints what the library found.
#include <firt.h>
#include <stdio.h>
#include <stdlib.h>

static void check(firt_status status) {
  if (status == FIRT_OK) return;
  (void)fprintf(stderr, "%s\n", firt_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  const int64_t shape[] = {4, 2};
  char report[8192];
  firt_device device = FIRT_CPU;
  firt_stream *stream = NULL;
  firt_tensor *md = NULL, *lse = NULL;
  firt_jit_counts counts = {sizeof counts, 0, 0};
  check(firt_default_device(&device));
  check(firt_stream_create(device, 0, &stream));
  check(firt_tensor_create(device, FIRT_F32, 2, shape, stream, &md));
  check(firt_lse_from_md(md, NULL, stream, &lse));
  check(firt_jit_count(&counts));
  firt_report(report, sizeof report);
  printf("%scompiled %d\n", report, (int)counts.compiled);
  firt_tensor_release(lse);
  firt_tensor_release(md);
  firt_stream_release(stream);
  return EXIT_SUCCESS;
}
