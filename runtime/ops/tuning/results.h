// A file of tuning results in memory, and its text.
#ifndef FIRT_OPS_TUNING_RESULTS_H
#define FIRT_OPS_TUNING_RESULTS_H

#include "firt.h"

typedef struct firt_result {
  const char *gpu, *kernel, *problem;
  firt_trial trial;
} firt_result;

// Its strings lie in `text`, or are borrowed from whoever added them.
typedef struct firt_results {
  char *text;
  char *comments; // whole lines; or NULL
  firt_result *items;
  size_t count, capacity;
} firt_results;

// Fills zeroed results, in order. They are to be freed after a failure too. A missing file is an empty one.
firt_status firt_results_load(const char *path, firt_results *results);
// Sorts them, and replaces the file at once.
firt_status firt_results_store(const char *path, firt_results *results);
void firt_results_free(firt_results *results);

firt_status firt_results_append(firt_results *results, firt_result result);
bool firt_result_has_key(const firt_result *result, const firt_tuning_key *key);
const char *firt_results_winner(const firt_results *results, const firt_tuning_key *key); // or NULL

static inline bool firt_has_time(firt_outcome outcome) { return outcome <= FIRT_SLOW; }

#endif
