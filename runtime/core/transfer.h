// Raw bytes to, from and between GPUs. Tensors here are on a GPU, and bytes count from their first
// element, whatever their strides. Each call declares its own uses, and 0 bytes is no work.
#ifndef FIRT_CORE_TRANSFER_H
#define FIRT_CORE_TRANSFER_H

#include "firt.h"

// Blocks until the work queued so far that writes the tensor's memory, on any stream, is done. It is
// refused if a capture that is still open wrote it. A CPU tensor is allowed, and never waits.
firt_status firt_tensor_wait(firt_tensor *tensor);

// Makes what is queued on `stream` from now on wait for that same work, without blocking the host. Call
// it before a kernel whose result the host will read. Refused on a capturing stream.
firt_status firt_tensor_await(firt_tensor *tensor, firt_stream *stream);

// Waits for the work that wrote `from`, and has filled `to` on return. `stream` may be NULL or of any
// device. The read is refused during its capture, and waits for it if the host may have written there.
firt_status firt_download(void *to, firt_tensor *from, size_t bytes, firt_stream *stream);

// In the order of `stream`, which is of `to`'s GPU; `from` has been read on return. Refused in a capture.
firt_status firt_upload(firt_tensor *to, const void *from, size_t bytes, firt_stream *stream);

// In the order of `stream`, which is of `to`'s GPU. The two must not overlap. Within one GPU it can be
// captured; from another GPU it passes through the host, and cannot.
firt_status firt_transfer(firt_tensor *to, firt_tensor *from, size_t bytes, firt_stream *stream);

// Repeats one element of 1, 2 or 4 bytes over the first `bytes`, with no kernel. It can be captured.
firt_status firt_memset(firt_tensor *to, const void *element, int element_size, size_t bytes,
                        firt_stream *stream);

#endif
