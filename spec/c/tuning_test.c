// Files of tuning results, as a C host uses them.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"
#include "firt.h"

enum { SAVERS = 4, SAVES = 25 };

static char path[] = "/tmp/firt-tuning-XXXXXX";
static firt_tuning_key key;

static void begin(void) {
  CHECK(close(mkstemp(path)) == 0);
  firt_kernel_source source = {.size = sizeof source, .name = "scale", .text = "// scale"};
  CHECK_EQUAL(firt_kernel_tuning_key(FIRT_CPU, &source, "n=8", &key), FIRT_OK);
}

static firt_status save(firt_outcome outcome, int64_t nanoseconds, const char *config) {
  return firt_tuning_save(path, &key, &(firt_trial){outcome, nanoseconds, config, "two\nlines"}, 1);
}

TEST(a_finalist_wins_and_a_wrong_trial_never_does) {
  char config[16];
  begin();
  CHECK_EQUAL(save(FIRT_WRONG, 0, "a=1"), FIRT_OK);
  CHECK_EQUAL(firt_tuning_winner(path, &key, config, sizeof config), FIRT_NOT_FOUND);
  CHECK_EQUAL(save(FIRT_TIMED, 10, "a=2"), FIRT_OK);
  CHECK_EQUAL(save(FIRT_FINALIST, 11, "a=3"), FIRT_OK);
  CHECK_EQUAL(firt_tuning_winner(path, &key, config, sizeof config), FIRT_OK);
  CHECK_TEXT(config, "a=3");
  CHECK_EQUAL(save(FIRT_WRONG, 0, "a=3"), FIRT_OK);
  CHECK_EQUAL(firt_tuning_winner(path, &key, config, sizeof config), FIRT_OK);
  CHECK_TEXT(config, "a=2");
  CHECK_EQUAL(firt_tuning_winner(path, &key, config, 3), FIRT_BAD_ARGUMENT);
  unlink(path);
}

TEST(what_could_not_be_read_back_is_not_saved) {
  begin();
  CHECK_EQUAL(save(FIRT_TIMED, 1, "a=1\nend"), FIRT_BAD_ARGUMENT);
  CHECK_EQUAL(save(FIRT_TIMED, 1, "a=|"), FIRT_BAD_ARGUMENT);
  CHECK_EQUAL(save(FIRT_TIMED, 1, NULL), FIRT_BAD_ARGUMENT);
  CHECK_EQUAL(save(FIRT_TIMED, -1, "a=1"), FIRT_BAD_ARGUMENT);
  CHECK_EQUAL(save(FIRT_FAULTED + 1, 1, "a=1"), FIRT_BAD_ARGUMENT);
  CHECK_EQUAL(firt_tuning_save(path, NULL, NULL, 0), FIRT_BAD_ARGUMENT);
  CHECK_EQUAL(firt_plan_tuning_key(NULL, &key), FIRT_BAD_ARGUMENT);
  unlink(path);
}

static void *save_many(void *name) {
  for (int i = 0; i < SAVES; i++) {
    char config[32];
    (void)snprintf(config, sizeof config, "%s=%d", (const char *)name, i);
    CHECK_EQUAL(save(FIRT_TIMED, i, config), FIRT_OK);
  }
  return NULL;
}

static void count_trial(void *count, const firt_trial *trial) {
  CHECK_TEXT(trial->reason, "two lines");
  ++*(int *)count;
}

TEST(threads_that_save_at_once_lose_nothing) {
  static char names[SAVERS][2] = {"a", "b", "c", "d"};
  pthread_t savers[SAVERS];
  int count = 0;
  begin();
  for (int i = 0; i < SAVERS; i++) CHECK_EQUAL(pthread_create(&savers[i], NULL, save_many, names[i]), 0);
  for (int i = 0; i < SAVERS; i++) pthread_join(savers[i], NULL);
  CHECK_EQUAL(firt_tuning_read(path, &key, count_trial, &count), FIRT_OK);
  CHECK_EQUAL(count, SAVERS * SAVES);
  unlink(path);
}
