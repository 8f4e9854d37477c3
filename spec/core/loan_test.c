// A framework's loans: when they end, what keeps them, and the reuse of their handles.
#include "core/core.h"
#include "core_host.h"

static CUstream native;
static firt_stream *stream;
static int ended;

static void count_end(firt_loan *loan) {
  (void)loan; // the count is all that matters
  ended++;
}

static firt_loan loan = {sizeof loan, .release = count_end};

static void set_up(void) {
  host_primary_context(0);
  native = host_stream();
  stream = adopted(native);
}

static firt_status lend(void *memory, int64_t bytes, firt_tensor **tensor) {
  const firt_layout layout = {.device = 0, .dtype = FIRT_U8, .dims = 1, .shape = {bytes}, .strides = {1}};
  return firt_tensor_borrow(&layout, memory, stream, &loan, tensor);
}

TEST(a_loan_on_its_own_stream_makes_no_driver_call_and_its_handle_is_reused) {
  const double_state *driver = start_on_double();
  set_up();
  char *memory = host_memory(64);
  firt_tensor *tensor = NULL;
  CHECK_OK(lend(memory, 64, &tensor));
  set_bytes(tensor, 1, stream);
  const firt_tensor *first = tensor;
  int64_t calls = driver->calls;
  CHECK(firt_tensor_loan(tensor) == &loan && firt_tensor_return(tensor) && ended == 1);
  CHECK_REFUSED(firt_tensor_validate(tensor, "it"), "withdrawn");
  CHECK_REFUSED(lend(NULL, 8, &tensor), "data is NULL");
  CHECK_OK(lend(memory + 32, 8, &tensor));
  CHECK(tensor == first && firt_tensor_count(tensor) == 8);
  CHECK_EQUAL(driver->calls, calls);
  set_bytes(tensor, 2, stream);
  firt_tensor_release(tensor);
  CHECK_EQUAL(ended, 2);
  CHECK_EQUAL(host_read(memory + 39, native), 2);
  CHECK_EQUAL(host_read(memory + 40, native), 1);
}

TEST(a_view_or_another_stream_holds_a_loan) {
  start_on_double();
  set_up();
  firt_stream *other = new_stream(0);
  firt_tensor *tensor = NULL, *view = NULL;
  CHECK_OK(lend(host_memory(64), 64, &tensor));
  CHECK_OK(firt_tensor_narrow(tensor, 0, 1, 2, &view));
  CHECK(firt_tensor_loan(view) == &loan && !firt_tensor_return(tensor));
  set_bytes(view, 1, other);
  firt_tensor_release(view);
  CHECK(!firt_tensor_return(tensor));
  firt_tensor_release(tensor);
  CHECK_EQUAL(ended, 0);
  CHECK_OK(firt_stream_sync(other));
  CHECK_EQUAL(ended, 1);
}

TEST(a_graph_of_the_hosts_holds_only_a_loan_that_is_kept) {
  start_on_double();
  set_up();
  char *memory = host_memory(64);
  host_begin_capture(native);
  for (int kept = 0; kept <= 1; kept++) {
    firt_tensor *tensor = NULL;
    loan.is_kept = kept;
    CHECK_OK(lend(memory, 64, &tensor));
    set_bytes(tensor, 1, stream);
    firt_tensor_release(tensor);
    CHECK_EQUAL(ended, 1);
  }
  host_destroy_graph(host_end_capture(native), 0);
  CHECK_OK(firt_device_sync(0));
  CHECK_EQUAL(ended, 2);
}

static firt_status make_small_ones(const firt_layout *layout, firt_stream *on, firt_tensor **tensor) {
  return layout->shape[0] > 64 ? FIRT_OK : firt_tensor_borrow(layout, host_memory(64), on, &loan, tensor);
}

TEST(the_maker_may_decline_and_is_not_asked_in_a_capture_of_the_librarys) {
  start_on_double();
  set_up();
  firt_set_tensor_maker(make_small_ones);
  firt_tensor *small = NULL, *large = NULL, *captured = NULL;
  CHECK_OK(firt_tensor_make(0, FIRT_U8, SHAPE(64), stream, &small));
  CHECK_OK(firt_tensor_make(0, FIRT_U8, SHAPE(65), stream, &large));
  CHECK_OK(firt_capture_begin(stream));
  CHECK_OK(firt_tensor_make(0, FIRT_U8, SHAPE(64), stream, &captured));
  CHECK_OK(firt_capture_end(stream, NULL));
  CHECK(firt_tensor_loan(small) && !firt_tensor_loan(large) && !firt_tensor_loan(captured));
}
