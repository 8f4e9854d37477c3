// Faults on a GPU, and which launch to blame for one.
#ifndef FIRT_CORE_FAULT_H
#define FIRT_CORE_FAULT_H

#include "core/driver.h"

// Whether the error spoils the context, so that all later calls repeat it.
bool firt_is_fault(CUresult result);
// Adds the last launches, and what to do next, to the message of such an error.
void firt_explain_fault(void);
void firt_forget_launches(void);

// These go around each launch that is not captured. `name` lives as long as the process. Unless launches are
// synchronised, the pair costs a few loads and stores.
firt_status firt_launch_begin(firt_stream *stream);
firt_status firt_launch_end(const char *name, firt_stream *stream);

#endif
