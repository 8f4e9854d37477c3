// Reads and saves trials. A save merges under a lock and publishes by rename, so readers need no lock.
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"
#include "jit/files.h"
#include "ops/tuning/key.h"
#include "ops/tuning/results.h"

static firt_status check_place(const char *path, const firt_tuning_key *key) {
  FIRT_REQUIRE(path);
  if (!*path) return firt_refuse("the file's name is empty");
  return firt_check_tuning_key(key);
}

firt_status firt_tuning_read(const char *path, const firt_tuning_key *key, firt_trial_fn *visit,
                             void *context) {
  FIRT_TRY(check_place(path, key));
  FIRT_REQUIRE(visit);
  firt_results results = {0};
  firt_status status = firt_results_load(path, &results);
  for (size_t i = 0; status == FIRT_OK && i < results.count; i++)
    if (firt_result_has_key(&results.items[i], key)) visit(context, &results.items[i].trial);
  firt_results_free(&results);
  return status;
}

firt_status firt_tuning_winner(const char *path, const firt_tuning_key *key, char *config, size_t capacity) {
  FIRT_TRY(check_place(path, key));
  firt_results results = {0};
  firt_status status = firt_results_load(path, &results);
  if (status == FIRT_OK) {
    const char *winner = firt_results_winner(&results, key);
    status = winner ? firt_give_text(winner, config, capacity)
                    : firt_fail(FIRT_NOT_FOUND, "%s has no winner for %s on %s, with %s", path, key->kernel,
                                key->gpu, key->problem);
  }
  firt_results_free(&results);
  return status;
}

// Saving

static firt_status check_trial(const firt_trial *trial) {
  if (!firt_outcome_name(trial->outcome))
    return firt_refuse("a trial's outcome is %d, but must be a firt_outcome", (int)trial->outcome);
  if (trial->nanoseconds < 0)
    return firt_refuse("a trial took %lld ns, but must take 0 or more", (long long)trial->nanoseconds);
  FIRT_TRY(firt_check_line("a trial's config", trial->config));
  return strchr(trial->config, '|') ? firt_refuse("a trial's config must not contain a |") : FIRT_OK;
}

// Another saver may have put a new file at `path` while this one waited for the old one's lock.
static firt_status lock_file(const char *path, int *file, struct stat *locked) {
  for (;;) {
    struct stat named;
    *locked = (struct stat){0};
    *file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (*file < 0) return firt_refuse("cannot write %s: %s", path, strerror(errno));
    int reason = flock(*file, LOCK_EX) == 0 && fstat(*file, locked) == 0 ? 0 : errno;
    if (!reason && stat(path, &named) == 0 && named.st_ino == locked->st_ino &&
        named.st_dev == locked->st_dev)
      return FIRT_OK;
    close(*file);
    if (reason && reason != EINTR) return firt_refuse("cannot lock %s: %s", path, strerror(reason));
  }
}

static firt_status put(firt_results *results, const firt_tuning_key *key, const firt_trial *trial) {
  size_t kept = 0;
  for (size_t i = 0; i < results->count; i++) {
    const firt_result *old = &results->items[i];
    if (strcmp(old->trial.config, trial->config) != 0 || !firt_result_has_key(old, key))
      results->items[kept++] = *old;
  }
  results->count = kept;
  return firt_results_append(results, (firt_result){key->gpu, key->kernel, key->problem, *trial});
}

static firt_status merge(const char *path, const firt_tuning_key *key, const firt_trial *trials, int count) {
  firt_results results = {0};
  firt_status status = firt_results_load(path, &results);
  for (int i = 0; status == FIRT_OK && i < count; i++) status = put(&results, key, &trials[i]);
  if (status == FIRT_OK) status = firt_results_store(path, &results);
  firt_results_free(&results);
  return status;
}

firt_status firt_tuning_save(const char *path, const firt_tuning_key *key, const firt_trial *trials,
                             int count) {
  FIRT_TRY(check_place(path, key));
  if (count > 0) FIRT_REQUIRE(trials);
  for (int i = 0; i < count; i++) FIRT_TRY(check_trial(&trials[i]));
  int file = -1;
  struct stat before = {0};
  FIRT_TRY(lock_file(path, &file, &before));
  firt_path target; // a link stays one
  if (realpath(path, target.text)) path = target.text;
  firt_status status = merge(path, key, trials, count);
  if (status == FIRT_OK) (void)chmod(path, before.st_mode & ACCESSPERMS);
  close(file);
  return status;
}
