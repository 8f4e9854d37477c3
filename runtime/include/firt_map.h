// The part of the C interface for elementwise maps and reductions. firt.h includes it.
#ifndef FIRT_MAP_H
#define FIRT_MAP_H

#include "firt.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}
#endif
#endif
