// The C interface of fi. This header includes all of its parts, of which firt_core.h is the one to read
// first.
//
// A call that can fail returns a status and leaves a message for firt_last_error(). Dimensions and
// positions count from 0. A struct that starts with `size` takes its own sizeof there, so that it can
// grow, and is otherwise all defaults when zeroed; an earlier release's will do, and so will a larger one if
// what follows is zero. A `firt_tensor **` result of an op is written in place if it points to a tensor, and
// allocated if it points to NULL. Every call leaves the thread's current CUDA context as it found it.
//
// A handle that is NULL, released or of another kind is a status. Calls that have no status ignore it, or
// give NULL, 0 or FIRT_CPU. A released handle is recognised until at least 1,000 more of its kind are made.
//
// Threads. Any thread may make any call, at the same time as others, and on the same handles, except that:
// - a handle must not be released, nor a tensor withdrawn, during another call that is given it;
// - threads order their own writes to one tensor, as they would to any memory;
// - from the beginning of a capture to its end, its streams are for one thread at a time;
// - the host must not begin a capture of its own while another thread is in a call that uses or releases a
//   tensor or plan which that stream has worked on;
// - CUDA's per-thread default stream takes work only from the thread that adopted it.
// Callbacks run on whichever thread is in a call. `release` and deleters may call the library; the others
// must not.
#ifndef FIRT_H
#define FIRT_H

#define FIRT_VERSION "0.2.0"

#include "firt_attention.h"
#include "firt_comm.h"
#include "firt_core.h"
#include "firt_fault.h"
#include "firt_indexer.h"
#include "firt_jit.h"
#include "firt_kernel.h"
#include "firt_layers.h"
#include "firt_linear.h"
#include "firt_map.h"
#include "firt_matmul.h"
#include "firt_sample.h"
#include "firt_tensors.h"
#include "firt_tune.h"

#endif
