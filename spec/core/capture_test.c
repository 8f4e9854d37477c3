// The double aborts on a call that would invalidate a capture, and on a replay that touches freed memory.
#include <pthread.h>

#include "core/core.h"
#include "core_support.h"

static double_state *driver;
static firt_stream *stream, *other;
static firt_tensor *x, *y; // both allocated on `stream`, and zeros
static firt_graph *graph;

static void set_up(void) {
  driver = use_double();
  stream = new_stream(0);
  other = new_stream(0);
  x = new_bytes(stream, 64);
  y = new_bytes(stream, 64);
  set_bytes(x, 0, stream);
  set_bytes(y, 0, stream);
}

static void tear_down(void) {
  firt_stream_release(stream);
  firt_stream_release(other);
  firt_tensor_release(x);
  firt_tensor_release(y);
  firt_graph_release(graph);
  check_nothing_alive();
}

static int replayed(firt_stream *on) {
  CHECK_OK(firt_graph_replay(graph, on));
  return last_byte(y);
}

TEST(a_graph_keeps_its_temporaries_and_replays_on_any_stream) {
  set_up();
  set_bytes(x, 1, stream);
  CHECK_OK(firt_capture_begin(stream));
  firt_tensor *temporary = new_bytes(stream, 64);
  copy_bytes(temporary, x, stream);
  copy_bytes(y, temporary, stream);
  firt_tensor_release(temporary);
  graph = end_capture(stream);
  CHECK_EQUAL(last_byte(y), 0);
  CHECK_EQUAL(replayed(other), 1);
  set_bytes(x, 2, stream);
  CHECK_EQUAL(replayed(stream), 2);

  CHECK_OK(firt_graph_replay(graph, other));
  firt_graph_release(graph);
  graph = NULL;
  CHECK_EQUAL(driver->allocations, 2);
  tear_down();
}

static void *replay_often(void *on) {
  for (int i = 0; i < 100; i++) CHECK_OK(firt_graph_replay(graph, on));
  return NULL;
}

TEST(two_threads_may_replay_one_graph) {
  set_up();
  CHECK_OK(firt_capture_begin(stream));
  set_bytes(y, 7, stream);
  CHECK_OK(firt_capture_end(stream, &graph));
  pthread_t thread;
  CHECK_EQUAL(pthread_create(&thread, NULL, replay_often, other), 0);
  replay_often(stream);
  CHECK_EQUAL(pthread_join(thread, NULL), 0);
  CHECK_EQUAL(driver->replays, 200);
  CHECK_EQUAL(last_byte(y), 7);
  tear_down();
}

TEST(releases_wait_for_the_last_open_capture) {
  set_up();
  firt_tensor *dropped = new_bytes(stream, 64);
  CHECK_OK(firt_capture_begin(stream));
  CHECK_OK(firt_capture_begin(other));
  firt_tensor_release(dropped);
  CHECK_OK(firt_capture_end(other, NULL));
  CHECK_EQUAL(driver->allocations, 3);
  CHECK_OK(firt_capture_end(stream, NULL));
  CHECK_EQUAL(driver->allocations, 2);
  tear_down();
}

TEST(refusals_leave_the_capture_valid) {
  set_up();
  firt_event *event = NULL;
  firt_tensor *made = NULL;
  uint8_t byte = 0;
  double milliseconds;
  CHECK_OK(firt_capture_begin(other));
  firt_graph *empty = end_capture(other);
  CHECK_OK(firt_capture_begin(stream));
  set_bytes(y, 3, stream);
  CHECK_OK(firt_stream_record(stream, &event));

  CHECK_REFUSED(firt_download(&byte, x, 1, stream), "during a capture");
  CHECK_REFUSED(firt_download(&byte, y, 1, NULL), "during a capture");
  CHECK_REFUSED(firt_tensor_await(y, other), "during a capture");
  CHECK_REFUSED(firt_upload(x, &byte, 1, stream), "cannot be captured");
  CHECK_REFUSED(firt_stream_sync(stream), "during its capture");
  CHECK_REFUSED(firt_device_sync(0), "during a capture");
  CHECK_REFUSED(firt_event_elapsed(event, event, &milliseconds), "has no time");
  CHECK_REFUSED(firt_capture_begin(stream), "do not nest");
  CHECK_REFUSED(firt_capture_end(other, &graph), "has not begun");
  CHECK_REFUSED(firt_graph_replay(empty, stream), "during a capture");
  driver->memory = 1024;
  CHECK_FAILS(firt_tensor_create(0, FIRT_U8, SHAPE(1000), stream, &made), FIRT_OUT_OF_MEMORY, "1000 bytes");

  graph = end_capture(stream);
  CHECK_REFUSED(firt_stream_wait(other, event), "has ended");
  CHECK_REFUSED(firt_graph_replay(graph, NULL), "stream is NULL");
  CHECK_EQUAL(replayed(stream), 3);
  firt_event_release(event);
  firt_graph_release(empty);
  tear_down();
}

TEST(other_streams_keep_running_during_a_capture) {
  set_up();
  set_bytes(x, 4, stream);
  CHECK_OK(firt_capture_begin(stream));
  copy_bytes(y, x, other);
  CHECK_EQUAL(last_byte(y), 4);
  graph = end_capture(stream);
  tear_down();
}

TEST(a_capture_forks_and_joins) {
  set_up();
  for (uint8_t joins = 0; joins < 2; joins++) { // a branch that is left open is joined at the end
    firt_graph_release(graph);
    CHECK_OK(firt_capture_begin(stream));
    set_bytes(x, 5 + joins, stream);
    wait_for(other, stream);
    CHECK(firt_stream_is_capturing(other));
    CHECK_REFUSED(firt_capture_end(other, &graph), "has not begun");
    copy_bytes(y, x, other);
    if (joins) wait_for(stream, other);
    graph = end_capture(stream);
    CHECK(!firt_stream_is_capturing(other));
    CHECK_EQUAL(replayed(stream), 5 + joins);
  }
  tear_down();
}

TEST(work_from_before_a_fork_can_still_be_waited_for) {
  set_up();
  set_bytes(x, 6, other);
  CHECK_OK(firt_capture_begin(stream));
  wait_for(other, stream);
  CHECK_EQUAL(last_byte(x), 6);
  graph = end_capture(stream);
  tear_down();
}

TEST(a_replay_follows_earlier_work_on_other_streams) {
  set_up();
  set_bytes(x, 7, other);
  CHECK_OK(firt_capture_begin(stream));
  copy_bytes(y, x, stream);
  graph = end_capture(stream);
  CHECK_EQUAL(replayed(stream), 7);
  tear_down();
}

TEST(a_capture_can_wait_for_an_event_outside_it) {
  set_up();
  set_bytes(x, 7, other);
  CHECK_OK(firt_capture_begin(stream));
  wait_for(stream, other);
  CHECK_EQUAL(driver->syncs, 1);
  graph = end_capture(stream);
  tear_down();
}

TEST(a_workspace_is_ordered_between_branches_and_with_replays) {
  set_up();
  firt_tensor_serialize(x);
  CHECK_OK(firt_capture_begin(stream));
  wait_for(other, stream);
  copy_bytes(y, x, stream);
  int64_t waits = driver->waits;
  copy_bytes(y, x, other);
  CHECK_EQUAL(driver->waits, waits + 1);
  graph = end_capture(stream);
  for (uint8_t value = 1; value < 4; value++) {
    set_bytes(x, value, other);
    CHECK_EQUAL(replayed(stream), value);
  }
  tear_down();
}

TEST(staging_is_sent_at_once_and_is_no_part_of_the_graph) {
  set_up();
  CHECK_OK(firt_capture_begin(stream));
  firt_staging *staging = NULL;
  CHECK_OK(firt_staging_acquire(0, 64, &staging));
  ((uint8_t *)firt_staging_data(staging))[63] = 8;
  CHECK_OK(firt_staging_send(staging, 64, x, stream));
  copy_bytes(y, x, stream);
  graph = end_capture(stream);
  CHECK_EQUAL(replayed(other), 8);
  set_bytes(x, 9, stream);
  CHECK_EQUAL(replayed(stream), 9);
  tear_down();
}

TEST(releasing_a_stream_abandons_its_capture) {
  set_up();
  firt_stream *brief = new_stream(0);
  CHECK_OK(firt_capture_begin(brief));
  wait_for(other, brief);
  set_bytes(y, 1, other);
  firt_stream_release(brief);
  CHECK(!firt_stream_is_capturing(other));
  CHECK_EQUAL(last_byte(y), 0);
  tear_down();
}

typedef struct digit {
  int value, *number;
} digit;

static firt_status append_digit(const void *arguments) {
  const digit *added = arguments;
  *added->number = 10 * *added->number + added->value;
  return FIRT_OK;
}

TEST(cpu_ops_are_recorded_on_any_capturing_stream) {
  use_double();
  for (firt_device device = FIRT_CPU; device <= 0; device++) {
    int number = 0;
    stream = new_stream(device);
    other = new_stream(device);
    void *kept[] = {NULL, new_bytes(NULL, 100)};
    CHECK_OK(firt_queue_host_op(stream, append_digit, &(digit){1, &number}, sizeof(digit), NULL, 0));
    CHECK_OK(firt_capture_begin(stream));
    wait_for(other, stream);
    CHECK_OK(firt_queue_host_op(stream, append_digit, &(digit){2, &number}, sizeof(digit), kept, 2));
    CHECK_OK(firt_queue_host_op(other, append_digit, &(digit){3, &number}, sizeof(digit), NULL, 0));
    CHECK_REFUSED(firt_device_sync(device), "during a capture");
    graph = end_capture(stream);
    firt_tensor_release(kept[1]);
    CHECK(number == 1 && firt_bytes_in_use() == 100);
    CHECK_OK(firt_graph_replay(graph, stream));
    CHECK_OK(firt_graph_replay(graph, other));
    CHECK_EQUAL(number, 12323);
    tear_down();
  }
}

TEST(a_tensor_is_settled_only_in_a_capture_that_cannot_have_written_it) {
  set_up();
  firt_tensor *known = new_bytes(stream, 64), *late = new_bytes(stream, 64);
  CHECK(firt_tensor_data(known) && !firt_is_settled(x, stream));
  CHECK_OK(firt_capture_begin(stream));
  copy_bytes(y, x, stream);
  CHECK(firt_is_settled(x, stream) && firt_is_settled(late, stream));
  CHECK(!firt_is_settled(y, stream) && !firt_is_settled(known, stream) && !firt_is_settled(x, other));
  wait_for(other, stream);
  copy_bytes(late, x, other);
  CHECK(!firt_is_settled(late, stream));
  graph = end_capture(stream);
  firt_tensor_release(known);
  firt_tensor_release(late);
  tear_down();
}

TEST(nothing_is_settled_in_a_capture_that_may_hold_work_of_the_hosts) {
  set_up();
  firt_stream *adopted = NULL;
  CHECK_OK(firt_stream_adopt(0, firt_stream_native(other), &adopted));
  firt_stream *shared[] = {other, adopted, stream};
  for (int i = 0; i < 3; i++) {
    CHECK_OK(firt_capture_begin(stream));
    CHECK(firt_is_settled(x, stream));
    if (shared[i] == stream)
      CHECK(firt_stream_native(stream));
    else
      wait_for(shared[i], stream);
    CHECK(!firt_is_settled(x, stream));
    firt_graph_release(end_capture(stream));
  }
  firt_stream_release(adopted);
  tear_down();
}
