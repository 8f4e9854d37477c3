// The folder of kernels that were compiled ahead of time: TARGET/KEY.kernel. Its keys leave out NVRTC, CCCL,
// the toolkit and every path, so that a machine which has none of them finds the same.
#ifndef FIRT_JIT_AHEAD_H
#define FIRT_JIT_AHEAD_H

#include "jit/entry.h"
#include "jit/job.h"

firt_status firt_ahead_key(const firt_job *job, firt_key *key);

// Fails with FIRT_NOT_FOUND, and says how to add the kernel, unless the job's driver can load it from
// `folder`.
firt_status firt_ahead_load(const char *folder, const firt_job *job, firt_key key, firt_entry **entry);
firt_status firt_ahead_store(const char *folder, const firt_job *job, const firt_binary *binary);

#endif
