// Tensors that bindings make on their way.
#ifndef FIRT_BIND_TENSOR_H
#define FIRT_BIND_TENSOR_H

#include "bind/handle.h"

// These two give a dense CPU tensor that lasts until the call ends. The copy is refused inside a capture.
firt_tensor *firt_host_temporary(firt_call *call, firt_dtype dtype, int dims, const int64_t *shape);
firt_tensor *firt_host_copy(firt_call *call, firt_tensor *tensor, firt_dtype dtype);

// Pushes a dense tensor on `device` with the values of `host`, a temporary. Inside a capture too, it has
// them at once.
firt_tensor *firt_push_upload(firt_call *call, firt_tensor *host, firt_device device);

// The GPU among two devices, if there is one: its stream orders work that involves both.
static inline firt_device firt_busier_device(firt_device a, firt_device b) { return a == FIRT_CPU ? b : a; }

#endif
