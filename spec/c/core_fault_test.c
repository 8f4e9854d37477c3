// Recovery from a fault, which must never reset a context that the host uses.
#include <stdlib.h>

#include "core_host.h"

static void cause_fault(firt_stream *stream) {
  setenv("FIRT_DOUBLE_TRAP", "keep_busy", true);
  CHECK_OK(firt_stream_sleep(stream, 1));
  CHECK_FAILS(firt_stream_sync(stream), FIRT_DRIVER_FAILED, "The GPU faulted");
}

static void check_not_reset(firt_stream *stream) {
  bool was_reset = true;
  cause_fault(stream);
  CHECK_FAILS(firt_device_recover(0, &was_reset), FIRT_UNSUPPORTED, "the host uses its context too");
  CHECK(!was_reset);
  CHECK_OK(firt_stream_validate(stream, NULL));
}

TEST(a_context_of_the_librarys_own_is_reset) {
  const double_state *driver = start_on_double();
  firt_stream *stream = new_stream(0);
  firt_tensor *tensor = new_bytes(stream, 64);
  bool was_reset = false;
  cause_fault(stream);
  CHECK_OK(firt_device_recover(0, &was_reset));
  CHECK(was_reset && firt_tensor_is_lost(tensor) && !firt_stream_native(stream));
  CHECK(driver->bytes == 0 && driver->primary_references == 1);
  CHECK_REFUSED(firt_stream_sync(stream), "lost when its GPU was reset");
  firt_tensor_release(tensor);
  firt_stream_release(stream);
  CHECK_EQUAL(firt_bytes_in_use(), 0);
}

TEST(an_adopted_context_is_not_reset) {
  start_on_double();
  CHECK_OK(firt_device_adopt(0, host_context()));
  check_not_reset(new_stream(0));
}

TEST(a_primary_context_that_the_host_started_is_not_reset) {
  start_on_double();
  host_primary_context(0);
  check_not_reset(new_stream(0));
}

TEST(a_context_whose_stream_the_host_has_is_not_reset) {
  start_on_double();
  firt_stream *stream = new_stream(0);
  CHECK(firt_stream_native(stream));
  check_not_reset(stream);
}
