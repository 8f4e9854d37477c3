// The file of results that plans take their configs from.
#ifndef FIRT_OPS_TUNING_IN_USE_H
#define FIRT_OPS_TUNING_IN_USE_H

#include "firt.h"

bool firt_uses_tuning(void);
// False if it has no winner for the key. A file that cannot be read is one warning, and has none.
bool firt_find_winner(const firt_tuning_key *key, char *config, size_t capacity);

#endif
