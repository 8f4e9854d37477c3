// The part of the C interface for kernels of the user's own. firt.h includes it.
#ifndef FIRT_KERNEL_H
#define FIRT_KERNEL_H

#include "firt.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifdef __cplusplus
}
#endif
#endif
