// A driver with one GPU that runs nothing, on which ops can plan for a card that is not there.
#ifndef FIRT_CORE_STAND_IN_H
#define FIRT_CORE_STAND_IN_H

#include "firt.h"

// Takes the place of the real driver, which must not have been looked for yet.
firt_status firt_stand_in(int arch);

#endif
